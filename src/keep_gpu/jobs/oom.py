"""Recognize out-of-memory errors by their wording, and work out how much was missing."""

import re
from dataclasses import dataclass

from keep_gpu.jobs.report import JobReport
from keep_gpu.units import format_bytes

WORDINGS = re.compile(
    r"(?:CUDA|HIP) out of memory"  # PyTorch's allocator
    r"|(?:CUDA|HIP) error: out of memory"  # PyTorch, outside it
    r"|Allocation on device\b(?:.*out of memory|\s*$)"  # cudaMallocAsync, whole or cut short
    r"|!handles_\.at\(i\) INTERNAL ASSERT FAILED"  # expandable segments
    r"|RESOURCE_EXHAUSTED: Out of memory"  # JAX
    r"|OOM when allocating tensor(?!.*device:CPU)"  # TensorFlow
    r"|Out of memory allocating [\d,]+ bytes",  # CuPy
    re.MULTILINE,
)

_SIZE = r"(\d{1,20}(?:\.\d{1,4})? (?:bytes|[KMG]iB))"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclass(frozen=True)
class Refusal:
    """A refused allocation. Only PyTorch's allocator gives the figures."""

    gpu: int | None = None  # as the process that was refused counts
    asked_bytes: int | None = None
    room_bytes: int | None = None
    cap_bytes: int | None = None  # set if a per-process cap, not the card, was the limit

    @property
    def shortfall_bytes(self) -> int | None:
        if self.asked_bytes is None or self.room_bytes is None:
            return None
        return max(0, self.asked_bytes - self.room_bytes)


def parse(message: str) -> Refusal | None:
    found = WORDINGS.search(message)
    if not found:
        return None
    message = message[found.start() :]
    gpu = re.search(r"(?:\bGPU |on device |device:GPU:)(\d{1,4})\b", message)
    asked = _size(message, rf"Tried to allocate {_SIZE}", rf"Requested\s*: {_SIZE}")
    room = _size(message, rf"{_SIZE} (?:is )?free[.;]", rf"Free \(according to CUDA\)\s*: {_SIZE}")
    cap = _size(message, rf"{_SIZE} allowed;", rf"PyTorch limit \(.*\)\s*: {_SIZE}")
    reserved = _reserved(message)
    if cap is None or room is None or reserved is None or cap - reserved >= room:
        cap = None
    else:
        room = max(0, cap - reserved)
    return Refusal(int(gpu[1]) if gpu else None, asked, room, cap)


def _reserved(message: str) -> int | None:
    """What counts against a per-process cap."""
    total = _size(message, rf"{_SIZE} reserved in total", rf"Currently allocated\s*: {_SIZE}")
    allocated = _size(message, rf"{_SIZE} is allocated by PyTorch")
    if total is not None or allocated is None:
        return total
    return allocated + (_size(message, rf"{_SIZE} is reserved by PyTorch") or 0)


def _size(message: str, *patterns: str) -> int | None:
    for pattern in patterns:
        if found := re.search(pattern, message):
            number, unit = found[1].split()
            return round(float(number) * _UNITS[unit])
    return None


def record(report: JobReport, refusals: list[Refusal], numbers: list[str]) -> None:
    """Enter the refusals in a report. `numbers[i]` is the report's key for the job's GPU `i`."""
    report.outcome = "oom"
    by_gpu: dict[str | None, Refusal] = {}
    for refusal in sorted(refusals, key=lambda each: each.shortfall_bytes is not None):
        ordinal = 0 if len(numbers) == 1 else refusal.gpu
        known = ordinal is not None and ordinal < len(numbers)
        by_gpu[numbers[ordinal or 0] if known else None] = refusal
    if len(by_gpu) > 1:
        by_gpu.pop(None, None)
    for number, refusal in by_gpu.items():
        where = "a GPU" if number is None else f"GPU {number}"
        report.notes.append(f"{where} ran out of memory: {_explain(refusal)}")
        if number is not None:
            gpu = report.gpus[number]
            gpu.shortfall_bytes = refusal.shortfall_bytes
            if gpu.neighbours:
                report.notes.append(f"also on {where}: {'; '.join(gpu.neighbours)}")
            elif gpu.method == "per-process":
                report.notes.append(f"nobody else was on {where}")


def _explain(refusal: Refusal) -> str:
    if refusal.asked_bytes is None or refusal.room_bytes is None:
        return "the error does not say by how much"
    room = f"{format_bytes(refusal.room_bytes)} free"
    if refusal.cap_bytes is not None:
        room = (
            f"{format_bytes(refusal.room_bytes)} left under its own cap of "
            f"{format_bytes(refusal.cap_bytes)}"
        )
    asked = f"it asked for {format_bytes(refusal.asked_bytes)} with {room}"
    if not refusal.shortfall_bytes:
        return f"{asked}, so it was short by less than the message's rounding, or fragmented"
    return f"{asked}, so it needed at least {format_bytes(refusal.shortfall_bytes)} more"
