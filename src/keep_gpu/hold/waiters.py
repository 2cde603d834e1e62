"""Look at the machine's queue, for a hold that keeps a GPU idle or has given way."""

import os

from keep_gpu.hold.book import Book
from keep_gpu.hold.messages import Waiters
from keep_gpu.machine import queue
from keep_gpu.machine.claims import ClaimReader
from keep_gpu.status import HoldStatus
from keep_gpu.system.processes import user_name

LOOK_SECONDS = 1.5


def look(book: Book) -> Waiters:
    """Asks no more than the hold needs to know."""
    if not (book.idle or book.given):
        return Waiters()
    # Two stalled holds may each have a GPU that the other needs. The one that gave first gets both.
    own = queue.ticket(queue.before_everybody(book.gave_way_at)) if book.is_stalled else None
    everybody = queue.QueueReader().ahead_of(own, afresh=True)
    tickets = tuple(each for each in everybody if each.pid != os.getpid() and each.within_reach)
    claims = ClaimReader().read() if tickets and (book.giving_way or book.given) else {}
    others = [
        (uuid, each) for uuid, there in claims.items() for each in there if each.pid != os.getpid()
    ]
    return Waiters(
        tickets,
        user_name(os.getuid()),
        claimed=frozenset(uuid for uuid, _ in others),
        kept=frozenset(uuid for uuid, hold in others if not _gives_way(hold, uuid)),
    )


def _gives_way(hold: HoldStatus, uuid: str) -> bool:
    return any(gpu.gives_way for gpu in hold.gpus if gpu.uuid == uuid)
