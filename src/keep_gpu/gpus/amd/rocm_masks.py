"""The variables that show a job its GPUs and no others.

ROCm filters twice. ROCr's mask picks from the machine, and HIP's picks from what that leaves.
CUDA's mask stands in for HIP's where that is unset. So a job is confined with ROCr's mask: a worker
that then pins itself with either of the others picks from the job's own GPUs.
"""

import os
from collections.abc import Callable, Sequence

from keep_gpu.gpus.base import GPU

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"  # HIP ignores it, but its numbers too count from ROCr's mask
MASKS = (ROCR, HIP, CUDA)


def in_force() -> str:
    """For messages: the masks that are set, or nothing."""
    return " and ".join(f"{name}={os.environ[name]!r}" for name in MASKS if name in os.environ)


def for_job(
    gpus: Sequence[GPU], visible_count: int, by_uuid: bool, rocr_knows: Callable[[GPU], bool]
) -> dict[str, str | None]:
    """`rocr_knows` says whether a GPU's `uuid` means that GPU alone to ROCr."""
    picks = _picks(gpus)
    entries = [
        gpu.uuid if (by_uuid or not pick.isdigit()) and rocr_knows(gpu) else _for_rocr(pick)
        for gpu, pick in zip(gpus, picks, strict=True)
    ]
    changes: dict[str, str | None] = {OPENCL: None}
    hides_nothing = not _hip_mask() and entries == _numbers(visible_count)
    if all(entries) and not hides_nothing:
        changes[ROCR] = ",".join(entries)
        picks = _numbers(len(gpus))
    changes[CUDA] = ",".join(picks)
    # HIP's mask overrides workers that pin themselves with CUDA's, but Ray refuses ROCr's mask
    # without it. So set it only if it was set already, or if the job has just one GPU.
    changes[HIP] = changes[CUDA] if os.environ.get(HIP) or len(gpus) == 1 else None
    return changes


def hip_alone(gpus: Sequence[GPU]) -> dict[str, str | None]:
    """For verl, which refuses ROCr's mask beside another, and CUDA's once Ray has changed HIP's."""
    entries = [_for_rocr(pick) or pick for pick in _picks(gpus)]
    return {ROCR: None, CUDA: None, OPENCL: None, HIP: ",".join(entries)}


def _hip_mask() -> list[str]:
    return _entries(HIP) or _entries(CUDA)


def _picks(gpus: Sequence[GPU]) -> list[str]:
    """What HIP's mask calls these GPUs, under the present one of ROCr."""
    hip_mask = _hip_mask()
    return [hip_mask[gpu.index] if hip_mask else str(gpu.index) for gpu in gpus]


def _for_rocr(pick: str) -> str:
    """An entry of HIP's mask as one of ROCr's. Empty for a UUID, which ROCr may find ambiguous."""
    if not pick.isdigit():
        return ""
    rocr_mask = _entries(ROCR)
    return rocr_mask[int(pick)] if rocr_mask else pick


def _entries(name: str) -> list[str]:
    """A mask's entries. Those that count come first, as an invalid one ends the list."""
    mask = os.environ.get(name)
    return list(dict.fromkeys(map(str.strip, mask.split(",")))) if mask else []


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]
