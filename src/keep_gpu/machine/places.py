"""Give each waiter its place in the queue, also one whose ticket belongs to no hold."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from keep_gpu.machine import directory
from keep_gpu.machine.admission import queue
from keep_gpu.machine.holds import Handle
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.status import HoldStatus, Phase

_CLOSING_SECONDS = 0.1  # a hold that ends closes one socket after another


def with_queue(clients: Sequence[Handle]) -> list[HoldStatus]:
    """The holds with their places, and after them the tickets that belong to none."""
    found = [hold.seen for hold in clients]
    silent = [
        Peer(hold.pid, hold.uid)
        for hold in found
        if hold.phase is None and hold.pid and hold.uid is not None
    ]
    tickets = queue.in_order(silent)
    if unlisted := _unlisted(tickets, found):
        # It may be a hold that has just started or ended. A hold is listed before it has a ticket,
        # so a ticket belongs to none only if it answers both before and after a listing without it.
        clients = directory.find_all()
        found = [hold.seen for hold in clients]
        if unlisted := _unlisted(tickets, found):
            time.sleep(_CLOSING_SECONDS)
    unowned = queue.as_waiters(unlisted)
    waiters = {name: each for name, each in tickets.items() if name not in unlisted} | unowned
    positions = _positions(waiters)
    by_hold = {(waiters[name].pid, waiters[name].name): place for name, place in positions.items()}
    # A job that waits for a loan has no ticket, and has its place from its lender.
    in_lines = {
        (lender.uid, pid): place
        for lender in found
        for place, pid in enumerate(lender.waiting_pids, 1)
    }
    # One in the spool has no place yet, and will come behind all that have.
    last = {(hold.uid, hold.name): len(hold.waiting_pids) for hold in found if not hold.for_job}
    behind: Counter[tuple[object, ...]] = Counter()

    def place_of(client: Handle) -> int | None:
        hold = client.seen
        if client.line is not None:
            behind[hold.uid, client.line] += 1
            ahead = (
                last.get((hold.uid, hold.borrows_from), 0)
                if hold.borrows_from
                else max(positions.values(), default=0)
            )
            return ahead + behind[hold.uid, client.line]
        if hold.borrows_from and hold.phase is Phase.QUEUED:
            return in_lines.get((hold.uid, hold.pid or 0))
        return by_hold.get((hold.pid, hold.name))

    return [_at_place(hold, place_of(hold)) for hold in clients] + [
        replace(waiter, queue_position=positions[name]) for name, waiter in unowned.items()
    ]


def _at_place(hold: Handle, place: int | None) -> HoldStatus:
    """A copy is costly, and most jobs in the spool keep their handles and places between looks."""
    if hold.seen.queue_position != place:
        hold.seen = replace(hold.seen, queue_position=place)
    return hold.seen


def _unlisted(tickets: dict[str, HoldStatus], found: Sequence[HoldStatus]) -> list[str]:
    """A ticket that was too busy to tell its name may be any hold of its process."""
    pids = {each.pid for each in tickets.values()}
    holders = [hold for hold in found if hold.pid in pids]
    listed = {(hold.pid, hold.uid, name) for hold in holders for name in (hold.name, "")}
    return [name for name, each in tickets.items() if (each.pid, each.uid, each.name) not in listed]


def _positions(waiters: dict[str, HoldStatus]) -> dict[str, int]:
    """By ticket. Only waiters that want one of the same GPUs count as ahead of each other."""
    positions = {}
    ahead: list[set[str]] = []
    everything = {gpu.uuid for waiter in waiters.values() for gpu in waiter.gpus}
    for ticket, waiter in sorted(waiters.items()):
        # A hold that grows lists the GPUs that it has, and would take any other.
        wanted = everything if waiter.growing_since else {gpu.uuid for gpu in waiter.gpus}
        positions[ticket] = 1 + len([each for each in ahead if each & wanted])
        ahead.append(wanted)
    return positions
