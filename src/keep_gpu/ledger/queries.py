"""The reports from the ledger: held against used time, and the timeline of each GPU."""

import math
import sqlite3
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.ledger import database, period
from keep_gpu.ledger.accounts import Grouping, Tally
from keep_gpu.ledger.database import BUCKET_FROM_AGE, DAY, HOUR, MINUTE, SCALE
from keep_gpu.ledger.locations import find_ledger
from keep_gpu.ledger.period import Period
from keep_gpu.options import checked, one_of
from keep_gpu.units import Timestamp, format_time

# The columns that tell what a row is of, for each way of grouping.
KEYS = {"user": ("user",), "gpu": ("gpu", "uuid"), "hold": ("hold", "user"), "day": ("day",)}
_EXTRAS = {"day": ("estimated",), "gpu": ("unused_seconds",)}
FIGURES = (
    "held_seconds",
    "idle_seconds",
    "used_seconds",
    "busy_seconds",
    "waited_seconds",
    "energy_joules",
    "unknown_seconds",
    "asleep_seconds",
    "waited_on_hold_seconds",
)

_WAITS = "SELECT min(last, :until) - first FROM waits WHERE last > :since AND first < :until"


@dataclass(frozen=True, kw_only=True)
class Total:
    """Unknown is `None`. Shares are from 0 to 1."""

    capacity_seconds: float  # summed over GPUs, while each could be read
    asleep_capacity_seconds: float  # the part that is not from a release without the later figures
    used_seconds: float | None
    unknown_load_seconds: float  # the part of that on cards that told no utilization
    busy_seconds: float | None
    idle_seconds: float | None
    asleep_seconds: float | None
    free_seconds: float | None
    busy_share: float | None
    idle_share: float | None
    asleep_share: float | None  # of `asleep_capacity_seconds`
    free_share: float | None
    all_taken_seconds: float | None  # in which no GPU was free
    waits: int | None  # how many requests waited for the machine
    median_wait_seconds: float | None
    longest_wait_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """One user's, GPU's, hold's or day's time, summed over GPUs. Unknown is `None`."""

    user: str | None = None  # None also for processes whose owner cannot be seen
    hold: str | None = None  # by hold, None is the user's work outside any
    gpu: int | None = None
    uuid: str | None = None
    day: str | None = None  # a local date
    held_seconds: float  # under a claim
    idle_seconds: float | None  # held, with none of the owner's work on the GPU
    used_seconds: float | None  # with a process of theirs on it
    busy_seconds: float | None  # used, weighted by utilization
    waited_seconds: float  # for the machine
    energy_joules: float | None
    unknown_seconds: float  # in which use could not be told, and which is neither idle nor used
    asleep_seconds: float | None  # used, by processes that had run nothing for five minutes
    waited_on_hold_seconds: float | None  # on their owner's hold, or only behind their owner's jobs
    estimated: bool = False  # of a day
    unused_seconds: float | None = None  # of a GPU: held, with nobody's work on it


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    usage: tuple[Usage, ...]  # the most idle and asleep time first, or the latest day
    by: str
    since: Timestamp
    until: Timestamp
    observed_seconds: float
    unobserved_seconds: float  # in which `serve` did not run
    simulated: bool
    total: Total
    estimated: bool  # some figures are a share of a UTC day's
    recorded_since: Timestamp | None  # the ledger's start. None: nothing was ever recorded

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of a row that apply to the grouping."""
        return (*KEYS[self.by], *FIGURES, *_EXTRAS.get(self.by, ()))

    def to_json(self) -> dict[str, Any]:
        columns = self.columns
        rows = [{name: getattr(row, name) for name in columns} for row in self.usage]
        return vars(self) | {"usage": rows, "total": vars(self.total)}


def report(
    since: str | None = None, until: str | None = None, by: str = "user", ledger: Path | None = None
) -> UsageReport:
    """By default over the whole of this machine's ledger. `period.parse` reads the two times.

    Raises `UnavailableError` if there is no ledger, and `SettingsError` for a bad argument.
    """
    by = checked("by", one_of(*KEYS), by)
    asked = period.parse(since, until)
    with database.reading(ledger or find_ledger()) as connection:
        beginning = database.beginning(connection)
        recorded = asked.after(beginning)
        found = _days(connection, recorded) if by == "day" else _rows(connection, by, recorded)
        rows = in_order(found, by)
        machine = database.total(connection, Grouping.MACHINE, recorded)
        start, observed = (recorded if since is None else asked).start, machine.observed or 0.0
        return UsageReport(
            usage=rows,
            by=by,
            since=format_time(start),
            until=format_time(asked.end),
            observed_seconds=round(observed, 1),
            unobserved_seconds=round(max(0.0, asked.end - start - observed), 1),
            simulated=bool(connection.execute("SELECT 1 FROM gpus WHERE simulated").fetchall()),
            total=total_of(connection, recorded, machine),
            estimated=database.is_estimate(connection, recorded)
            or any(row.estimated for row in rows),
            recorded_since=None if beginning is None else format_time(beginning),
        )


def _rows(connection: sqlite3.Connection, by: str, when: Period) -> Iterator[Usage]:
    if by == "gpu":
        gpus = {row[0]: row[1:] for row in connection.execute("SELECT id, number, uuid FROM gpus")}
        unused = {
            gpu: it.idle for (gpu,), it in database.grouped(connection, Grouping.GPU, when, "gpu")
        }
        for (gpu,), tally in database.grouped(
            connection, Grouping.GPU, when, "gpu", of_holders=True
        ):
            number, uuid = gpus.get(gpu, (None, None))
            yield _row(tally, gpu=number, uuid=uuid, unused_seconds=rounded(unused[gpu]))
    else:
        view = Grouping.USER if by == "user" else Grouping.HOLD
        for names, tally in database.grouped(connection, view, when, ", ".join(KEYS[by])):
            yield _row(
                tally, **{key: name or None for key, name in zip(KEYS[by], names, strict=True)}
            )


def _days(connection: sqlite3.Connection, when: Period) -> Iterator[Usage]:
    """The time is the cards', and the waits are the users'. A day without a record has no row."""
    for day, part in when.days():
        cards = database.total(connection, Grouping.GPU, part)
        if cards.held is not None:
            users = database.total(connection, Grouping.USER, part)
            on_hold = users.waited_on_hold or cards.waited_on_hold  # which is then 0, or unknown
            tally = replace(cards, waited=users.waited, waited_on_hold=on_hold)
            yield _row(tally, day=str(day), estimated=database.is_estimate(connection, part))


def _row(tally: Tally, **about: Any) -> Usage:
    tally = tally.filled()
    return Usage(
        **about,
        held_seconds=rounded(tally.held) or 0.0,
        idle_seconds=rounded(tally.idle),
        used_seconds=rounded(tally.used),
        busy_seconds=rounded(tally.busy),
        waited_seconds=rounded(tally.waited) or 0.0,
        energy_joules=rounded(tally.energy),
        unknown_seconds=rounded(tally.unknown) or 0.0,
        asleep_seconds=rounded(tally.asleep),
        waited_on_hold_seconds=rounded(tally.waited_on_hold),
    )


def in_order(rows: Iterable[Usage], by: str) -> tuple[Usage, ...]:
    if by == "day":
        return tuple(sorted(rows, key=lambda row: row.day or "", reverse=True))
    return tuple(sorted(rows, key=_rank))


def _rank(row: Usage) -> tuple[float, ...]:
    idle = row.idle_seconds if row.unused_seconds is None else row.unused_seconds  # as it is shown
    wasted = (idle or 0) + (row.asleep_seconds or 0)
    return -wasted, -row.held_seconds, -(row.used_seconds or 0), row.gpu or 0


def total_of(connection: sqlite3.Connection, period: Period, machine: Tally) -> Total:
    """`machine` has the period's sums in that view."""
    cards, asleep_capacity, unknown_load = Tally(), 0.0, 0.0
    kinds = "waited_on_hold IS NULL, busy IS NULL"
    for (is_old, lacks_load), part in database.grouped(connection, Grouping.GPU, period, kinds):
        cards.add(part)
        unknown_load += (part.used or 0) * lacks_load
        asleep_capacity += 0 if is_old else part.observed or 0
    cards, capacity = cards.filled(), cards.observed or 0.0
    waits = [seconds for (seconds,) in connection.execute(_WAITS, period.bounds)]
    return Total(
        capacity_seconds=round(capacity, 1),
        asleep_capacity_seconds=round(asleep_capacity, 1),
        used_seconds=rounded(cards.used),
        unknown_load_seconds=round(unknown_load, 1),
        busy_seconds=rounded(cards.busy),
        idle_seconds=rounded(cards.idle),
        asleep_seconds=rounded(cards.asleep),
        free_seconds=rounded(cards.free),
        busy_share=share(cards.busy, capacity),
        idle_share=share(cards.idle, capacity),
        asleep_share=share(cards.asleep, asleep_capacity),
        free_share=share(cards.free, capacity),
        all_taken_seconds=rounded(machine.all_taken),
        waits=None if machine.waited_on_hold is None else len(waits),
        median_wait_seconds=rounded(statistics.median(waits) if waits else None),
        longest_wait_seconds=rounded(max(waits, default=None)),
    )


