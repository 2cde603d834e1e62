"""The stretch of time that a question to the ledger is about."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import NamedTuple

from keep_gpu.errors import SettingsError
from keep_gpu.options import checked
from keep_gpu.units import format_time, parse_duration

_DAYS_AGO = {"today": 0, "yesterday": 1}

# For `strptime`. Which zones and fractions `fromisoformat` takes depends on Python's version.
_FORMS = [
    f"%Y-%m-%d{clock}{zone}"
    for clock in ("", "T%H:%M", "T%H:%M:%S", "T%H:%M:%S.%f")
    for zone in ("", "%z")
]


class Period(NamedTuple):
    """In seconds since the epoch."""

    start: float
    end: float
    is_open: bool = False  # it ends now

    @property
    def bounds(self) -> dict[str, float]:
        """For queries. Rows are rounded to the second, so the latest may reach into the future."""
        return {"since": self.start, "until": self.end + self.is_open}

    def after(self, beginning: float | None) -> "Period":
        """Without the time before a ledger's first record, if it has any."""
        return self._replace(start=min(max(self.start, beginning or self.end), self.end))

    def days(self) -> Iterator[tuple[date, "Period"]]:
        """Its part of each local day."""
        start = self.start
        while start < self.end:
            day = date.fromtimestamp(start)
            midnight = datetime.combine(day + timedelta(days=1), datetime.min.time()).timestamp()
            last = midnight >= self.end
            yield day, self._replace(start=start) if last else Period(start, midnight)
            start = midnight


def parse(since: str | None, until: str | None) -> Period:
    """By default from the epoch until now. Raises `SettingsError`."""
    end = now = time.time()
    start = -math.inf
    if since is not None:
        start = checked("since", lambda text: parse_moment(text, now), since)
    if until is not None:
        end = checked("until", lambda text: parse_moment(text, now), until)
        # A date is its start, so that periods which share one do not overlap.
        if end == start or until.strip().lower() in _DAYS_AGO:
            end = parse_moment(until, now, end=True)
        end = min(now, end)
    if start >= end:
        limit = f"until ({format_time(end)})" if end < now else "now"
        raise SettingsError(f"since ({format_time(start)}) is not before {limit}")
    return Period(max(0, start), max(0, end), end == now)


def parse_moment(text: str, now: float, *, end: bool = False) -> float:
    """`7d` for that long ago, `now`, `today`, `yesterday`, or an ISO 8601 date or time.

    That is local unless it has a zone. A day stands for its start, or for its `end`.
    """
    text = text.strip()
    if text.lower() == "now":
        return now
    if text.lower() in _DAYS_AGO:
        text = str(date.fromtimestamp(now) - timedelta(days=_DAYS_AGO[text.lower()]))
    if not re.match(r"\d{4}-\d\d?-", text):
        try:
            return now - parse_duration(text.removesuffix(" ago"))
        except SettingsError as error:
            raise SettingsError(f"{error}; or give today, yesterday or 2026-03-01") from None
    for form in _FORMS:
        with suppress(ValueError, OverflowError):
            moment = datetime.strptime(text.upper().replace(" ", "T", 1).replace(" ", ""), form)
            if end and "T" not in form and moment.timestamp() < now:  # a later day may be the last
                moment += timedelta(days=1)
            format_time(moment.timestamp())  # the first and the last year may not exist in UTC
            return moment.timestamp()
    raise SettingsError(f"{text!r} is not a time like 2026-03-01 or 2026-03-01T14:30+01:00")
