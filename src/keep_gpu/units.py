"""Sizes, durations and times, as people type and read them."""

import functools
import math
import re
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal, NewType

from keep_gpu.errors import SettingsError

Timestamp = NewType("Timestamp", str)  # ISO 8601 in UTC, to the second

MIB = 2**20
GIB = 2**30

# What `all` leaves free, so that the driver and a batch's kernel still have room.
ALL_MARGIN_BYTES = 512 * MIB

_LARGEST_BYTES = 2**63
_LONGEST_SECONDS = 3650 * 86400

# `re` compiles these at first use, which most commands never come to. `(?a)` means ASCII digits.
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE = rf"(?a)({_NUMBER})\s*(?:([kmgtp])(ib|i|b)?|(b|bytes?))?"
_PERCENT = rf"(?a)({_NUMBER})\s*%"
_SPAN = rf"(?a)({_NUMBER})\s*([a-z]+)\s*"
_CLOCK = r"(?a)(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)"
_SECONDS_IN = {
    word: seconds
    for words, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for word in words.split()
}


@dataclass(frozen=True)
class Size:
    """An amount of GPU memory, which may depend on the card."""

    kind: Literal["bytes", "percent", "all"]
    amount: float = 0

    def on(self, total_bytes: int, free_bytes: int) -> int:
        """The bytes meant on one card. `all` asks for at least 1 MiB, so a full card is short."""
        if self.kind == "all":
            return max(MIB, free_bytes - ALL_MARGIN_BYTES)
        if self.kind == "percent":
            return max(1, int(total_bytes * self.amount / 100))
        return int(self.amount)

    def as_typed(self) -> int | str:
        """What `parse_size` reads back."""
        if self.kind == "bytes":
            return int(self.amount)
        return "all" if self.kind == "all" else str(self)

    def __str__(self) -> str:
        if self.kind == "all":
            return f"all that is free, less {format_bytes(ALL_MARGIN_BYTES)}"
        return f"{self.amount:g}%" if self.kind == "percent" else format_bytes(self.amount)


def parse_size(value: object) -> Size:
    """Anything that `parse_bytes` takes, a share of the card such as `50%`, or `all`."""
    if isinstance(value, Size):
        return value
    text = _tidy(value) if isinstance(value, str) else ""
    if text == "all":
        return Size("all")
    if match := re.fullmatch(_PERCENT, text):
        if not 0 < float(match[1]) <= 100:
            raise SettingsError(f"{value!r} is not a share above 0% and up to 100%")
        return Size("percent", float(match[1]))
    return Size("bytes", parse_bytes(value))


def parse_bytes(value: object) -> int:
    """Bytes from an int or text, in any letter case. `GB` is decimal; `GiB`, `Gi`, `G` binary."""
    if isinstance(value, str):
        count = _bytes_in(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        count = value
    else:
        raise SettingsError(f"{value!r} is not a size; give bytes as an int, or text like '20GiB'")
    if count <= 0:
        raise SettingsError(f"{value!r} is no memory at all; give a size above zero")
    if count >= _LARGEST_BYTES:
        raise SettingsError(f"{value!r} is more than any machine can address")
    return count


def _bytes_in(value: str) -> int:
    text = _tidy(value)
    _refuse_comma(value)
    match = re.fullmatch(_SIZE, text)
    if not match:
        raise SettingsError(f"{value!r} is not a size; write it like 20GiB or 512MiB")
    number, prefix, suffix, plain = match.groups()
    if not prefix and not plain and float(number) and ("." in number or float(number) < MIB):
        raise SettingsError(
            f"{value!r} is ambiguous without a unit: write {number}GiB, {number}MiB or {number}B"
        )
    scale: int = (1000 if suffix == "b" else 1024) ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return round(float(number) * scale)


def parse_duration(value: object, *, bare_seconds: bool = False) -> float:
    """Seconds from a number, or from text such as `90m`, `1h30m`, `1d` or `01:30:00`.

    Text without a unit is ambiguous unless `bare_seconds` is set.
    """
    if isinstance(value, str):
        seconds = _seconds_in(value, bare_seconds)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise SettingsError(f"{value!r} is not a duration; give seconds, or text like '1h30m'")
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise SettingsError(f"{value!r} is not a duration above zero and up to ten years")
    return float(seconds)


def parse_seconds(value: object) -> float:
    """A duration for intervals and timeouts, where a plain number customarily means seconds."""
    return parse_duration(value, bare_seconds=True)


def _seconds_in(value: str, bare_seconds: bool) -> float:
    text = _tidy(value)
    _refuse_comma(value)
    if re.fullmatch(_NUMBER, text, re.ASCII):
        if bare_seconds or not float(text):
            return float(text)
        raise SettingsError(
            f"{value!r} is ambiguous without a unit: write {text}s, {text}m or {text}h"
        )
    if clock := re.fullmatch(_CLOCK, text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if re.fullmatch(r"\d+:\d\d", text):
        raise SettingsError(
            f"{value!r} is ambiguous: write {text}:00 for hours, or 00:{text.zfill(5)} for minutes"
        )
    spans = re.findall(_SPAN, text)
    if not spans or re.sub(_SPAN, "", text) or any(unit not in _SECONDS_IN for _, unit in spans):
        raise SettingsError(f"{value!r} is not a duration; write it like 90m, 1h30m or 01:30:00")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in spans)


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())  # also turns a pasted no-break space into a plain one


def _refuse_comma(text: str) -> None:
    if re.search(r"\d,\d", text):
        raise SettingsError(
            f"{text!r} is ambiguous: a comma may mark decimals or thousands; "
            "use a point for decimals and no separator for thousands"
        )


def format_bytes(count: float) -> str:
    for unit, scale in [("TiB", 2**40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1024)]:
        if abs(count) >= scale:
            return f"{count / scale:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    """The two largest units, such as `3 h 20 min`."""
    if seconds < 10:
        return f"{round(max(0.0, seconds), 1):g} s"
    rest = math.floor(seconds + 0.5)
    parts: list[str] = []
    for unit, scale in [("d", 86400), ("h", 3600), ("min", 60), ("s", 1)]:
        count, rest = divmod(rest, scale)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip()


def format_time(seconds: float) -> Timestamp:
    """A time given in seconds since the epoch."""
    return Timestamp(datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"))


def time_in(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else format_time(time.time() + seconds)


def now_text() -> Timestamp:
    return format_time(time.time())


@functools.lru_cache(maxsize=16)  # a record has the same few times over and over
def parse_time(text: str) -> float:
    """The reverse of `format_time`. Raises `ValueError`."""
    seconds = datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    if format_time(seconds) != text:  # times are compared and shown as text, so they have one form
        raise ValueError(f"{text!r} is not a time in UTC")
    return seconds
