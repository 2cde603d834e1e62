"""Every request that a hold answers, with its reply. Each is one line of JSON.

Each message carries the protocol's number, and a hold takes orders only under its own. Looking
needs none, so that the installs of one machine share its claims and its queue.
Whatever the other side sends is untrusted.
"""

import json
import socket
from dataclasses import asdict, dataclass, field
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
from keep_gpu.status import Asked, HoldStatus
from keep_gpu.system.records import Record, read_record
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import Timestamp

Message = dict[str, Any]

NUMBER = 3  # raise it when any message changes, those over ssh included
MAX_BYTES = 128 * 1024
MOST_WAITING = 10_000  # jobs in one spool


@dataclass(frozen=True)
class SocketRequest:
    op: ClassVar[str]
    job: str | None = field(default=None, kw_only=True)  # to a dispatcher: the id of the one meant

    def to_message(self) -> Message:
        return {"op": self.op, **asdict(self)}


# For anybody


class GetStatus(SocketRequest):
    """The reply is a `HoldStatus`."""

    op = "status"


class GetWanted(SocketRequest):
    """Which GPUs should later waiters leave to this one? The reply is `Wanted`."""

    op = "wants"


@dataclass(frozen=True)
class Wanted:
    wants: tuple[str, ...] = ()  # UUIDs
    shares: bool = False  # it would take a GPU beside others


@dataclass(frozen=True)
class ListWaiting(SocketRequest):
    """To a dispatcher. The reply is `WaitingJobs`, with no jobs if `known_version` is current."""

    op = "list_waiting"
    after: str = ""  # the id of the last job of the page before
    known_version: str = ""


@dataclass(frozen=True)
class WaitingJob:
    id: str
    line: str
    queued_at: Timestamp
    command: str | None = None
    note: str | None = None
    hold: str | None = None
    simulated: bool = False
    asked: Asked | None = None


@dataclass(frozen=True)
class WaitingJobs:
    jobs: tuple[WaitingJob, ...] = ()
    more: bool = False
    version: str = "none yet"


# For the owner and root


@dataclass(frozen=True)
class Stop(SocketRequest):
    """The reply is `Stopped`, once the memory is free."""

    op = "stop"
    reason: str | None = None
    by_name: bool = True  # false: as one of all its owner's


@dataclass(frozen=True)
class StopWhenDone(SocketRequest):
    """End once no job runs or waits. The reply is `Stopped`."""

    op = "stop_when_done"
    reason: str | None = None


@dataclass(frozen=True)
class StopIn(SocketRequest):
    """Tell the owner now, and stop after this long. The reply is `Done`."""

    op = "stop_in"
    seconds: float
    reason: str | None = None


@dataclass(frozen=True)
class Stopped:
    after_job: bool = False  # not yet: it is draining
    exiting: bool = False  # its process goes with it


@dataclass(frozen=True)
class Extend(SocketRequest):
    """The reply is a `HoldStatus`."""

    op = "extend"
    seconds: float


@dataclass(frozen=True)
class Resize(SocketRequest):
    """The reply is `Resized`, once that is done or the hold has its place in the queue."""

    op = "resize"
    count: int | None = None  # None: only the size changes
    uuids: tuple[str, ...] = ()  # the GPUs to choose from; none: any
    vram: str | None = None
    wait: bool = False


@dataclass(frozen=True)
class Resized:
    has_given_masks: bool = False  # to a shell or to `env`


@dataclass(frozen=True)
class Lend(SocketRequest):
    """The reply is `Lent`, once the memory is free."""

    op = "lend"
    command: str
    mark: str  # the value that the job's processes are marked with
    target: float  # utilization to keep up meanwhile
    uuids: tuple[str, ...] = ()  # the GPUs to choose from; none: all of the hold's
    count: int | None = None  # None: all of those
    patience_seconds: float = 0  # how long it may wait for its turn. A hold may refuse sooner
    in_process: bool = False  # the caller does the work itself, and starts no job
    for_shell: bool = False  # it takes no turn, and jobs may run beside it
    spooled: bool = False  # it is one of those that `Backlog` counts
    need_bytes: int | None = None  # of each GPU, besides a context. None: all of it
    open_ended: bool = False  # the hold may end, or count as idle, while this loan lasts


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
class Vacate(SocketRequest):
    """From the borrower: the job shows on this GPU, so the lender's context may close."""

    op = "vacate"
    uuid: str


