"""Which GPUs a request may take now, and if none, what stands in its way.

Pure: time and the queue are given.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from keep_gpu.gpus.base import CONTEXT_BYTES, GPU
from keep_gpu.machine.queue import Ticket
from keep_gpu.occupancy import ListedClaim, ListedProcess, View
from keep_gpu.status import HoldStatus
from keep_gpu.system.text import plural
from keep_gpu.units import MIB, Size, Timestamp, format_bytes, format_duration, parse_time

_EMPTY_SLACK_BYTES = 64 * MIB

_MOST_USERS = 3

# How long a waiter that needs several GPUs may keep a free one from later requests.
LONGEST_KEEP_SECONDS = 600


class Rules(NamedTuple):
    """What stands in one request's way. Another user always does, unless it shares."""

    uid: int
    pid: int
    granted_by: frozenset[int] = frozenset()  # the holds that were handed to the job we are in
    share: bool = False
    own_holds: bool = True
    own_jobs: bool = True
    unknown_use: bool = True
    needs_telemetry: bool = True
    size: Size | None = None
    needs_room: bool = True  # false: a lack of memory is left to the retries, unless it is lent
    may_begin_lent: bool = False  # beside the owner's programs
    packs: bool = False  # a job with a need, which goes beside its owner's other such jobs

    @property
    def may_join(self) -> bool:
        """Whether it can take a GPU that has a claim, so that the promises there count."""
        return self.share or self.packs or not self.own_holds

    def claim_blocks(self, claim: ListedClaim | HoldStatus) -> bool:
        if self.share or self.packs_with(claim):
            return False
        return claim.uid != self.uid or (self.own_holds and claim.pid not in self.granted_by)

    def packs_with(self, claim: ListedClaim | HoldStatus) -> bool:
        alike = claim.uid == self.uid and claim.need_bytes and not claim.borrows_from
        return self.packs and bool(alike)

    def process_blocks(self, process: ListedProcess) -> bool:
        """Whether a process is in the way. A hold's own is judged by `claim_blocks` instead."""
        only_a_hold = process.hold or not process.is_work
        if self.share or only_a_hold or process.uid is None or process.pid == self.pid:
            return False
        return process.uid != self.uid or (self.own_jobs and process.pid not in self.granted_by)


class Obstacle(NamedTuple):
    text: str
    users: tuple[str, ...] = ()  # whose holds and processes it is
    ends_at: Timestamp | None = None  # when they will all have gone


class Assessment(NamedTuple):
    obstacle: Obstacle | None = None
    warning: str | None = None
    is_temporary: bool = True  # false: it would not help even if everybody left


def assess(view: View, rules: Rules) -> Assessment:
    if view.broken:
        return Assessment(Obstacle(view.broken), is_temporary=False)
    if obstacle := _holds_and_processes(view, rules):
        return Assessment(obstacle)
    if view.reading.error:
        doubt = f"cannot tell whether it is free: {view.reading.error}"
        if rules.needs_telemetry:
            return Assessment(Obstacle(doubt), is_temporary=False)
        return Assessment(warning=doubt)
    unknown = next((each for each in view.processes if each.uid is None), None)
    use = f"{view.describe(unknown)}, and its owner cannot be known" if unknown else view.hidden_use
    joins = rules.share or any(map(rules.packs_with, view.claims))
    if use and rules.unknown_use and not joins:
        return Assessment(Obstacle(use))
    if lack := _lack_of_room(view, rules):
        return Assessment(Obstacle(lack), is_temporary=not view.vacant)
    return Assessment(warning=None if joins else use)


def _holds_and_processes(view: View, rules: Rules) -> Obstacle | None:
    """The holds and processes in the way, largest first. A hold and its jobs count once."""
    claims = [each for each in view.claims if rules.claim_blocks(each)]
    claims.sort(key=view.used_bytes)
    by_hold = {(each.uid, each.borrows_from or each.hold): each for each in claims}
    found: list[ListedClaim | ListedProcess] = [*by_hold.values()]
    siblings = {(each.uid, each.hold) for each in view.claims if rules.packs_with(each)}
    found += [
        each
        for each in view.processes
        if rules.process_blocks(each) and (each.uid, each.job) not in siblings
    ]
    if not found:
        return None
    named = ", ".join(map(view.describe, sorted(found, key=view.used_bytes, reverse=True)[:2]))
    users = ("you" if each.uid == rules.uid else each.user or "somebody" for each in found)
    programs = [each for each in view.processes if each.is_work and not each.job]
    ends = [each.ends_at or "" for each in claims]
    return Obstacle(
        f"{named} and {len(found) - 2} more" if found[2:] else named,
        tuple(dict.fromkeys(users)),
        Timestamp(max(ends)) if ends and all(ends) and not programs else None,
    )


