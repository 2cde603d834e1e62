"""The whole machine over a period: where its GPU time went, and how long people waited."""

import sqlite3
import statistics
from dataclasses import dataclass

from keep_gpu.ledger import database
from keep_gpu.ledger.accounts import Grouping, Tally
from keep_gpu.ledger.period import Period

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
