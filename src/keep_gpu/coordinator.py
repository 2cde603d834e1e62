"""Many GPUs as one hold, on whichever vendor the machine has."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from keep_gpu.api import Holder, candidates
from keep_gpu.controller import BaseGPUController
from keep_gpu.devices.detect import find_backend
from keep_gpu.hold.hold import Hold
from keep_gpu.settings import GPUSelector, HoldOptions, HoldSettings
from keep_gpu.status import GPUStatus

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GlobalGPUController(Holder):
    """Holds several GPUs, started in parallel and all or nothing.

    `gpu_ids` is a list of ordinals or UUID prefixes, or text as for `--gpus`. Without it, every
    GPU that no other user occupies is held. With `count`, that many free ones among them are.
    """

    def __init__(
        self,
        gpu_ids: Iterable[GPUSelector] | str | None = None,
        *,
        count: int | None = None,
        **options: Unpack[HoldOptions],
    ) -> None:
        settings = HoldSettings.parse({**options, "gpu_ids": gpu_ids, "count": count})
        backend = find_backend(settings.simulate)
        super().__init__(
            settings, backend, candidates(settings, backend), BaseGPUController.run_gpu
        )

    def status(self) -> tuple[GPUStatus, ...]:
        """A snapshot of each GPU: those held, or until they are chosen, the candidates."""
        return tuple(self._statuses())


def begin_hold(
    settings: HoldSettings, on_change: Callable[[], None], command: str | None = None
) -> Hold:
    """The same hold for a process that does nothing else, such as the command. Does not wait."""
    backend = find_backend(settings.simulate)
    return Hold(
        settings,
        backend,
        candidates(settings, backend),
        BaseGPUController.run_gpu,
        dedicated=True,
        command=command,
        on_change=on_change,
    )
