"""Parsers for the values of options. Each also accepts its own result.

Sizes and durations are in `units`.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.system.text import did_you_mean

GPUSelector = int | str  # an ordinal, or the start of a UUID or PCI address

MAX_NAME_BYTES = 48  # a name is part of a socket's address, which has 107 bytes
MAX_GPUS = 1024


def checked(label: str, parse: Callable[[Any], Any], value: object) -> Any:
    """`parse(value)`, with `label` saying in any error where the value came from."""
    try:
        return parse(value)
    except SettingsError as error:
        raise SettingsError(f"{label}: {error}") from None
    except (ValueError, RecursionError):  # Python refuses even to print it
        raise SettingsError(f"{label}: the value has too many digits or levels") from None


def parse_gpus(value: object) -> tuple[GPUSelector, ...] | None:
    """Selectors from `0,1`, `0-3`, UUID prefixes or a list of those; `None` for `all`."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for item in items for word in re.split(r"[,\s]+", _join_ranges(item)) if word]
    if [word.lower() for word in words] == ["all"]:
        return None
    if not words:
        raise SettingsError("no GPU is named; write it like 0,1 or 0-3 or all")
    selectors: dict[GPUSelector, None] = {}  # a set that keeps its order
    for selector in (selector for word in words for selector in _selectors(word)):
        if selector in selectors:
            raise SettingsError(f"GPU {selector} is named twice")
        if len(selectors) == MAX_GPUS:
            raise SettingsError(f"more than {MAX_GPUS} GPUs are named")
        selectors[selector] = None
    return tuple(selectors)


def _join_ranges(item: object) -> str:
    """`0 - 3` as `0-3`, since spaces also separate GPUs."""
    return re.sub(r"(?<=\d)\s*-\s*(?=\d)", "-", str(item))


def _selectors(word: str) -> list[GPUSelector]:
    if match := re.fullmatch(r"(?:cuda:)?(\d{1,4})(?:-(\d{1,4}))?", word, re.ASCII):
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 <= last - first < MAX_GPUS:
            raise SettingsError(f"{word!r} is not a range from a lower GPU to a higher one")
        return list(range(first, last + 1))
    if re.fullmatch(r"(gpu-|mig-|sim-)?[0-9a-f][0-9a-f:.-]*", word.lower()):
        return [word]
    raise SettingsError(f"{word!r} is not a GPU number, a range like 0-3 or the start of a UUID")


def whole_number(least: int, most: float = math.inf) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", text) or not least <= int(text) <= most:
            limit = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise SettingsError(f"{value!r} is not a whole number {limit}")
        return int(text)

    return parse


def percent(*also: int) -> Callable[[object], float]:
    def parse(value: object) -> float:
        try:
            number = float(str(value).strip().removesuffix("%"))
        except ValueError:
            number = math.nan
        if 0 < number < 1:
            raise SettingsError(f"{value!r} is ambiguous: for {number:.0%}, write {number * 100:g}")
        if not 0 <= number <= 100 and number not in also:
            others = "".join(f", or {number}" for number in also)
            raise SettingsError(f"{value!r} is not a percentage from 0 to 100{others}")
        return number

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            hint = did_you_mean(word, choices)
            raise SettingsError(f"{value!r} is not one of {', '.join(choices)}{hint}")
        return word

    return parse


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise SettingsError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def parse_name(value: object) -> str:
    name = str(value)
    # Many scripts write vowels and accents as combining marks, which `\w` leaves out.
    letters = "".join(char for char in name[1:] if not unicodedata.category(char).startswith("M"))
    if not re.fullmatch(r"\w[\w.:@+-]*", name[:1] + letters):
        raise SettingsError(
            f"{value!r} is not a name: use letters, digits and . _ - : @ +, "
            "starting with a letter or digit; free text goes in the note"
        )
    if (size := len(name.encode())) > MAX_NAME_BYTES:
        raise SettingsError(
            f"{value!r} is not a name: it takes {size} bytes, and a name at most {MAX_NAME_BYTES}; "
            "free text goes in the note"
        )
    return name


def text_up_to(limit: int) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise SettingsError(f"{value!r} is not valid text")
        if len(value) > limit:
            raise SettingsError(f"{len(value)} characters are more than the {limit} allowed")
        return value

    return parse
