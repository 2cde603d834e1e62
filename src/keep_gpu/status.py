"""What one held GPU is doing."""

from dataclasses import dataclass
from enum import Enum


class State(str, Enum):
    WAITING = "waiting"
    ALLOCATING = "allocating"
    WORKING = "working"
    RESTING = "resting"
    YIELDED = "yielded"
    FAILED = "failed"
    RELEASED = "released"

    def __str__(self) -> str:
        return self.value

    @property
    def holds_memory(self) -> bool:
        return self in (State.WORKING, State.RESTING)

    @property
    def ended(self) -> bool:
        return self in (State.FAILED, State.RELEASED)


@dataclass(frozen=True, kw_only=True)
class GPUStatus:
    """A snapshot of one GPU of a hold. Utilizations are in percent, and unknown is `None`."""

    index: int
    uuid: str
    state: State
    reason: str
    held_bytes: int = 0
    engine: str | None = None
    attempts: int = 0  # allocations that have failed in a row
    shortfall_bytes: int | None = None
    own_utilization: float = 0.0
    other_utilization: float | None = None
    simulated: bool = False