def _lack_of_room(view: View, rules: Rules) -> str | None:
    total, free = view.gpu.total_bytes, view.reading.free_bytes
    claims = [each for each in view.claims if each.pid not in (rules.pid, *rules.granted_by)]
    if rules.size is None or free is None:
        return None
    work = [each for each in view.processes if each.uid == rules.uid and not each.hold]
    fits = rules.size.kind != "all" and rules.size.on(total, free) + CONTEXT_BYTES <= free
    if rules.may_begin_lent and work and not fits:  # it takes nothing until that work has ended
        free += sum(map(view.used_bytes, work))
        claims = [each for each in claims if each.hold not in {process.job for process in work}]
    lent = [each for each in claims if (each.promised_bytes or 0) > (each.held_bytes or 0)]
    if not (rules.needs_room or lent):
        return None
    if lent and rules.size.kind == "all":
        return f"'all' would take what is promised to {lent[0].user}'s {lent[0].hold}"
    unpromised = total
    # A job may be among processes whose owners are hidden, and its memory must not count twice.
    owners_known = bool(view.processes) and all(each.name for each in view.processes)
    for claim in claims:
        if claim.held_bytes is None:
            return f"{claim.user}'s pid {claim.pid} does not say how much it was promised"
        if claim.promised_bytes and claim.promised_bytes > 0:
            promised = claim.promised_bytes + CONTEXT_BYTES
            unpromised -= promised
            free -= max(0, promised - _allocated(view, claim)) if owners_known else 0
    free = min(free, unpromised)
    needed = rules.size.on(total, free - CONTEXT_BYTES) + CONTEXT_BYTES
    # A context's size is a guess, so an empty card is always worth a try.
    short = min(needed, total - _EMPTY_SLACK_BYTES) - free
    return f"{format_bytes(short)} short" if short > 0 else None


def _allocated(view: View, claim: ListedClaim) -> int:
    """The part of its promise that is in use. A hold lends to any of its owner's work."""
    return sum(
        each.used_bytes or 0
        for each in view.processes
        if each.uid == claim.uid
        if claim.hold in (each.job, each.hold) or not (claim.is_job or each.hold)
    )


def why_not(passed_over: Mapping[GPU, Obstacle], free: int) -> str:
    """Such as "all 8 GPUs are taken (bob 6, carol 2)"."""
    taken = {gpu: each for gpu, each in passed_over.items() if each.users}
    others = [(gpu, each) for gpu, each in passed_over.items() if not each.users]
    parts = [_who_has(taken, free + len(passed_over))] if taken else []
    if others:
        gpu, first = others[0]
        alike = [each.number for each, obstacle in others[1:] if obstacle.text == first.text]
        parts.append(f"{','.join([str(gpu), *alike])}: {first.text}")
        if more := len(others) - 1 - len(alike):
            parts.append(f"{more} more {'is' if more == 1 else 'are'} not free either")
    return "; ".join(parts)


def _who_has(taken: Mapping[GPU, Obstacle], total: int) -> str:
    users = Counter(user for each in taken.values() for user in each.users).most_common()
    counts = [f"{user} {count}" for user, count in users[:_MOST_USERS]]
    who = f"({', '.join(counts + ['others'] * bool(users[_MOST_USERS:]))})"
    if total == 1 or len(users) == 1:
        who = f"by {' and '.join(user for user, _ in users)}"
    if total == 1:
        return f"{next(iter(taken))} is taken {who}"
    if len(taken) == total:
        return f"{'both' if total == 2 else f'all {total}'} GPUs are taken {who}"
    return f"{len(taken)} of {total} GPUs {'is' if len(taken) == 1 else 'are'} taken {who}"


def next_end(passed_over: Mapping[GPU, Obstacle], now: float) -> str:
    """The end of that sentence, if any GPU is known to come free."""
    ends = [each.ends_at for each in passed_over.values() if each.ends_at]
    return f"; next free in {format_duration(parse_time(min(ends)) - now)}" if ends else ""


class Demand(NamedTuple):
    rules: Rules
    need: int | None  # None: whichever are to be had, and at least one
    emptiest_first: bool = False
    settle_seconds: float = 0
    most_gpus: float = math.inf  # that one user may have, in all their holds


class Sighting(NamedTuple):
    """One GPU's latest reading, and since when nothing has been in the way of taking it."""

    view: View
    assessment: Assessment
    clear_since: float | None  # None: something is in the way
    settled_at: float


