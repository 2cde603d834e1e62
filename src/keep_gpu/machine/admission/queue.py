"""The wait queue. A ticket is a socket named for its time of arrival, so there is no broker."""

import os
import time

from keep_gpu.machine.ipc import client, sockets

FOLDER = "queue/"

_PATIENCE_SECONDS = 0.4


def new_ticket() -> str:
    """Tickets sort by arrival: the monotonic clock is the same for every process."""
    return f"{FOLDER}{time.monotonic_ns():020d}-{os.getpid()}"


def wanted_ahead(ticket: str | None) -> list[set[str]]:
    """The UUIDs that each earlier waiter wants kept for it. One that hangs wants nothing."""
    earlier = [name for name in sockets.listening(FOLDER) if ticket is None or name < ticket]
    answers = client.ask(earlier, {"op": "wants"}, _PATIENCE_SECONDS).values()
    lists = [(answer.message or {}).get("wants") for answer in answers]
    return [{str(uuid) for uuid in each} for each in lists if isinstance(each, list)]
