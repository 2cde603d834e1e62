"""The wait queue. A ticket is a socket whose name gives its place, so there is no broker."""

import os
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from keep_gpu.gpus.simulated import PRETEND_PREFIX
from keep_gpu.machine import client, protocol, sockets
from keep_gpu.status import HeldGPU, HoldStatus, Phase, State
from keep_gpu.system import processes
from keep_gpu.system.records import read_record

FOLDER = "queue/"

_TIMEOUT_SECONDS = 0.4


class Ticket(NamedTuple):
    user: str
    pid: int | None
    wants: frozenset[str]  # the UUIDs of the GPUs to leave to it
    shares: bool = False
    need: int = 1  # how many, at least
    within_reach: frozenset[str] = frozenset()  # as in `Wanted`


def ticket(joined_ns: int, requeued_ns: int = 0) -> str:
    """Tickets sort by these times, as the monotonic clock is the same for every process."""
    times = [requeued_ns, joined_ns] if requeued_ns > joined_ns else [joined_ns]
    return FOLDER + "".join(f"{each:020d}-" for each in times) + str(os.getpid())


def before_everybody(since: float) -> int:
    """A time to join at. Among themselves, such tickets go by `since`, on the monotonic clock."""
    return round(since * 1000)


def before_own_jobs() -> int:
    """Likewise. After that turn those jobs go behind other users, who so wait no longer."""
    own = (name for name, each in in_order().items() if each.uid == os.getuid() and each.for_job)
    times = [int(name.removeprefix(FOLDER)[:20]) - 1 for name in own]
    return min(times, default=time.monotonic_ns())


class QueueReader:
    def __init__(self) -> None:
        self._known: dict[str, Ticket | None] = {}  # by ticket; None: it did not answer

    def ahead_of(self, own_ticket: str | None, afresh: bool) -> list[Ticket]:
        """The earlier waiters. Unless `afresh`, only new ones are asked what they want."""
        earlier = sorted(sockets.listening(FOLDER))
        earlier = [name for name in earlier if own_ticket is None or name < own_ticket]
        self._known = {name: self._known[name] for name in earlier if name in self._known}
        unknown = [name for name in earlier if afresh or name not in self._known]
        self._known |= dict.fromkeys(unknown)
        for name, answer in client.ask(unknown, protocol.GetWanted(), _TIMEOUT_SECONDS).items():
            if answer.peer and answer.message:
                wanted, user = read_record(protocol.Wanted, answer.message), answer.peer.uid
                self._known[name] = Ticket(
                    processes.user_name(user),
                    answer.peer.pid,
                    frozenset(wanted.wants),
                    wanted.shares,
                    max(1, wanted.need),
                    frozenset(wanted.within_reach),
                )
        return [waiter for name in earlier if (waiter := self._known[name])]


def requeue_own(uuids: Sequence[str]) -> None:
    """This user has had a turn on these GPUs, so their other requests go behind other users'."""
    tickets = sockets.listening(FOLDER)
    pids = {name: name.rpartition("-")[2] for name in tickets}
    own = [
        name
        for name, pid in pids.items()
        if pid.isdecimal() and processes.owner(int(pid)) == os.getuid()
    ]
    if len(own) < len(tickets):
        client.ask(own, protocol.Requeue(tuple(uuids), time.monotonic_ns()), _TIMEOUT_SECONDS)


def in_order(silent: Collection[sockets.Peer] = ()) -> dict[str, HoldStatus]:
    """What each ticket says of itself, in the order in which they are served.

    A ticket that gives no name gets an empty one. The `silent` processes are not waited for.
    """
    tickets = sorted(sockets.listening(FOLDER))
    if silent:
        tickets = [name for name, peer in client.peers(tickets).items() if peer not in silent]
    answers = client.ask(tickets, protocol.GetStatus(), _TIMEOUT_SECONDS)
    return {name: answer.as_status("") for name, answer in answers.items() if answer.peer}


def as_waiters(tickets: Collection[str]) -> dict[str, HoldStatus]:
    """Statuses for tickets that belong to no hold, if they keep a GPU from later waiters."""
    waiters = {}
    for name, answer in client.ask(tickets, protocol.GetWanted(), _TIMEOUT_SECONDS).items():
        wants = read_record(protocol.Wanted, answer.message or {}).wants
        if answer.peer and wants:
            simulated = all(uuid.startswith(PRETEND_PREFIX) for uuid in wants)
            waiters[name] = HoldStatus(
                name="?",
                pid=answer.peer.pid,
                uid=answer.peer.uid,
                user=processes.user_name(answer.peer.uid),
                phase=Phase.QUEUED,
                reason=f"pid {answer.peer.pid or '?'} has a ticket, but is no listed hold",
                simulated=simulated,
                gpus=tuple(
                    HeldGPU(uuid=uuid, state=State.WAITING, simulated=simulated)
                    for uuid in dict.fromkeys(wants)
                ),
            )
    return waiters
