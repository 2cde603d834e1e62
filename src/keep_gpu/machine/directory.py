"""List this machine's holds and jobs, and resolve a name to one of them. Nothing else does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine import holds, registration
from keep_gpu.machine.admission import claims
from keep_gpu.machine.holds import Handle
from keep_gpu.machine.ipc import client, protocol, sockets
from keep_gpu.reports import history, spool
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, name_in
from keep_gpu.system.text import did_you_mean, is_pattern, printable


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
                    found.append(holds.in_spool(entry))
    return found


def _with_processes(name: str | None) -> list[Handle]:
    listed = sockets.listening(registration.FOLDER)
    wanted = [socket for socket in listed if name in (None, registration.name_on(socket))]
    answers = client.ask(wanted, protocol.GetStatus(), holds.STATUS_SECONDS)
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
    elif holds.is_stopped(hold):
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
    places = [holds.is_on(name, host) for host, name in sorted(newest_on.items())]
    return SettingsError("\n".join(places)) if places else error
