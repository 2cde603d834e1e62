"""Add up the ledger's rows over a period."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from keep_gpu.ledger.database import DAY, HOUR, SCALE
from keep_gpu.ledger.period import Period
from keep_gpu.ledger.tally import LONGEST_STEP_SECONDS, MEASURES, Grouping, Tally

# Rows merged into a day are the longest, and their last step may reach into the next.
IN_PERIOD = f"""
    bucket BETWEEN CAST((:since - {HOUR}) / {DAY} AS INTEGER) * {DAY} AND :until
    AND last > :since AND first < :until
"""
# A card with anybody's work on it is used, and not also idle because its holder is.
CARD_IDLE = "min(idle, max(0, observed - used - free))"
# A row that reaches beyond the period counts in proportion. The first case only saves time.
_WEIGHT = f"""
    CASE WHEN first >= :since AND last <= :until THEN {1 / SCALE}
    ELSE (min(last, :until) - max(first, :since)) * 1.0 / (last - first) / {SCALE} END
"""


def grouped(
    connection: sqlite3.Connection,
    view: Grouping,
    period: Period,
    columns: str,
    of_holders: bool = False,
) -> Iterator[tuple[list[Any], Tally]]:
    """The values of `columns` that occur, each with its sums.

    A card's idle time is that with nobody's work on it or, with `of_holders`, none of its holder's.
    """
    of_cards = view is Grouping.GPU and not of_holders
    terms = [CARD_IDLE if of_cards and name == "idle" else name for name in MEASURES]
    query = f"""
        SELECT {", ".join(f"sum({term} * weight)" for term in terms)}, {columns}
        FROM (SELECT *, {_WEIGHT} AS weight FROM tallies WHERE view = {view.value} AND {IN_PERIOD})
        GROUP BY {columns}
    """
    for row in connection.execute(query, period.bounds):
        yield row[len(MEASURES) :], Tally(**dict(zip(MEASURES, row, strict=False)))


def total(connection: sqlite3.Connection, view: Grouping, period: Period) -> Tally:
    return next((tally for _, tally in grouped(connection, view, period, "view")), Tally())


def beginning(connection: sqlite3.Connection) -> float | None:
    query = f"SELECT first FROM tallies WHERE view = {Grouping.MACHINE.value} ORDER BY bucket"
    return next((float(first) for (first,) in connection.execute(f"{query} LIMIT 1")), None)


def is_estimate(connection: sqlite3.Connection, period: Period) -> bool:
    """Whether the period cuts through a row that has been merged into a day."""
    slack = LONGEST_STEP_SECONDS  # by which a row may reach into the next one's time
    query = f"""
        SELECT 1 FROM tallies WHERE view = {Grouping.MACHINE.value} AND {IN_PERIOD}
            AND last - first > {HOUR + slack} AND last > :since + {slack}
            AND (first < :since - {slack} OR last > :until + {slack})
    """
    return bool(connection.execute(query, period.bounds).fetchall())
