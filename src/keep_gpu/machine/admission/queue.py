"""The wait queue. A ticket is a socket named for its time of arrival, so there is no broker."""

import os
import time
from typing import NamedTuple

from keep_gpu.machine.ipc import client, protocol, sockets
from keep_gpu.status import HoldStatus
from keep_gpu.system.processes import user_name
from keep_gpu.system.records import read_record

FOLDER = "queue/"

_PATIENCE_SECONDS = 0.4


class Waiter(NamedTuple):
    user: str
    pid: int | None
    wants: frozenset[str]  # the UUIDs of the GPUs to leave to it


def new_ticket() -> str:
    """Tickets sort by arrival: the monotonic clock is the same for every process."""
    return f"{FOLDER}{time.monotonic_ns():020d}-{os.getpid()}"


def ahead_of(ticket: str | None) -> list[Waiter]:
    """The earlier waiters. One that hangs is passed over."""
    earlier = [name for name in sockets.listening(FOLDER) if ticket is None or name < ticket]
    waiters = []
    for answer in client.ask(earlier, protocol.Wants(), _PATIENCE_SECONDS).values():
        if answer.peer and answer.message:
            wants = frozenset(read_record(protocol.Wanted, answer.message).wants)
            waiters.append(Waiter(user_name(answer.peer.uid), answer.peer.pid, wants))
    return waiters


def in_order() -> list[HoldStatus]:
    """The holds that have a ticket, in the order in which they are served."""
    answers = client.ask(sockets.listening(FOLDER), protocol.Status(), _PATIENCE_SECONDS)
    return [answers[ticket].as_status("?") for ticket in sorted(answers) if answers[ticket].message]
