"""Who waits for what, line by line, and by when the known ends would serve each. Pure."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from keep_gpu.status import HoldStatus
from keep_gpu.units import Timestamp, format_time, parse_time

MOST_LISTED = 30  # of one line. The others are only counted


@dataclass(frozen=True, kw_only=True)
class Waiter:
    key: str
    name: str
    user: str | None
    uid: int | None
    is_job: bool
    place: int | None
    asked: str  # in words; empty if it does not say
    since: Timestamp | None
    served_by: Timestamp | None  # at the latest, unless somebody extends. None: it cannot be told
    reason: str | None
    note: str | None
    command: str | None
    simulated: bool


@dataclass(frozen=True, kw_only=True)
class Line:
    """The machine's queue, or the jobs that wait for one hold."""

    hold: str | None
    user: str | None  # the hold's
    uid: int | None
    length: int
    requests: int  # as the ledger counts them: all of one user's jobs are one
    job_owners: tuple[str, ...]
    waiters: tuple[Waiter, ...]  # in order


def lines_of(
    holds: Sequence[HoldStatus], free_at: Mapping[str, float], now: float
) -> tuple[Line, ...]:
    """The machine's first. `free_at` has, by UUID, when each GPU is known to be free."""
    waiting: dict[tuple[str, int], list[HoldStatus]] = {}
    for hold in sorted(holds, key=lambda each: each.queue_position or math.inf):
        if hold.is_waiting:
            line = (hold.borrows_from, hold.uid or 0) if hold.borrows_from else ("", 0)
            waiting.setdefault(line, []).append(hold)
    lines = []
    for (name, uid), waiters in sorted(waiting.items()):
        lender = next((each for each in holds if (each.name, each.uid) == (name, uid)), None)
        times = _turns(waiters, _lendable_at(lender, holds, now) if name else free_at)
        closes_at = parse_time(lender.expires_at) if lender and lender.expires_at else math.inf
        listed = zip(waiters[:MOST_LISTED], times, strict=False)
        owners = tuple(dict.fromkeys(each.user or "?" for each in waiters if each.for_job))
        lines.append(
            Line(
                hold=name or None,
                user=waiters[0].user if name else None,
                uid=uid if name else None,
                length=len(waiters) + _unlisted(waiters, lender),
                requests=len(owners) + sum(not each.for_job for each in waiters),
                job_owners=owners,
                waiters=tuple(_waiter(hold, at if at < closes_at else None) for hold, at in listed),
            )
        )
    return tuple(lines)


def _unlisted(waiters: Sequence[HoldStatus], lender: HoldStatus | None) -> int:
    """Only its owner can list a sweep. Others hear its length from its hold, or its first job."""
    if lender:
        return max(0, lender.waiting_jobs - len(waiters))
    behind = Counter[int | None]()
    for job in (each for each in waiters if each.for_job):
        behind[job.uid] += job.waiting_jobs if job.pid else -1
    return (+behind).total()


def _lendable_at(
    lender: HoldStatus | None, holds: Sequence[HoldStatus], now: float
) -> dict[str, float]:
    if lender is None or not lender.has_gpus:
        return {}
    ends = {job.pid: parse_time(job.timeout_at) for job in holds if job.timeout_at}
    return {
        gpu.uuid: max(
            [math.inf if gpu.other_users else now]
            + [ends.get(loan.pid, math.inf) for loan in lender.loans if gpu.uuid in loan.uuids]
        )
        for gpu in lender.usable_gpus
    }


def _turns(waiters: Sequence[HoldStatus], free_at: Mapping[str, float]) -> Iterator[float]:
    """When each is served, if everybody keeps their GPUs for as long as they may."""
    free_at = dict(free_at)
    for waiter in waiters:
        listed, asked = {gpu.uuid for gpu in waiter.gpus}, waiter.asked
        # One in the spool has no place in the machine's queue yet, so later ones may pass it.
        if (asked and asked.over_limit) or not (listed or waiter.borrows_from):
            yield math.inf
            continue
        # One that grows lists the GPUs that it has, and a hold's job lists none.
        candidates = free_at.keys() - listed if waiter.growing_since else listed or free_at.keys()
        soonest = sorted((uuid for uuid in candidates if uuid in free_at), key=free_at.__getitem__)
        count = asked.count if asked and asked.count else len(soonest)
        served_at = free_at[soonest[count - 1]] if asked and 0 < count <= len(soonest) else math.inf
        free_at |= dict.fromkeys(
            soonest[:count], served_at + ((asked and asked.seconds) or math.inf)
        )
        yield served_at


def _waiter(hold: HoldStatus, served_at: float | None) -> Waiter:
    return Waiter(
        key=hold.key,
        name=hold.name,
        user=hold.user,
        uid=hold.uid,
        is_job=hold.for_job,
        place=hold.queue_position,
        asked=str(hold.asked or ""),
        since=hold.growing_since or hold.started_at,
        served_by=None if served_at is None else format_time(served_at),
        reason=hold.reason,
        note=hold.note,
        command=hold.command if hold.for_job else None,
        simulated=hold.simulated,
    )
