"""How processes on one machine talk: one line of JSON each way.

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
from keep_gpu.system.records import Record, read_record
from keep_gpu.system.text import first_line, printable

Message = dict[str, Any]

NUMBER = 3  # raise it when any message changes, those over ssh included
MAX_BYTES = 128 * 1024


@dataclass(frozen=True)
class Request:
    op: ClassVar[str]
    to: str | None = field(default=None, kw_only=True)  # the id of the hold or job that is meant

    def to_message(self) -> Message:
        return {"op": self.op, **asdict(self)}


# Claims and tickets need only these. `requests` has the others.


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
    need: int = 1  # how many, at least
    within_reach: tuple[str, ...] = ()  # those that are free, or would be without idle holds


# For the owner and root
@dataclass(frozen=True)
class Requeue(Request):
    """From the owner, who has had a turn on these GPUs: if you wait for any, go behind others."""

    op = "requeue"
    uuids: tuple[str, ...]
    at_ns: int  # monotonic; the same for all the owner's requests, so they keep their order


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
        # Indented, so that none can pass for a line of our own.
        return kind("\n  ".join(map(printable, self.error.split("\n"))))


def is_ours(message: Message) -> bool:
    """Whether it is from a keep-gpu that speaks this protocol."""
    return message.get("protocol") == NUMBER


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
