"""Which GPUs a request may take now, and if none, why. Pure: time and the queue are given."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from keep_gpu.devices.base import GPU
from keep_gpu.machine.admission.explaining import why_not
from keep_gpu.machine.admission.obstacles import Assessment, Obstacle, Rules, assess
from keep_gpu.machine.admission.queue import Waiter
from keep_gpu.occupancy import View
from keep_gpu.system.text import plural

# How long a waiter that needs several GPUs may keep a free one from later requests.
LONGEST_KEEP_SECONDS = 600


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


def _kept_too_long(sighting: Sighting, now: float) -> bool:
    return sighting.clear_since is not None and now - sighting.clear_since > LONGEST_KEEP_SECONDS


def choose(
    demand: Demand,
    sightings: Sequence[Sighting],
    ahead: Sequence[Waiter],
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
    demand: Demand, sighting: Sighting, ahead: Sequence[Waiter], now: float
) -> Obstacle | None:
    view = sighting.view
    if sighting.assessment.obstacle:
        return sighting.assessment.obstacle
    for waiter in ahead:
        # One that shares takes nothing from those who need the card to themselves, and they have
        # no use for a card that is occupied.
        competes = waiter.shares if demand.rules.share else view.vacant
        if competes and view.gpu.uuid in waiter.wants and not _kept_too_long(sighting, now):
            return Obstacle(f"kept for an earlier request of {waiter.user}'s")
    if now < sighting.settled_at:
        return Obstacle("just emptied, and must stay so a moment")
    return None
