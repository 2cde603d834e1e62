"""What a hold and its GPUs are doing, as the records that every face shows."""

from dataclasses import dataclass
from enum import Enum

from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp

UNRESPONSIVE = "unresponsive"  # in place of a state, when there is no word from a hold or a GPU
HELD_STATES = ("holding", "running")  # of a hold that has its GPUs, lent or not


class Phase(str, Enum):
    """Where a hold is in its life. `hold.lifecycle` has the transitions."""

    LOOKING = "looking"
    QUEUED = "queued"
    ALLOCATING = "allocating"
    HOLDING = "holding"
    LENT = "lent"
    DRAINING = "draining"  # ended while lent: it lends no more, and stops when its jobs have
    STOPPING = "stopping"
    ENDED = "ended"

    def __str__(self) -> str:
        return self.value


class State(str, Enum):
    """What one GPU of a hold is doing."""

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


@dataclass(frozen=True, kw_only=True)
class HeldGPU:
    """A `GPUStatus` as any process on the machine sees it, and so with more that may be unknown."""

    index: int | None = None  # as the viewer counts; None if their mask hides it
    uuid: str = "unknown"
    state: str = "unknown"  # a `State`, or unresponsive
    reason: str | None = None
    held_bytes: int | None = None
    engine: str | None = None
    attempts: int | None = None
    shortfall_bytes: int | None = None
    own_utilization: float | None = None
    other_utilization: float | None = None
    promised_bytes: int | None = None  # to its job, which may not have allocated them yet
    simulated: bool = False


@dataclass(frozen=True, kw_only=True)
class HoldStatus:
    """A snapshot of a hold. A waiting one lists every GPU that it could take."""

    name: str = ""
    pid: int | None = None
    uid: int | None = None
    user: str | None = None
    state: str = UNRESPONSIVE  # coarser than the phase: waiting, allocating, holding or running
    phase: Phase | None = None
    reason: str | None = None  # why it waits or is ending. It numbers no GPU, as viewers differ
    note: str | None = None
    command: str | None = None
    started_at: Timestamp | None = None
    held_since: Timestamp | None = None
    expires_at: Timestamp | None = None
    queue_position: int | None = None  # from 1, among those who wait for the same GPUs
    for_job: bool = False  # made by `run`, and ends with its job
    borrows_from: str | None = None  # for a job on a hold, that hold's name
    waiting_pids: tuple[int, ...] = ()  # of the jobs that wait to borrow from it, in order
    simulated: bool = False
    gpus: tuple[HeldGPU, ...] = ()
    version: str | None = None  # of its keep-gpu. Those before 0.2.0 do not tell

    @property
    def label(self) -> str:
        name = printable(self.name)
        return f"{name} (simulated)" if self.simulated else name
