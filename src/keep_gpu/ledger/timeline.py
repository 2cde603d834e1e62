"""What each GPU was doing over a period, in equal slices."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.errors import SettingsError
from keep_gpu.ledger import database, period, sums
from keep_gpu.ledger.database import BUCKET_FROM_AGE, DAY, HOUR, MINUTE, SCALE
from keep_gpu.ledger.period import Period
from keep_gpu.ledger.tally import Grouping
from keep_gpu.parsers import checked, one_of
from keep_gpu.units import Timestamp, format_time

_SPANS = {"day": (DAY, 10 * MINUTE), "week": (7 * DAY, HOUR)}  # each one's length and slice
_SLICES = (10 * MINUTE, HOUR, 6 * HOUR)
_MOST_SLICES = 200

_PLACE = "CAST((first - :since) / :size AS INTEGER)"
# Rows that lie within one slice are added up here. Any other comes alone, to be shared out.
# The last column follows `Tally.filled`.
_QUERY = f"""
    SELECT uuid, min(first), max(last),
        total(used), total({sums.CARD_IDLE}), total(free),
        CASE WHEN sum(used) = 0 AND count(waited_on_hold) THEN 0 ELSE sum(asleep) END
    FROM tallies JOIN gpus ON gpus.id = gpu
    WHERE view = {Grouping.GPU.value} AND {sums.IN_PERIOD}
    GROUP BY gpu, CASE
        WHEN first >= :since AND last <= min(:until, :since + ({_PLACE} + 1) * :size) THEN {_PLACE}
        ELSE -1 - bucket
    END
"""


@dataclass(frozen=True)
class Track:
    """Seconds in each slice. Whatever the first three leave of it is unknown."""

    used_seconds: list[int]
    idle_seconds: list[int]  # held, with nobody's work on the GPU
    free_seconds: list[int]
    asleep_seconds: list[int | None]  # a part of the used ones


@dataclass(frozen=True)
class Timeline:
    start: Timestamp
    slice_seconds: int
    slices: int  # the last one may be cut short
    gpus: dict[str, Track]  # by UUID; one that was never seen in this time is left out
    until: Timestamp
    estimated: bool  # some slices are a share of a UTC day


def read(
    ledger: Path, span: str | None = None, since: str | None = None, until: str | None = None
) -> Timeline:
    """Over the last day or week, or over a period as `usage` takes it."""
    if span and (since or until):
        raise SettingsError("give either span, or since and until")
    when, size = period.parse(since, until), 0
    if not (since or until):
        length, size = _SPANS[checked("span", one_of(*_SPANS), span or "day")]
        when = when._replace(start=math.ceil(when.end / size) * size - length)
    with database.reading(ledger) as connection:
        if until and not since:
            when = when.after(sums.beginning(connection))
        size = size or _slice_for(when)
        rows = connection.execute(_QUERY, when.bounds | {"size": size}).fetchall()
        # The oldest rows are the coarsest, so the first slice tells of all that follow.
        parts = when, Period(when.start, min(when.end, when.start + size))
        estimated = any(sums.is_estimate(connection, part) for part in parts)
    count = max(1, math.ceil((when.end - when.start) / size))
    edges = [when.start + place * size for place in range(count)] + [when.bounds["until"]]
    series: dict[str, list[dict[int, float]]] = defaultdict(lambda: [{}, {}, {}, {}])
    for uuid, first, last, *figures in rows:
        places = (min(count - 1, max(0, int((at - when.start) // size))) for at in (first, last))
        for place in range(next(places), next(places) + 1):
            share = (min(last, edges[place + 1]) - max(first, edges[place])) / (last - first)
            for seconds, figure in zip(series[uuid], figures, strict=True):
                if figure is not None and share > 0:
                    seconds[place] = seconds.get(place, 0) + figure * share / SCALE
    tracks = {uuid: _track(count, *each) for uuid, each in series.items()}
    return Timeline(format_time(when.start), size, count, tracks, format_time(when.end), estimated)


def _slice_for(when: Period) -> int:
    """No slice is shorter than the ledger's buckets are at that age."""
    buckets = [size for age, size in BUCKET_FROM_AGE.items() if when.start < time.time() - age]
    least = max([(when.end - when.start) / _MOST_SLICES, *buckets])
    return next((size for size in _SLICES if size >= least), math.ceil(least / DAY) * DAY)


def _track(count: int, *series: dict[int, float]) -> Track:
    used, idle, free, asleep = (
        [round(seconds.get(place, 0)) for place in range(count)] for seconds in series
    )
    known = [each if place in series[-1] else None for place, each in enumerate(asleep)]
    return Track(used, idle, free, known)
