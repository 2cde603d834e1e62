"""What `--hosts` and `keep-gpu peer` say to each other: lines of JSON, over ssh.

The peer's lines have a mark, which tells them from whatever a login prints.

    the client's op    the peer's answer
    (none)             Hello
    status, usage      what those commands' --json has
    start              a Progress whenever there is news of the provisional hold
    renew              an empty Progress
    confirm            a Progress that is `confirmed`

A `Refusal` can take the place of any answer.
"""

from dataclasses import dataclass
from typing import Literal

from keep_gpu.errors import UnavailableError
from keep_gpu.machine.ipc.protocol import NUMBER, Message, is_ours, read_reply
from keep_gpu.status import HoldStatus

COMMAND = "peer"
MARK = "@keep-gpu@"

RENEW_SECONDS = 1
OTHER_VERSION = "it has another version of keep-gpu; install the same one on both machines"
LEASE_SECONDS = 10  # a provisional hold that has not been renewed for this long ends

# `lapsed`: it was not renewed in time. `exists`: the user has something of that name already.
Stage = Literal["queued", "granted", "confirmed", "lapsed", "stopped", "exists"]


@dataclass(frozen=True)
class Hello:
    uid: int
    boot_id: str | None = None
    protocol: int = NUMBER


def read_hello(message: Message) -> Hello:
    if not is_ours(message):
        raise UnavailableError(OTHER_VERSION)
    return read_reply(Hello, message)


@dataclass(frozen=True)
class Progress:
    stage: Stage | None = None
    hold: HoldStatus | None = None
    text: str = ""  # its summary or, without a stage, a warning
