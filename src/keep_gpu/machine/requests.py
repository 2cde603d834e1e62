"""What a hold's owner and root may ask of it, with the replies. If none is named, it is `Done`.

The record that is sent is also the input of the hold's step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum

from keep_gpu.errors import SettingsError
from keep_gpu.machine.limits import Limit
from keep_gpu.machine.outlook import Outlook
from keep_gpu.machine.protocol import Message, Request
from keep_gpu.options import OPTIONS, Need
from keep_gpu.status import LoanKind
from keep_gpu.system.processes import new_mark
from keep_gpu.system.records import read_record
from keep_gpu.units import Size, parse_bytes, parse_duration, parse_size


def _check(parse: Callable[[object], object], value: object) -> None:
    """Raises `SettingsError`, so that no step meets a value that no user could have typed."""
    if value is not None:
        parse(value)


@dataclass(frozen=True)
class Stop(Request):
    """The reply is `Stopped`: once the memory is free, or is known to be freed only later."""

    op = "stop"
    reason: str | None = None
    by_name: bool = True  # false: as one of all its owner's
    when_done: bool = False  # not until no job runs or waits
    in_seconds: float | None = None  # tell the owner now, and stop after this long

    def __post_init__(self) -> None:
        _check(parse_duration, self.in_seconds)

    @property
    def is_for_later(self) -> bool:
        return self.when_done or self.in_seconds is not None

    def words(self, user: str) -> str:
        return f"stopped by {user}: {self.reason}" if self.reason else f"stopped by {user}"


class StopResult(str, Enum):
    STOPPED = "stopped"
    DRAINING = "draining"  # it ends when its jobs do
    SCHEDULED = "scheduled"  # it ends at the time that was given
    LEFT_RUNNING = "left_running"  # a job, which only a stop by name cancels


@dataclass(frozen=True)
class Stopped:
    result: StopResult = StopResult.STOPPED
    exiting: bool = False  # its process goes with it
    outlook: Outlook = field(default_factory=Outlook)


@dataclass(frozen=True)
class Foretell(Request):
    """The reply is the `Outlook` that a stop would have. Nothing is changed."""

    op = "foretell"
    when_done: bool = False


@dataclass(frozen=True)
class Extend(Request):
    op = "extend"
    seconds: float
    limit: Limit | None = None  # the caller's, whose environment may name a further limits file

    def __post_init__(self) -> None:
        _check(parse_duration, self.seconds)


@dataclass(frozen=True)
class Resize(Request):
    """The reply is `Resized`, once that is done or the hold has its place in the queue."""

    op = "resize"
    count: int | None = None  # None: only the size changes
    among: tuple[str, ...] = ()  # the UUIDs of the GPUs to choose from; none: any
    size: Size | None = None
    wait: bool = False

    def __post_init__(self) -> None:
        _check(OPTIONS["count"].parse, self.count)
        _check(parse_size, self.size and self.size.as_typed())


@dataclass(frozen=True)
class Resized:
    has_given_masks: bool = False  # to a shell or to `env`


@dataclass(frozen=True)
class Lend(Request):
    """The reply is `Lent`, once the memory is free. `hold.loans` has the rules for each kind.

    After a refusal, asking again soon keeps its place.
    """

    op = "lend"
    kind: LoanKind
    command: str | None = None
    mark: str = field(default_factory=new_mark)  # of its processes. With the pid, it names the loan
    target: float = 0  # utilization to keep up meanwhile
    uuids: tuple[str, ...] = ()  # the GPUs to choose from; none: all of the hold's
    count: int | None = None  # None: all of those
    need_bytes: int | None = None  # of each GPU, besides a context. None: all of it
    at_once: bool = False  # all of it is freed now, and not only when the work comes
    promised_elsewhere: dict[str, int] = field(default_factory=dict)  # by other holds, by UUID
    open_ended: bool = False  # the hold may end, or count as idle, while this loan lasts
    spooled: bool = False  # it is one of those that `Backlog` counts
    requeue: bool = False  # it goes on to the machine's queue even after a stop
    is_next: bool = False  # it goes before those that are not
    patience_seconds: float = 0  # how long it may wait for its turn. A hold may refuse sooner

    def __post_init__(self) -> None:
        _check(OPTIONS["target_utilization"].parse, self.target)
        _check(OPTIONS["count"].parse, self.count)
        _check(parse_bytes, self.need_bytes)

    def needing(self, need: Need | None) -> "Lend":
        return replace(self, need_bytes=None if need == "all" else need, at_once=need == "all")

    @property
    def waits_its_turn(self) -> bool:
        return self.kind in (LoanKind.JOB, LoanKind.BORROW)


# The mark of the loan that `env --need` takes. Its variables go wherever their user takes them, so
# that loan belongs to no process. It lasts until it is returned, or until `YieldToOwner`.
STANDING_ROOM = "env"


@dataclass(frozen=True)
class LentGPU:
    uuid: str
    context_bytes: int  # an estimate of what the lender still occupies
    closes_context: bool  # once the job shows on the GPU
    kept_bytes: int = 0  # the part of the reservation that is not free
    awaits_work: bool = False  # that part is freed when the work comes
    spare_bytes: int | None = None  # the most that others may have promised, if that matters
    is_new: bool = False  # a resize has added it, so the mask of a shell may lack it


@dataclass(frozen=True)
class Lent:
    gpus: tuple[LentGPU, ...]


@dataclass(frozen=True)
class Vacate(Request):
    """From the borrower: a process has come to this GPU, so free it, and close the context too."""

    op = "vacate"
    mark: str
    uuid: str


@dataclass(frozen=True)
class Reoccupy(Request):
    """From the borrower: the GPU is empty again, so hold it until the next `Vacate`."""

    op = "reoccupy"
    mark: str
    uuid: str


@dataclass(frozen=True)
class JobStarted(Request):
    """From the borrower: the next in line may go ahead."""

    op = "job_started"
    mark: str


@dataclass(frozen=True)
class Return(Request):
    """From the borrower: end the loan once the job's processes have gone, or drop the request."""

    op = "return"
    mark: str


