"""Every request that a hold answers, with its reply. Each is one line of JSON.

The record that is sent is also the input of the hold's step. If no reply is named, it is `Done`.

Each message carries the protocol's number, and a hold takes orders only under its own. Looking
needs none, so that the installs of one machine share its claims and its queue.
Whatever the other side sends is untrusted.
"""

import json
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, ClassVar

from keep_gpu.errors import (
    AllocationError,
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
    UnavailableError,
)
from keep_gpu.machine.limits import Limit
from keep_gpu.options import OPTIONS
from keep_gpu.status import LoanKind
from keep_gpu.system.processes import new_mark
from keep_gpu.system.records import Record, read_record
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import Size, parse_bytes, parse_duration, parse_size

Message = dict[str, Any]

NUMBER = 3  # raise it when any message changes, those over ssh included
MAX_BYTES = 128 * 1024


@dataclass(frozen=True)
class Request:
    op: ClassVar[str]
    to: str | None = field(default=None, kw_only=True)  # the id of the hold or job that is meant

    def to_message(self) -> Message:
        return {"op": self.op, **asdict(self)}


def _check(parse: Callable[[object], object], value: object) -> None:
    """Raises `SettingsError`, so that no step meets a value that no user could have typed."""
    if value is not None:
        parse(value)


# For anybody


class GetStatus(Request):
    """The reply is a `HoldStatus`."""

    op = "status"


class GetWanted(Request):
    """Which GPUs should later waiters leave to this one? The reply is `Wanted`."""

    op = "wants"


@dataclass(frozen=True)
class Wanted:
    wants: tuple[str, ...] = ()  # UUIDs
    shares: bool = False  # it would take a GPU beside others


# For the owner and root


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
    open_ended: bool = False  # the hold may end, or count as idle, while this loan lasts
    spooled: bool = False  # it is one of those that `Backlog` counts
    patience_seconds: float = 0  # how long it may wait for its turn. A hold may refuse sooner

    def __post_init__(self) -> None:
        _check(OPTIONS["target_utilization"].parse, self.target)
        _check(OPTIONS["count"].parse, self.count)
        _check(parse_bytes, self.need_bytes)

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
    kept_bytes: int = 0  # the part of the reservation that is not lent
    is_new: bool = False  # a resize has added it, so the mask of a shell may lack it


@dataclass(frozen=True)
class Lent:
    gpus: tuple[LentGPU, ...]


@dataclass(frozen=True)
class Vacate(Request):
    """From the borrower: the job shows on this GPU, so the lender's context may close."""

    op = "vacate"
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


class Lease(Request):
    """End when the process that sends this does."""

    op = "lease"


class Confirm(Request):
    """To a provisional hold: stay, whatever becomes of the lessee. The reply is a `HoldStatus`."""

    op = "confirm"


@dataclass(frozen=True)
class Requeue(Request):
    """The owner has had a turn on these GPUs. If you wait for any, go behind other users."""

    op = "requeue"
    uuids: tuple[str, ...]
    at_ns: int  # monotonic; the same for all the owner's requests, so they keep their order


@dataclass(frozen=True)
class Backlog(Request):
    """From the dispatcher: this many jobs wait for the hold, or behind the job.

    Only the first of a line has a process, so that is how other users learn of the rest.
    """

    op = "backlog"
    count: int


class GetListener(Request):
    """The reply is the hold's `Listener`, whose command may be empty."""

    op = "get_listener"


class Wake(Request):
    """To a dispatcher, which replies once it has acted on the spool."""

    op = "wake"


@dataclass(frozen=True)
class Done:
    """The reply that has nothing to tell."""


@dataclass(frozen=True)
class Refusal:
    """The reply to any request that fails."""

    error: str
    kind: str = ""  # the name of the exception's class

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, KeepGPUError):
            return cls(error.for_commands, type(error).__name__)
        return cls(f"bad request: {first_line(error)}", type(error).__name__)

    def to_error(self) -> KeepGPUError:
        known = (
            NotPermittedError,
            SettingsError,
            NotObtainedError,
            HoldEndedError,
            AllocationError,
            NeverFitsError,
            UnavailableError,
        )
        kind = next((each for each in known if each.__name__ == self.kind), KeepGPUError)
        return kind(printable(self.error))


_REQUESTS = {kind.op: kind for kind in Request.__subclasses__()}


def is_ours(message: Message) -> bool:
    """Whether it is from a keep-gpu that speaks this protocol."""
    return message.get("protocol") == NUMBER


def read_request(message: Message) -> Request:
    """Raises `SettingsError` for an unknown op, and `ValueError` for nonsense."""
    if kind := _REQUESTS.get(str(message.get("op"))):
        return read_record(kind, message)
    raise SettingsError(f"this hold does not know the order {message.get('op')!r}")


def read_reply(kind: type[Record], message: Message) -> Record:
    """Raises the error of a refusal, and `ValueError` for nonsense."""
    if "error" in message:
        raise read_record(Refusal, message).to_error()
    return read_record(kind, message)


def send(connection: socket.socket, message: Message) -> None:
    """Never waits: a message fits in the socket's buffer. Raises `OSError`."""
    line = json.dumps(message | {"protocol": NUMBER}, ensure_ascii=False) + "\n"
    if len(data := line.encode(errors="backslashreplace")) > MAX_BYTES:
        send(connection, {"error": f"a message of {len(data):,} bytes is too long to send"})
    else:
        connection.sendall(data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, buffer: bytearray) -> Message | None:
    """Read what has arrived into `buffer`, and return the message once it is whole.

    Raises `OSError` if the other side has left or is talking nonsense.
    """
    try:
        data = connection.recv(MAX_BYTES)
    except BlockingIOError:
        return None
    buffer += data
    if not data or len(buffer) > MAX_BYTES:
        raise ConnectionError("no whole message")
    if b"\n" not in data:
        return None
    try:
        message = json.loads(buffer.partition(b"\n")[0])
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ConnectionError("not a JSON object")
    return message