def share(seconds: float | None, whole: float) -> float | None:
    return round(min(1.0, seconds / whole), 4) if whole and seconds is not None else None


def rounded(figure: float | None) -> float | None:
    """Python does all the rounding, as SQLite breaks a tie the other way."""
    return None if figure is None else round(float(figure), 1)


# What each GPU was doing over a period, in equal slices.

_SPANS = {"day": (DAY, 10 * MINUTE), "week": (7 * DAY, HOUR)}  # each one's length and slice
_SLICES = (10 * MINUTE, HOUR, 6 * HOUR)
_MOST_SLICES = 200

_PLACE = "CAST((first - :since) / :size AS INTEGER)"
# Rows that lie within one slice are added up here. Any other comes alone, to be shared out.
# The last column follows `Tally.filled`.
_TRACKS = f"""
    SELECT uuid, min(first), max(last),
        total(used), total({database.CARD_IDLE}), total(free),
        CASE WHEN sum(used) = 0 AND count(waited_on_hold) THEN 0 ELSE sum(asleep) END
    FROM tallies JOIN gpus ON gpus.id = gpu
    WHERE view = {Grouping.GPU.value} AND {database.IN_PERIOD}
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


def timeline(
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
            when = when.after(database.beginning(connection))
        size = size or _slice_for(when)
        rows = connection.execute(_TRACKS, when.bounds | {"size": size}).fetchall()
        # The oldest rows are the coarsest, so the first slice tells of all that follow.
        parts = when, Period(when.start, min(when.end, when.start + size))
        estimated = any(database.is_estimate(connection, part) for part in parts)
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