class YieldToOwner(Request):
    """From now on, free a GPU while one of the owner's processes is on it.

    The reply comes once every controller watches for them.
    """

    op = "yield_to_owner"


class Reclaim(Request):
    """The owner is back, so have the GPUs that were given way before any other waiter does."""

    op = "reclaim"


@dataclass(frozen=True)
class Lease(Request):
    """End when the process that sends this has, and with it all those that carry the mark."""

    op = "lease"
    mark: str | None = None


class Confirm(Request):
    """To a provisional hold: stay, whatever becomes of the lessee. The reply is a `HoldStatus`."""

    op = "confirm"


@dataclass(frozen=True)
class Backlog(Request):
    """From the dispatcher: this many jobs wait for the hold, or behind the job.

    Only the first of a line has a process, so that is how other users learn of the rest.
    """

    op = "backlog"
    count: int
    to_requeue: int = 0  # those that move to the machine's queue even after a stop


class GetListener(Request):
    """The reply is the hold's `Listener`, whose command may be empty."""

    op = "get_listener"


@dataclass(frozen=True)
class Wake(Request):
    """To a dispatcher, which replies once it has acted on the spool."""

    op = "wake"
    can_read: bool = False  # the spool. If the dispatcher cannot, it leaves the job to a new one


@dataclass(frozen=True)
class Submitted(Request):
    """To a dispatcher, which replies at once with the job's `Place`, and acts later."""

    op = "submitted"
    job_id: str


@dataclass(frozen=True)
class Place:
    ahead: int  # in its line
    waiting: int  # in all lines


@dataclass(frozen=True)
class StartRunner(Request):
    """From the dispatcher to a deputy, which replies once the runner has its place or has left."""

    op = "start_runner"
    job_id: str
    with_our_install: bool = False  # in place of the one that the job was submitted with


_REQUESTS = {kind.op: kind for kind in Request.__subclasses__()}


def read_request(message: Message) -> Request:
    """Raises `SettingsError` for an unknown op, and `ValueError` for nonsense."""
    if kind := _REQUESTS.get(str(message.get("op"))):
        return read_record(kind, message)
    raise SettingsError(f"this hold does not know the order {message.get('op')!r}")
