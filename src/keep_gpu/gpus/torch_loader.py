"""Deal with torch without importing it before it is needed."""

import re
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

from keep_gpu.errors import UnavailableError
from keep_gpu.gpus.base import GPU
from keep_gpu.system.text import first_line

# Set in a user's program. A driver reads the masks once, when it starts, and the program may have
# yet to set them. So until `start_driver`, backends list the GPUs in another process.
in_users_program = threading.Event()


def load_torch(platform: Literal["CUDA", "ROCm"]) -> Any:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UnavailableError(f"PyTorch does not load: {first_line(error)}") from error
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU-only"
    if build != platform:
        raise UnavailableError(
            f"PyTorch {torch.__version__} is a {build} build; install a {platform} build"
        )
    return torch


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number. Torch 2.1's own comparisons need `packaging`, which it lacks."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def torch_has_started() -> bool:
    """Whether torch has set up its CUDA state. `is_available` starts the driver without that."""
    with suppress(KeyError, AttributeError):  # not imported, or still being
        return bool(sys.modules["torch"].cuda.is_initialized())
    return False


def forget_device_count() -> None:
    """After a change of mask. Some releases of torch keep a count that they took from the mask."""
    with suppress(KeyError, AttributeError):
        cuda = sys.modules["torch"].cuda
        cuda._cached_device_count = None
        cuda.device_count.cache_clear()


def torch_has_context(gpu: GPU) -> bool:
    """Whether this process's torch has a context on the GPU."""
    with suppress(AttributeError):
        if not gpu.simulated and torch_has_started():
            return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(gpu.index))
    return False


def torch_footprint(gpu: GPU) -> int | None:
    """What this process's torch has reserved on a GPU, or `None` if it has no context there."""
    if not torch_has_context(gpu):
        return None
    return int(sys.modules["torch"].cuda.memory_reserved(gpu.index))
