"""Find this machine's vendor, and the GPUs that a user means."""

import functools
import os
from collections.abc import Sequence

from keep_gpu.errors import SettingsError, UnavailableError
from keep_gpu.gpus.amd.rocm_masks import in_force
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.gpus.masks import ENDED_VARIABLE
from keep_gpu.gpus.nvidia.cuda_backend import NvidiaBackend
from keep_gpu.gpus.simulated import SimulatedBackend
from keep_gpu.options import GPUSelector

nvidia_backend = functools.cache(NvidiaBackend)
simulated_backend = functools.cache(SimulatedBackend)


@functools.cache
def amd_backend() -> Backend:
    from keep_gpu.gpus.amd.rocm_backend import AmdBackend

    return AmdBackend()


def preload() -> None:
    """Load all of our code for GPUs that would otherwise be read at first use, but no library.

    A process that waits for its turn needs this, as an upgrade may replace the files meanwhile.
    """
    import keep_gpu.gpus.amd.rocm_backend
    import keep_gpu.gpus.nvidia.driver_engine
    import keep_gpu.gpus.torch_engine  # noqa: F401


def find_backend(
    simulate: int | None = None, dedicated: bool = False, engine: str = "auto"
) -> Backend:
    """The backend for this machine. Raises `UnavailableError` with the cause if there is none.

    `dedicated`: this process exists only to hold, with `engine`. That counts at the first call
    alone. Any other process only looks, until it calls `start_driver`.
    """
    if simulate:
        return simulated_backend(simulate)
    causes = []
    for backend in (functools.partial(nvidia_backend, dedicated, engine), amd_backend):
        try:
            return backend()
        except UnavailableError as error:
            causes.append(str(error))
    if ended := os.environ.get(ENDED_VARIABLE):
        raise UnavailableError(
            f"{ended} has ended, so this shell sees no GPU; leave it with `exit`"
        )
    from keep_gpu.gpus.amd.rocm_backend import is_installed

    if is_installed() and not os.path.exists("/dev/nvidiactl"):
        del causes[0]
    raise UnavailableError(f"no usable GPU: {'; '.join(causes)}").advising(
        python="To try keep-gpu without one, pass simulate=2.",
        flags="To try keep-gpu without one, add --simulate 2.",
    )


def visible_uuids() -> list[str]:
    try:
        return [gpu.uuid for gpu in find_backend().gpus()]
    except UnavailableError:
        return []


def select(gpus: Sequence[GPU], selectors: Sequence[GPUSelector] | None) -> list[GPU]:
    if selectors is None:
        return list(gpus)
    chosen = [_find(gpus, selector) for selector in selectors]
    for gpu in chosen:
        if chosen.count(gpu) > 1:
            raise SettingsError(f"{gpu} is named twice")
    return chosen


def _find(gpus: Sequence[GPU], selector: GPUSelector) -> GPU:
    found = [gpu for gpu in gpus if _matches(gpu, selector)]
    if len(found) > 1:
        raise SettingsError(f"{selector!r} fits {' and '.join(map(str, found))}; give more of it")
    if not found:
        visible = "only GPU 0 is" if len(gpus) == 1 else f"GPUs 0-{len(gpus) - 1} are"
        under = f" under {in_force()}" if in_force() else ""
        how = " (simulated)" if gpus[0].simulated else under
        raise SettingsError(f"there is no GPU {selector}: {visible} visible{how}")
    return found[0]


def _matches(gpu: GPU, selector: GPUSelector) -> bool:
    if isinstance(selector, int):
        return gpu.index == selector
    names = [gpu.uuid, gpu.uuid.partition("-")[2]]
    if ":" in selector and gpu.pci_address:
        names = [gpu.pci_address]
    return any(name.lower().startswith(selector.lower()) for name in names)
