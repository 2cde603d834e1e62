"""Resolve a name to the hold or job that it stands for. Nothing else does."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine import handle, roster
from keep_gpu.machine.handle import Handle
from keep_gpu.status import mark_of, name_in
from keep_gpu.storage import history, spool
from keep_gpu.system.leftovers import Leftovers
from keep_gpu.system.text import is_pattern, matcher, printable


def find_all(name: str | None = None) -> list[Handle]:
    """As `roster.everybody` lists them."""
    return [Handle(each.status, each.socket) for each in roster.everybody(name)]


def own(name: str) -> Handle | None:
    return next((hold for hold in find_all(name) if hold.is_own), None)


def find(name: str, *, own: bool = False, past: bool = False) -> Handle:
    """The caller's of that name; with `past`, else their last; or else another user's.

    With `own`, another user's is refused, even to root.
    """
    hold = _resolve(name, find_all(name), history.ids_by_name().get(name, []) if past else [])
    if own and not hold.is_own:
        owner, kind = hold.seen.user, "job" if hold.seen.for_job else "hold"
        raise NotPermittedError(f"{printable(name)} is {owner}'s {kind}; you can use only your own")
    return hold


def end_leftovers(name: str) -> bool:
    """End what the caller's last job of that name has left running. False if there is nothing."""
    last = None if is_pattern(name) else history.latest(history.ids_named([name]))
    if not (last and last.is_here and last.is_own and last.record.kind == "job"):
        return False
    if found := (leftovers := Leftovers(mark_of(last.record.id))).look():
        leftovers.end()
    return bool(found)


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
                named = [hold for hold in namesakes if roster.is_named(hold.seen, name)]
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
    raise roster.missing(pattern, f"no hold or job matches {pattern!r}")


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
        raise roster.no_such_hold(name, [hold.seen for hold in find_all()])
    if living[1:] and os.geteuid() == 0:
        choices = " or ".join(f"{hold.seen.user}/{hold.name}" for hold in living)
        raise SettingsError(f"several users have a hold {name!r}; say {printable(choices)}")
    return living[0]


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


def unreached(names: Sequence[str], stopped: Sequence[Handle]) -> list[KeepGPUError]:
    """The jobs that a stop of these names, or of all on this machine, has had no way to reach."""
    try:
        spool.entries()
        matches = matcher(names or ["*"])
        others = [each for each in spool.of_other_scopes() if matches(name_in(each))]
    except OSError as error:
        return [
            KeepGPUError(f"cannot reach your waiting jobs in {spool.folder()}: {error.strerror}")
        ]
    except SettingsError:  # a user without a home has none
        others = []
    places = Counter(
        "another container or namespace" if each.is_here else each.record.host
        for each in filter(None, map(history.read, others))
        if each.is_own and not each.record.is_over and (names or each.is_here)
    )
    for job in (each.seen for each in stopped if each.seen.for_job and not each.is_own):
        lender = job.borrows_from and next(iter(find_all(f"{job.user}/{job.borrows_from}")), None)
        places[f"{job.user}'s spool"] += (lender.seen if lender else job).waiting_jobs
    return [
        KeepGPUError(f"cannot reach the jobs in {printable(place)}; stop them from there")
        for place in +places
    ]
