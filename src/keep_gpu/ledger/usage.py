"""Held against used time, from the ledger."""

import re
import sqlite3
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.ledger import database
from keep_gpu.ledger.database import DAY, SCALE
from keep_gpu.ledger.locations import find_ledger
from keep_gpu.ledger.tally import Grouping
from keep_gpu.parsers import checked, one_of
from keep_gpu.units import Timestamp, format_time, parse_duration

# The columns that name a row, for each way of grouping.
KEYS = {"user": ("user",), "gpu": ("gpu", "uuid"), "hold": ("hold", "user")}
FIGURES = (
    "held_seconds",
    "idle_seconds",
    "used_seconds",
    "busy_seconds",
    "waited_seconds",
    "energy_joules",
    "unknown_seconds",
)

_GROUPS = {
    "user": (Grouping.USER, "user"),
    "gpu": (Grouping.GPU, "gpu"),
    "hold": (Grouping.HOLD, "hold, user"),
}
_SUMMED = ("held", "idle", "used", "busy", "waited", "energy", "unknown")
_DIGITS = 1  # Python does all the rounding, as SQLite breaks a tie the other way

# What `fromisoformat` takes depends on Python's version, so it gets these parts in one plain form.
_ISO_TIME = re.compile(
    r"""(\d{4}-\d\d-\d\d)
    (?: \D (\d\d) (?: :?(\d\d) (?: :?(\d\d) (?:[.,](\d+))? )? )? )?
    \ ? (?: (Z) | ([+-]\d\d) (?: :?(\d\d) (?: :?(\d\d) )? )? )?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)

# A row that reaches beyond the period counts in proportion. Rows merged into a day are the longest.
_IN_PERIOD = f"""
    SELECT *, (min(last, :until) - max(first, :since)) * 1.0 / (last - first) / {SCALE} AS weight
    FROM tallies
    WHERE view = :view AND bucket BETWEEN :since - {2 * DAY} AND :until
        AND last > :since AND first < :until
"""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """One user's, GPU's or hold's time, summed over GPUs. Unknown is `None`."""

    user: str | None = None  # None by GPU, and for processes whose owner cannot be seen
    hold: str | None = None  # by hold, None is the user's work outside any
    gpu: int | None = None
    uuid: str | None = None
    held_seconds: float  # under a claim
    idle_seconds: float | None  # held, with none of the owner's work on the GPU
    used_seconds: float | None  # with a process of theirs on it
    busy_seconds: float | None  # used, weighted by utilization
    waited_seconds: float
    energy_joules: float | None
    unknown_seconds: float  # in which use could not be told, and which is neither idle nor used


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    usage: tuple[Usage, ...]  # the most idle time first
    by: str
    since: Timestamp
    until: Timestamp
    observed_seconds: float
    unobserved_seconds: float  # in which `serve` did not run
    simulated: bool

    def to_json(self) -> dict[str, Any]:
        """Each row has only the names that apply to the grouping."""
        columns = (*KEYS[self.by], *FIGURES)
        rows = [{name: getattr(row, name) for name in columns} for row in self.usage]
        return vars(self) | {"usage": rows}


def report(
    since: str | None = None,
    until: str | None = None,
    by: str = "user",
    ledger: Path | None = None,
) -> UsageReport:
    """By default over the whole of this machine's ledger. `parse_moment` reads the two times.

    Raises `UnavailableError` if there is no ledger, and `SettingsError` for a bad argument.
    """
    now = time.time()
    by = checked("by", one_of(*KEYS), by)
    start = None if since is None else checked("since", lambda each: parse_moment(each, now), since)
    end = now if until is None else checked("until", lambda each: parse_moment(each, now), until)
    if start is not None and start >= min(end, now):
        limit = f"until ({format_time(end)})" if end < now else "now"
        raise SettingsError(f"since ({format_time(start)}) is not before {limit}")
    end = min(end, now)
    with database.reading(ledger or find_ledger()) as connection:
        if start is None:
            start = min(_beginning(connection) or end, end)
        # Rows are rounded to the second, so the latest may seem to reach into the future.
        period = {"since": start, "until": end + 1 if end == now else end}
        rows = _rows(connection, by, period)
        query = f"SELECT total(observed * weight) FROM ({_IN_PERIOD})"
        (observed,) = connection.execute(
            query, period | {"view": Grouping.MACHINE.value}
        ).fetchone()
        simulated = connection.execute("SELECT 1 FROM gpus WHERE simulated").fetchall()
    return UsageReport(
        usage=tuple(sorted(rows, key=_rank)),
        by=by,
        since=format_time(start),
        until=format_time(end),
        observed_seconds=round(observed, _DIGITS),
        unobserved_seconds=round(max(0.0, end - start - observed), _DIGITS),
        simulated=bool(simulated),
    )


def parse_moment(text: str, now: float) -> float:
    """`7d` for that long ago, `now`, or an ISO 8601 date or time, local unless it has a zone."""
    text = text.strip()
    if text.lower() == "now":
        return now
    if not re.match(r"\d{4}-\d\d?-", text):
        try:
            return now - parse_duration(text.removesuffix(" ago"))
        except SettingsError as error:
            raise SettingsError(f"{error}; or give a date like 2026-03-01") from None
    try:
        moment = _parse_iso(text).timestamp()
        format_time(moment)  # the first and the last year may not exist in UTC
    except (ValueError, OverflowError):
        raise SettingsError(f"{text!r} is not a time like 2026-03-01 or 2026-03-01T14:30") from None
    return moment


def _parse_iso(text: str) -> datetime:
    if not (match := _ISO_TIME.fullmatch(text)):
        raise ValueError(text)
    day, hour, minute, second, fraction, _, *offset = match.groups("00")
    zone = "+00:00" if match[6] else ":".join(offset) if match[7] else ""
    clock = f"{hour}:{minute}:{second}.{fraction:0<6.6}"
    if clock == "24:00:00.000000":
        return datetime.fromisoformat(f"{day}T00:00{zone}") + timedelta(days=1)
    return datetime.fromisoformat(f"{day}T{clock}{zone}")


def _beginning(connection: sqlite3.Connection) -> float | None:
    query = "SELECT min(first) FROM tallies WHERE view = ?"
    first: float | None = connection.execute(query, [Grouping.MACHINE.value]).fetchone()[0]
    return first


def _rows(connection: sqlite3.Connection, by: str, period: dict[str, float]) -> list[Usage]:
    view, group = _GROUPS[by]
    sums = ", ".join(f"sum({name} * weight)" for name in _SUMMED)
    query = f"SELECT gpu, user, hold, {sums} FROM ({_IN_PERIOD}) GROUP BY {group}"
    gpus = {row[0]: row[1:] for row in connection.execute("SELECT id, number, uuid FROM gpus")}
    rows = []
    for gpu, user, hold, *figures in connection.execute(query, period | {"view": view.value}):
        held, idle, used, busy, waited, energy, unknown = map(_rounded, figures)
        if held is None:  # it only waited
            idle = used = busy = energy = 0.0
        number, uuid = gpus.get(gpu, (None, None)) if by == "gpu" else (None, None)
        rows.append(
            Usage(
                user=user or None,
                hold=hold or None,
                gpu=number,
                uuid=uuid,
                held_seconds=held or 0.0,
                idle_seconds=idle,
                used_seconds=used,
                busy_seconds=busy,
                waited_seconds=waited or 0.0,
                energy_joules=energy,
                unknown_seconds=unknown or 0.0,
            )
        )
    return rows


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, _DIGITS)


def _rank(row: Usage) -> tuple[float, ...]:
    return -(row.idle_seconds or 0), -row.held_seconds, -(row.used_seconds or 0), row.gpu or 0
