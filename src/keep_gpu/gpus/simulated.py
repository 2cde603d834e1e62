"""Pretend GPUs that live in this process, so that keep-gpu can be tried on any machine."""

import os
import time
from collections import deque
from collections.abc import Sequence

from keep_gpu.gpus.base import (
    GPU,
    SEED_VALUES,
    Backend,
    Detail,
    Engine,
    GPUProcess,
    OutOfMemoryError,
    Reader,
    Reading,
)
from keep_gpu.options import HoldSettings, MaskStyle
from keep_gpu.status import HoldStatus
from keep_gpu.units import GIB

PRETEND_PREFIX = "SIM-"  # of a UUID
TOTAL_BYTES = 80 * GIB
_SAMPLE_SECONDS = 0.5


def index_in(uuid: str) -> int | None:
    """A pretend GPU's number, which no mask changes."""
    tail = uuid.rpartition("-")[2]
    return int(tail) if tail.isdecimal() else None


def with_holds(gpu: GPU, reading: Reading, holds: Sequence[HoldStatus]) -> Reading:
    """Add other processes' pretend holds, of which this process's cards know nothing."""
    sizes = {process.pid: process.used_bytes or 0 for process in reading.processes or ()}
    utilization = reading.utilization or 0
    for hold in holds:
        if hold.pid is None or hold.pid == os.getpid():
            continue
        for held in hold.gpus:
            if held.uuid == gpu.uuid:
                sizes[hold.pid] = sizes.get(hold.pid, 0) + (held.held_bytes or 0)
                utilization += held.own_utilization or 0
    return reading._replace(
        utilization=min(100, utilization),
        free_bytes=max(0, TOTAL_BYTES - sum(sizes.values())),
        processes=tuple(GPUProcess(pid, size) for pid, size in sizes.items()),
    )


class _Card:
    def __init__(self) -> None:
        self.held: dict[Engine, list[int]] = {}
        self.batches: deque[tuple[float, float]] = deque(maxlen=256)  # starts and ends

    @property
    def used_bytes(self) -> int:
        return sum(map(sum, self.held.copy().values()))

    def read(self, detail: Detail) -> Reading:
        now = time.monotonic()
        spans = (
            min(end, now) - max(start, now - _SAMPLE_SECONDS) for start, end in self.batches.copy()
        )
        busy_seconds = sum(span for span in spans if span > 0)
        return Reading(
            utilization=min(100, round(100 * busy_seconds / _SAMPLE_SECONDS)),
            free_bytes=TOTAL_BYTES - self.used_bytes,
            processes=(GPUProcess(os.getpid(), self.used_bytes),) if self.held else (),
        )


class SimulatedEngine(Engine):
    name = "simulated"

    def __init__(self, card: _Card) -> None:
        self._card = card
        self._values = SEED_VALUES
        card.held[self] = []

    def free_bytes(self) -> int:
        return TOTAL_BYTES - self._card.used_bytes

    def reserve(self, size_bytes: int) -> None:
        if size_bytes > self.free_bytes():
            raise OutOfMemoryError("out of simulated memory")
        self._card.held[self].append(size_bytes)

    def free(self, keep_blocks: int = 0) -> None:
        del self._card.held[self][keep_blocks:]

    def work(self, seconds: float) -> float:
        self._values = [max(value, 0.0) for value in self._values]
        now = time.monotonic()
        self._card.batches.append((now, now + seconds))
        return seconds

    def values(self) -> list[float]:
        return self._values

    def close(self) -> None:
        del self._card.held[self]


class SimulatedBackend(Backend):
    vendor = "simulated"
    engines = ("simulated",)

    def __init__(self, count: int) -> None:
        self._cards = [_Card() for _ in range(count)]

    def gpus(self) -> list[GPU]:
        # The uid keeps one user's pretend holds out of another's way.
        prefix = f"{PRETEND_PREFIX}{os.getuid()}"
        return [
            GPU(index, f"{prefix}-{index}", "Simulated GPU", TOTAL_BYTES, simulated=True)
            for index in range(len(self._cards))
        ]

    def reader(self, gpu: GPU) -> Reader:
        return self._cards[gpu.index].read

    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine:
        return SimulatedEngine(self._cards[gpu.index])

    def mask(self, gpus: Sequence[GPU], style: MaskStyle = "numbers") -> dict[str, str | None]:
        # The job was given pretend GPUs, so it must not wander onto real ones.
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}

    def versions(self) -> dict[str, str | None]:
        return {}