@dataclass(frozen=True)
class JobStarted(SocketRequest):
    """From the borrower: the next in line may go ahead."""

    op = "job_started"
    mark: str


@dataclass(frozen=True)
class Return(SocketRequest):
    """From the borrower: end the loan once the job's processes have gone, or drop the request."""

    op = "return"
    mark: str | None = None


class YieldToOwner(SocketRequest):
    """From now on, free a GPU while one of the owner's processes is on it."""

    op = "yield_to_owner"


@dataclass(frozen=True)
class MakeRoom(SocketRequest):
    """Leave this much of each GPU to the owner's programs, in place of any room made before.

    It lasts until the next `MakeRoom` or `YieldToOwner`. The reply comes once the memory is free.
    """

    op = "make_room"
    need_bytes: int | None = None  # None: take the room back


class EndWithCaller(SocketRequest):
    """End when the process that sends this does."""

    op = "end_with_caller"


@dataclass(frozen=True)
class Requeue(SocketRequest):
    """The owner has had a turn on these GPUs. If you wait for any, go behind other users."""

    op = "requeue"
    uuids: tuple[str, ...]
    at_ns: int  # monotonic; the same for all the owner's requests, so they keep their order


@dataclass(frozen=True)
class Backlog(SocketRequest):
    """From the dispatcher: this many jobs wait for the hold, of which it sees only the first."""

    op = "backlog"
    count: int


class GetListener(SocketRequest):
    """The reply is the hold's `Listener`, whose command may be empty."""

    op = "get_listener"


@dataclass(frozen=True)
class Submit(SocketRequest):
    """To a dispatcher: this job is new in the spool. The reply is `Accepted`."""

    op = "submit"
    id: str


@dataclass(frozen=True)
class Accepted:
    status: HoldStatus
    summary: str
    warnings: tuple[str, ...] = ()


class Wake(SocketRequest):
    """To a dispatcher: a job has started or ended."""

    op = "wake"


class Settle(SocketRequest):
    """To a dispatcher, which replies once no job waits for a hold that has ended."""

    op = "settle"


@dataclass(frozen=True)
class Done:
    """The reply that has nothing to tell."""


@dataclass(frozen=True)
class Refusal:
    """The reply to any request that fails."""

    error: str
    kind: str = ""  # the name of the exception's class
    exit_code: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, KeepGPUError):
            return cls(error.for_commands, type(error).__name__, exit_code=error.exit_code)
        return cls(f"bad request: {first_line(error)}", type(error).__name__)

    def to_error(self, trusted: bool) -> KeepGPUError:
        """`trusted`: it is from the user's own dispatcher, and is passed on as it is."""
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
        lines = self.error.split("\n") if trusted else [self.error]
        error = kind("\n".join(map(printable, lines)))
        if trusted and self.exit_code:
            error.exit_code = self.exit_code
        return error


_REQUESTS = {kind.op: kind for kind in SocketRequest.__subclasses__()}


def is_ours(message: Message) -> bool:
    """Whether it is from a keep-gpu that speaks this protocol."""
    return message.get("protocol") == NUMBER


def read_request(message: Message) -> SocketRequest:
    """Raises `SettingsError` for an unknown op, and `ValueError` for nonsense."""
    if kind := _REQUESTS.get(str(message.get("op"))):
        return read_record(kind, message)
    raise SettingsError(f"this hold does not know the order {message.get('op')!r}")


def read_reply(kind: type[Record], message: Message, trusted: bool = False) -> Record:
    """Raises the error of a refusal, and `ValueError` for nonsense."""
    if "error" in message:
        raise read_record(Refusal, message).to_error(trusted)
    return read_record(kind, message)


def send(connection: socket.socket, message: Message) -> None:
    """Never waits: a message fits in the socket's buffer. Raises `OSError`."""
    line = json.dumps(message | {"protocol": NUMBER}, ensure_ascii=False) + "\n"
    connection.sendall(line.encode(errors="backslashreplace"), socket.MSG_NOSIGNAL)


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
