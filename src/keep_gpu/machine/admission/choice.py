"""Which GPUs a request may take now, and if none, why. Pure: time and the queue are given."""

from collections.abc import Sequence
from typing import NamedTuple

from keep_gpu.devices.base import GPU
from keep_gpu.machine.admission.occupancy import Assessment, Card, Rules, assess
from keep_gpu.system.text import plural

# How long a waiter that needs several GPUs may keep a free one from later requests.
LONGEST_KEEP_SECONDS = 600


class Demand(NamedTuple):
    rules: Rules
    need: int | None  # None: whichever are to be had, and at least one
    emptiest_first: bool = False
    settle_seconds: float = 0


class Sighting(NamedTuple):
    """What a run of looks has shown of one GPU."""

    card: Card
    assessment: Assessment
    clear_since: float | None  # None: something is in the way
    settled_at: float


class Choice(NamedTuple):
    gpus: list[GPU]  # empty unless the request is met in full
    passed_over: dict[GPU, str]
    reason: str = ""


def sight(demand: Demand, card: Card, last: Sighting | None, now: float) -> Sighting:
    assessment = assess(card, demand.rules)
    if assessment.obstacle:
        return Sighting(card, assessment, None, now)
    if last and last.clear_since is not None:
        return Sighting(card, assessment, last.clear_since, last.settled_at)
    # At first sight only utilization, which lags, can show that a card has just emptied.
    emptied = last is not None or (card.vacant and bool(card.reading.utilization))
    return Sighting(card, assessment, now, now + demand.settle_seconds * emptied)


def wants(sightings: Sequence[Sighting], now: float) -> list[str]:
    """The GPUs that later requests should leave to us, once they are vacant."""
    return [
        each.card.gpu.uuid
        for each in sightings
        if each.assessment.will_pass and not _kept_too_long(each, now)
    ]


def _kept_too_long(sighting: Sighting, now: float) -> bool:
    return sighting.clear_since is not None and now - sighting.clear_since > LONGEST_KEEP_SECONDS


def choose(
    demand: Demand, sightings: Sequence[Sighting], ahead: Sequence[set[str]], now: float
) -> Choice:
    """`ahead` has what each earlier waiter wants."""
    ready, passed_over = [], {}
    for each in sightings:
        gpu = each.card.gpu
        promised = each.card.vacant and any(gpu.uuid in wanted for wanted in ahead)
        if each.assessment.obstacle:
            passed_over[gpu] = each.assessment.obstacle
        elif promised and not demand.rules.share and not _kept_too_long(each, now):
            passed_over[gpu] = "kept for an earlier request"
        elif now < each.settled_at:
            passed_over[gpu] = "just emptied, and must stay so a moment"
        else:
            ready.append(each.card)
    if demand.emptiest_first:
        ready.sort(key=lambda card: card.gpu.total_bytes - (card.reading.free_bytes or 0))
    if len(ready) >= (demand.need or 1):
        return Choice([card.gpu for card in ready[: demand.need]], passed_over)
    parts = [f"need {demand.need or 1}, {len(ready)} free"]
    parts += [f"{gpu}: {why}" for gpu, why in passed_over.items()]
    ours = {each.card.gpu.uuid for each in sightings}
    if rivals := sum(1 for wanted in ahead if wanted & ours):
        parts.append(f"{plural(rivals, 'request')} ahead")
    return Choice([], passed_over, "; ".join(parts))
