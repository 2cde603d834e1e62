"""List this machine's holds and jobs, each waiter with its place in the queue."""

import functools
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.machine import claims, client, protocol, queue, registration, sockets
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import OTHER_VERSION, UNRESPONSIVE, HeldGPU, HoldStatus, Phase
from keep_gpu.storage import spool
from keep_gpu.system import processes
from keep_gpu.system.text import did_you_mean

STATUS_SECONDS = 0.7

_CLOSING_SECONDS = 0.1  # a hold that ends closes one socket after another


@dataclass
class Listed:
    status: HoldStatus
    socket: str | None = None
    line: str | None = None  # of a job that waits in the spool, and so has no socket


def everybody(name: str | None = None) -> list[Listed]:
    """Everybody's holds and jobs, or only those called `NAME` or `USER/NAME`. Oldest first.

    Of another user's detached jobs, only those that have a process can be seen.
    """
    plain = name and name.rpartition("/")[2]
    waiting = _in_spool(plain)  # first, since a job moves on from there to its runner
    found = _with_processes(plain)
    own = {hold.status.name for hold in found if hold.status.uid == os.getuid()}
    found += [job for job in waiting if job.status.name not in own]
    last = "~"  # sorts after any time
    return sorted(
        (hold for hold in found if name is None or is_named(hold.status, name)),
        key=lambda hold: (hold.status.started_at or last, hold.status.id or "", hold.socket or ""),
    )


def _in_spool(name: str | None) -> list[Listed]:
    try:
        if name:
            entries = [spool.read(job_id)] if (job_id := spool.waiting_named(name)) else []
        else:
            entries = spool.entries()
    except (OSError, KeepGPUError):  # then nothing can have been submitted
        return []
    found = []
    for entry in entries:
        if entry.stage is spool.Stage.WAITING:
            try:
                found.append(_listed(entry))
            except (FileNotFoundError, KeepGPUError):  # it was refused, or its record is damaged
                continue
    return found


def _with_processes(name: str | None) -> list[Listed]:
    listed = sockets.listening(registration.FOLDER)
    wanted = [socket for socket in listed if name in (None, registration.name_on(socket))]
    answers = client.ask(wanted, protocol.GetStatus(), STATUS_SECONDS)
    if any(answer.hung_up for answer in answers.values()):  # it may have ended meanwhile
        alive = sockets.listening(registration.FOLDER)
        answers = {socket: answer for socket, answer in answers.items() if socket in alive}
    for socket, answer in answers.items():
        answer.peer = answer.peer or registration.presumed_peer(socket)
    found = {name: answer.as_status(registration.name_on(name)) for name, answer in answers.items()}
    claimed = claims.by_pid() if any(hold.phase is None for hold in found.values()) else {}
    return [
        Listed(hold if hold.phase else _unheard(hold, claimed.get(hold.pid, [])), socket)
        for socket, hold in found.items()
    ]


def _unheard(hold: HoldStatus, uuids: list[str]) -> HoldStatus:
    """A hold that says nothing that we can read still has its claims, which tell its GPUs."""
    state, reason = UNRESPONSIVE, "its program is too busy to answer just now"
    if hold.is_of_other_version:
        state, reason = OTHER_VERSION, "it runs another version of keep-gpu; restart it"
    elif is_stopped(hold):
        reason = "its process is stopped"
    gpus = tuple(HeldGPU(uuid=uuid, state=state, reason=reason) for uuid in uuids)
    return replace(hold, reason=reason, gpus=gpus)


def is_named(hold: HoldStatus, name: str) -> bool:
    """`name` is `NAME` or `USER/NAME`."""
    user, _, plain = name.rpartition("/")
    return hold.name == plain and user in ("", hold.user)


def no_such_hold(name: str, others: Sequence[HoldStatus]) -> SettingsError:
    hint = did_you_mean(name.rpartition("/")[2], (hold.name for hold in others))
    return missing(name, f"there is no hold or job {name!r}", hint)


def missing(name: str, cause: str, hint: str = "") -> SettingsError:
    error = SettingsError(cause + (hint or "; keep-gpu status lists them"))
    error.missing_hold = name
    return error


def is_stopped(hold: HoldStatus) -> bool:
    process = processes.find(hold.pid) if hold.pid else None
    return process is not None and process.stopped


@functools.lru_cache(maxsize=spool.MOST_WAITING)
def _listed(entry: spool.Entry) -> Listed:
    """Cached, as `serve` lists the spool every 1.5 s."""
    return Listed(read_waiting(entry.id), line=entry.line)


def read_waiting(job_id: str) -> HoldStatus:
    """Of one of the caller's jobs that has no process yet. Raises as `history.read_as` does."""
    from keep_gpu.storage import history  # most looks find the spool empty, and must be quick
    from keep_gpu.storage.job import Job

    return history.read_as(Job, job_id)[0].waiting_status()


# Places in the queue


def with_queue(clients: Sequence[Listed]) -> list[HoldStatus]:
    """The holds with their places, and after them the tickets that belong to none."""
    found = [hold.status for hold in clients]
    silent = [
        Peer(hold.pid, hold.uid)
        for hold in found
        if not (hold.phase or hold.is_of_other_version) and hold.pid and hold.uid is not None
    ]
    tickets = queue.in_order(silent)
    if unlisted := _unlisted(tickets, found):
        # It may be a hold that has just started or ended. A hold is listed before it has a ticket,
        # so a ticket belongs to none only if it answers both before and after a listing without it.
        clients = everybody()
        found = [hold.status for hold in clients]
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

    def place_of(client: Listed) -> int | None:
        hold = client.status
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


def _at_place(hold: Listed, place: int | None) -> HoldStatus:
    """A copy is costly, and most jobs in the spool keep their places between looks."""
    if hold.status.queue_position != place:
        hold.status = replace(hold.status, queue_position=place)
    return hold.status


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
        # A hold that grows lists the GPUs that it has, and one of another version none.
        wanted = (not waiter.growing_since and {gpu.uuid for gpu in waiter.gpus}) or everything
        positions[ticket] = 1 + len([each for each in ahead if each & wanted])
        ahead.append(wanted)
    return positions
