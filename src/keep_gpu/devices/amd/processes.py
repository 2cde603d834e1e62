"""Who uses a GPU, from a process list of AMD's `amdsmi` package."""

from collections.abc import Iterable, Mapping
from typing import Any

from keep_gpu.devices.base import GPUProcess
from keep_gpu.units import MIB

# A process that has only opened the driver is listed on every GPU, with no VRAM and at most a
# little system memory. The bound is a guess, well below what a context takes.
_ONLOOKER_BYTES = 32 * MIB


def users(listed: Iterable[Mapping[str, Any]], integrated: bool) -> tuple[GPUProcess, ...]:
    sizes = {each["pid"]: _used_bytes(each, integrated) for each in listed}
    return tuple(GPUProcess(pid, size) for pid, size in sizes.items() if size != 0)


def _used_bytes(process: Mapping[str, Any], integrated: bool) -> int | None:
    usage = process["memory_usage"]
    figures = usage.get("vram_mem"), usage.get("gtt_mem"), process.get("mem")
    vram, gtt, in_all = (each if isinstance(each, int) else None for each in figures)  # or "N/A"
    if vram and not integrated:
        return vram
    # An MI300A has no VRAM to show: its jobs' memory is under `gtt_mem`, or only under `mem`.
    size = max((vram or 0) + (gtt or 0), in_all or 0)
    if vram or size > _ONLOOKER_BYTES:
        return size
    return None if vram is None and in_all is None else 0
