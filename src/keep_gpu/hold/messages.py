"""What goes into a hold's book, and the effects that come out. Events are effects too."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from keep_gpu.control.controller import Orders, Report
from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.hold.events import Event, Queued, Remark
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.loans import Loan, LoanRequest, LoanTrigger
from keep_gpu.machine.admission.limits import Limit
from keep_gpu.units import Size

# Inputs that get exactly one `Reply`


@dataclass(frozen=True, eq=False)
class Call:
    future: Future[Any] = field(default_factory=Future, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class AskForLoan(Call):
    """Answered once the memory is free. After a refusal, asking again soon keeps its place."""

    request: LoanRequest
    timeout: float = 0  # for its turn


@dataclass(frozen=True, eq=False)
class LoanCall(Call):
    pid: int | None
    mark: str | None  # None: any loan of that process


@dataclass(frozen=True, eq=False)
class JobHasStarted(LoanCall):
    pass


@dataclass(frozen=True, eq=False)
class CloseContext(LoanCall):
    uuid: str


@dataclass(frozen=True, eq=False)
class GiveBack(LoanCall):
    """Answered after one attempt to take the memory back, or once it is known to stay lent."""


@dataclass(frozen=True, eq=False)
class End(Call):
    ending: Ending
    drain: bool = True


@dataclass(frozen=True, eq=False)
class EndWhenDone(Call):
    ending: Ending


@dataclass(frozen=True, eq=False)
class EndIn(Call):
    seconds: float
    ending: Ending
    by_admin: bool


@dataclass(frozen=True, eq=False)
class SetBacklog(Call):
    count: int


@dataclass(frozen=True, eq=False)
class AddTime(Call):
    seconds: float
    limit: Limit | None


@dataclass(frozen=True, eq=False)
class CapTime(Call):
    seconds: float


@dataclass(frozen=True, eq=False)
class StartYielding(Call):
    """To the owner's programs. Answered once every controller watches for them."""

    replaces: str = ""  # the mark of a loan of the hold's own, which ends with this


@dataclass(frozen=True, eq=False)
class Resize(Call):
    """Answered once the hold has its new GPUs and size, or its place in the queue for them."""

    count: int | None = None  # None: only the size changes
    among: tuple[str, ...] = ()  # the UUIDs of the GPUs to choose from; none: any
    size: Size | None = None
    wait: bool = False


# Inputs that only tell


@dataclass(frozen=True)
class Claimed:
    gpus: tuple[GPU, ...]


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
    call: AskForLoan


@dataclass(frozen=True)
class Seen:
    """What the follower has found of a loan's processes."""

    loan_id: int
    trigger: LoanTrigger
    leftovers: str = ""


# `None` is the passing of time.
Input = Call | Queued | Claimed | Acquiring | Unclaimed | Report | Remark | HungUp | Seen | None

# Effects


@dataclass(frozen=True)
class Reply:
    call: Call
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


class StopAcquiring(Errand):
    pass


class Leave(Errand):
    """Every controller has ended, so give up the name and the place on the machine."""


Effect = Reply | Order | Follow | Errand | Event
