"""List this machine's holds and jobs with their places, and resolve a name to one of them."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine import claims, client, handle, protocol, queue, registration, sockets
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, Phase, name_in
from keep_gpu.storage import history, spool
from keep_gpu.system.text import did_you_mean, is_pattern, printable

_CLOSING_SECONDS = 0.1  # a hold that ends closes one socket after another


def find_all(name: str | None = None) -> list[Handle]:
    """Everybody's holds and jobs, or only those called `NAME` or `USER/NAME`. Oldest first.

    Of another user's detached jobs, only those that have a process can be seen.
    """
    plain = name and name.rpartition("/")[2]
    waiting = _in_spool(plain)  # first, since a job moves on from there to its runner
    found = _with_processes(plain)
    own = {hold.name for hold in found if hold.is_own}
    found += [job for job in waiting if job.name not in own]
    last = "~"  # sorts after any time
    return sorted(
        (hold for hold in found if name is None or is_named(hold.seen, name)),
        key=lambda hold: (hold.seen.started_at or last, hold.id or "", hold.socket or ""),
    )


def own(name: str) -> Handle | None:
    return next((hold for hold in find_all(name) if hold.is_own), None)


def _in_spool(name: str | None) -> list[Handle]:
    found = []
    if any(name in (None, name_in(each)) for each in spool.ids(spool.Stage.WAITING)):
        for entry in spool.entries():
            if entry.stage is spool.Stage.WAITING and name in (None, name_in(entry.id)):
                with suppress(FileNotFoundError, history.DamagedRecordError):
                    found.append(handle.in_spool(entry))
    return found


def _with_processes(name: str | None) -> list[Handle]:
    listed = sockets.listening(registration.FOLDER)
    wanted = [socket for socket in listed if name in (None, registration.name_on(socket))]
    answers = client.ask(wanted, protocol.GetStatus(), handle.STATUS_SECONDS)
    if any(answer.hung_up for answer in answers.values()):  # it may have ended meanwhile
        alive = sockets.listening(registration.FOLDER)
        answers = {socket: answer for socket, answer in answers.items() if socket in alive}
    for socket, answer in answers.items():
        answer.peer = answer.peer or registration.presumed_peer(socket)
    found = {name: answer.as_status(registration.name_on(name)) for name, answer in answers.items()}
    claimed = claims.by_pid() if any(hold.phase is None for hold in found.values()) else {}
    return [
        Handle(hold if hold.phase else _unheard(hold, claimed.get(hold.pid, [])), socket)
        for socket, hold in found.items()
    ]


def _unheard(hold: HoldStatus, uuids: list[str]) -> HoldStatus:
    """A hold that says nothing that we can read still has its claims, which tell its GPUs."""
    state, reason = UNRESPONSIVE, "its program is too busy to answer just now"
    if hold.is_of_other_version:
        state, reason = "other version", "it runs another version of keep-gpu; restart it"
    elif handle.is_stopped(hold):
        reason = "its process is stopped"
    gpus = tuple(HeldGPU(uuid=uuid, state=state, reason=reason) for uuid in uuids)
    return replace(hold, reason=reason, gpus=gpus)


def is_named(hold: HoldStatus, name: str) -> bool:
    """`name` is `NAME` or `USER/NAME`."""
    user, _, plain = name.rpartition("/")
    return hold.name == plain and user in ("", hold.user)


def find(name: str, *, own: bool = False, past: bool = False) -> Handle:
    """The caller's of that name; with `past`, else their last; or else another user's.

    With `own`, another user's is refused, even to root.
    """
    hold = _resolve(name, find_all(name), history.ids_by_name().get(name, []) if past else [])
    if own and not hold.is_own:
        owner, kind = hold.seen.user, "job" if hold.seen.for_job else "hold"
        raise NotPermittedError(f"{printable(name)} is {owner}'s {kind}; you can use only your own")
    return hold


def find_each(names: Sequence[str], past: bool = False) -> tuple[list[Handle], list[SettingsError]]:
    """As `find` for each name, and all the caller's that a pattern matches; and what is missing."""
    living: dict[str, list[Handle]] = {}
    for hold in find_all(None if names[1:] or is_pattern(names[0]) else names[0]):
        living.setdefault(hold.name, []).append(hold)
    recorded = history.ids_by_name() if past else {}
    found: dict[object, Handle] = {}
    missing = []
    for wanted in names:
        try:
            for name in _matching(wanted, living, recorded) if is_pattern(wanted) else [wanted]:
                namesakes = living.get(name.rpartition("/")[2], [])
                named = [hold for hold in namesakes if is_named(hold.seen, name)]
                hold = _resolve(name, named, recorded.get(name, []))
                found.setdefault((hold.seen.uid, hold.name), hold)
        except SettingsError as error:
            missing.append(error)
    return list(found.values()), missing


def _matching(
    pattern: str, living: dict[str, list[Handle]], recorded: dict[str, list[str]]
) -> list[str]:
    """In the order of their latest uses. `USER/PATTERN` matches another user's."""
    user, slash, plain = pattern.rpartition("/")
    names = [] if user else sorted(recorded, key=lambda name: recorded[name][0])
    for name, namesakes in living.items():
        if any(hold.seen.user == user if user else hold.is_own for hold in namesakes):
            names.append(name)
    if matched := [user + slash + name for name in names if fnmatchcase(name, plain)]:
        return list(dict.fromkeys(matched))
    raise _missing(pattern, f"no hold or job matches {pattern!r}")


def _resolve(name: str, living: Sequence[Handle], record_ids: Sequence[str]) -> Handle:
    own = next((hold for hold in living if hold.is_own), None)
    last = None if own and own.id else history.latest(record_ids)
    if own:
        if last and last.is_here and not last.record.is_over:  # it is too silent to tell its id
            own.id = last.record.id
        return own
    if last:
        hold = Handle.of(last.record.id)
        hold.other_host = None if last.is_here or last.record.is_over else last.record.host
        return hold
    if not living:
        raise no_such_hold(name, [hold.seen for hold in find_all()])
    if living[1:] and os.geteuid() == 0:
        choices = " or ".join(f"{hold.seen.user}/{hold.name}" for hold in living)
        raise SettingsError(f"several users have a hold {name!r}; say {printable(choices)}")
    return living[0]


def no_such_hold(name: str, others: Sequence[HoldStatus]) -> SettingsError:
    hint = did_you_mean(name.rpartition("/")[2], (hold.name for hold in others))
    return _missing(name, f"there is no hold or job {name!r}", hint)


def _missing(name: str, cause: str, hint: str = "") -> SettingsError:
    error = SettingsError(cause + (hint or "; keep-gpu status lists them"))
    error.missing_hold = name
    return error


def where_it_is(error: KeepGPUError) -> KeepGPUError:
    """In place of "there is no such hold", if other machines of this home have it."""
    newest_on: dict[str, str] = {}
    with suppress(KeepGPUError):
        for name, record_ids in history.ids_by_name().items() if error.missing_hold else ():
            last = fnmatchcase(name, str(error.missing_hold)) and history.latest(record_ids)
            if last and not (last.is_here or last.record.is_over):
                newest_on.setdefault(last.record.host, name)
    places = [handle.is_on(name, host) for host, name in sorted(newest_on.items())]
    return SettingsError("\n".join(places)) if places else error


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
        clients = find_all()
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