class Choice(NamedTuple):
    gpus: list[GPU]  # empty unless the demand is met in full
    passed_over: dict[GPU, Obstacle]
    summary: str = ""  # without the GPUs' numbers, which differ between viewers
    over_limit: str = ""  # how, if it must wait for the user's other holds to end
    free: int = 0
    ahead: int = 0  # the earlier requests for the same GPUs

    @property
    def reason(self) -> str:
        """For the user who has asked."""
        return self.over_limit or why_not(self.passed_over, self.free) or self.summary


def sight(demand: Demand, view: View, last: Sighting | None, now: float) -> Sighting:
    assessment = assess(view, demand.rules)
    if assessment.obstacle:
        return Sighting(view, assessment, None, now)
    if last and last.clear_since is not None:
        return Sighting(view, assessment, last.clear_since, last.settled_at)
    # At first sight only utilization, which lags, can show that a card has just emptied.
    emptied = last is not None or (view.vacant and bool(view.reading.utilization))
    return Sighting(view, assessment, now, now + demand.settle_seconds if emptied else now)


def wants(sightings: Sequence[Sighting], now: float) -> list[str]:
    """The GPUs that later requests should leave to us, once they are vacant."""
    return [
        each.view.gpu.uuid
        for each in sightings
        if each.assessment.is_temporary and not _kept_too_long(each, now)
    ]


def within_reach(sightings: Sequence[Sighting]) -> list[str]:
    """The GPUs that we could have, if idle holds gave way."""
    return [
        each.view.gpu.uuid
        for each in sightings
        if each.assessment.is_temporary
        if not each.assessment.obstacle
        or (each.view.activity == "idle" and not any(claim.is_job for claim in each.view.claims))
    ]


def _kept_too_long(sighting: Sighting, now: float) -> bool:
    return sighting.clear_since is not None and now - sighting.clear_since > LONGEST_KEEP_SECONDS


def choose(
    demand: Demand,
    sightings: Sequence[Sighting],
    ahead: Sequence[Ticket],
    now: float,
    owned: Collection[str] = (),
) -> Choice:
    """`owned` has the UUIDs of the GPUs that this user has claimed already."""
    ready, passed_over = [], {}
    for each in sightings:
        if obstacle := _obstacle(demand, each, ahead, now):
            passed_over[each.view.gpu] = obstacle
        else:
            ready.append(each.view)
    if demand.emptiest_first:
        ready.sort(key=lambda view: view.gpu.total_bytes - (view.reading.free_bytes or 0))
    ready.sort(key=lambda view: not any(map(demand.rules.packs_with, view.claims)))
    allowed = _within_limit([view.gpu for view in ready], owned, demand.most_gpus)
    if len(allowed) >= (demand.need or 1):
        return Choice(allowed[: demand.need], passed_over)
    reusable = [view for view in ready if view.gpu.uuid in owned]
    if len(owned) + (demand.need or 1) - len(reusable) > demand.most_gpus:
        share = f"{plural(len(owned), 'GPU')}, and the limit is {demand.most_gpus:g}"
        summary = f"need {demand.need or 1}, and its user already has {share}"
        return Choice([], passed_over, summary, over_limit=f"you already have {share}")
    summary = f"need {demand.need or 1}, {len(ready)} free"
    ours = {each.view.gpu.uuid for each in sightings}
    if earlier := len([waiter for waiter in ahead if waiter.wants & ours]):
        summary += f" after {plural(earlier, 'request')} ahead"
    return Choice([], passed_over, summary, free=len(ready), ahead=earlier)


def _within_limit(gpus: list[GPU], owned: Collection[str], most: float) -> list[GPU]:
    allowed, uuids = [], set(owned)
    for gpu in gpus:
        if gpu.uuid in uuids or len(uuids) < most:
            allowed.append(gpu)
            uuids.add(gpu.uuid)
    return allowed


def _obstacle(
    demand: Demand, sighting: Sighting, ahead: Sequence[Ticket], now: float
) -> Obstacle | None:
    view = sighting.view
    if sighting.assessment.obstacle:
        return sighting.assessment.obstacle
    for waiter in ahead:
        # One that shares takes nothing from those who need the card to themselves, and they have
        # no use for a card that is occupied. But one that is packed would then never come free.
        competes = waiter.shares if demand.rules.share else view.vacant or demand.rules.packs
        if competes and view.gpu.uuid in waiter.wants and not _kept_too_long(sighting, now):
            return Obstacle(f"kept for an earlier request of {waiter.user}'s")
    if now < sighting.settled_at:
        return Obstacle("just emptied, and must stay so a moment")
    return None
