"""What goes into a hold's book, and the effects that come out. Events are effects too."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from keep_gpu.controller.controller import Orders, Report
from keep_gpu.errors import KeepGPUError
from keep_gpu.gpus.base import GPU
from keep_gpu.hold.events import Event
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.loans import Loan, LoanTrigger
from keep_gpu.machine.queue import Ticket
from keep_gpu.machine.requests import Lend, Resize
from keep_gpu.status import StrayProgram
from keep_gpu.units import Size

R = TypeVar("R", covariant=True)


@dataclass(frozen=True, eq=False)
class Call(Generic[R]):
    """A request and who has sent it. It gets exactly one `Reply`."""

    request: R
    pid: int | None = None  # None: the hold's own process, which need not be followed
    user: str = ""
    by_admin: bool = False
    future: Future[Any] = field(default_factory=Future, init=False, repr=False)


# Requests that only the hold's own process makes. `protocol` has the others.


@dataclass(frozen=True)
class End:
    ending: Ending
    drain: bool = True


@dataclass(frozen=True)
class CapTime:
    seconds: float


# Inputs that only tell


@dataclass(frozen=True)
class Blocked:
    """The hold has to wait for its first GPUs, or what it waits for has changed."""

    reason: str
    place: int | None = None


@dataclass(frozen=True)
class Claimed:
    gpus: tuple[GPU, ...]
    vacant: frozenset[GPU] = frozenset()  # those of them that nobody was on


@dataclass(frozen=True)
class Acquiring:
    """How an `Acquire` is going: it has its GPUs, has failed, or waits for this reason."""

    errand: "Acquire"
    claimed: tuple[GPU, ...] = ()
    error: KeepGPUError | None = None
    reason: str = ""


class Unclaimed:
    """The answer to `Leave`."""


@dataclass(frozen=True)
class HungUp:
    call: Call[Lend]


@dataclass(frozen=True)
class Seen:
    """What the follower has found of a loan's processes."""

    loan_id: int
    trigger: LoanTrigger
    leftovers: str = ""


@dataclass(frozen=True)
class Strayed:
    """What the lookout has found, in place of all that it had."""

    programs: tuple[StrayProgram, ...]


@dataclass(frozen=True)
class Waiters:
    """The machine's queue without the hold itself, and what other holds have claimed."""

    tickets: tuple[Ticket, ...] = ()  # in order
    own_user: str = ""
    claimed: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()  # those that some other claim would not give way


# An `Event` is another thread's remark, and `None` is the passing of time.
Input = (
    Call[Any]
    | Blocked
    | Claimed
    | Acquiring
    | Unclaimed
    | Report
    | Event
    | HungUp
    | Seen
    | Strayed
    | Waiters
    | None
)

# Effects


@dataclass(frozen=True)
class Reply:
    call: Call[Any]
    answer: Any = None  # an exception is raised in the caller


@dataclass(frozen=True)
class Order:
    """The first for a GPU starts its controller."""

    gpu: GPU
    orders: Orders


@dataclass(frozen=True)
class Follow:
    """These loans, in place of all earlier ones."""

    loans: tuple[Loan, ...]


class Errand:
    """For the acquisition's thread."""


@dataclass(frozen=True)
class EndTurn(Errand):
    """The owner has had a turn on these GPUs, so their other requests go behind other users'."""

    uuids: tuple[str, ...]


@dataclass(frozen=True)
class Unclaim(Errand):
    gpu: GPU
    context_stays: bool = False  # although the hold goes on without this GPU


@dataclass(frozen=True)
class QueueAgain(Errand):
    """A job was quicker to the memory of these GPUs."""

    failed: tuple[Report, ...]


@dataclass(frozen=True, eq=False)
class Acquire(Errand):
    """Claim this many more GPUs."""

    count: int
    goal: Resize
    size: Size
    besides: tuple[str, ...]  # the UUIDs of those that the hold has, or has lost
    is_retry: bool = False  # a job was quicker to the memory of the last ones
    gave_way_at: float | None = None  # if it is first in line for that reason


class StopAcquiring(Errand):
    pass


class Leave(Errand):
    """Every controller has ended, so give up the name and the place on the machine."""


Effect = Reply | Order | Follow | Errand | Event
