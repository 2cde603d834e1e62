"""What a hold asks for, validated once for the command, the config file, Python and Ray."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, get_args

from keep_gpu.errors import SettingsError
from keep_gpu.system.text import did_you_mean
from keep_gpu.units import GIB, Size, parse_duration, parse_seconds, parse_size

EngineName = Literal["auto", "driver", "torch"]
YieldTo = Literal["none", "me", "anyone"]
GPUSelector = int | str  # an ordinal, or the start of a UUID or PCI address

NEVER_BACK_OFF = -1
MAX_NAME_BYTES = 48  # a name is part of a socket's address, which has 107 bytes
MAX_NOTE_CHARACTERS = 500
MOST_SIMULATED = 64
_MAX_GPUS = 1024


class HoldOptions(TypedDict, total=False):
    """The keyword arguments that every controller takes. `HoldSettings` has the defaults."""

    vram_to_keep: str | int
    interval: float
    busy_threshold: float
    target_utilization: float
    max_allocation_retries: int
    relu_iterations: int | None
    engine: EngineName
    duration: str | float | None
    name: str | None
    note: str | None
    share: bool
    wait: bool
    wait_timeout: str | float | None
    settle: str | float
    yield_to: YieldTo
    notify: str | None
    simulate: int | None


@dataclass(frozen=True)
class HoldSettings:
    """Checked settings. Times are in seconds and utilizations in percent."""

    gpu_ids: tuple[GPUSelector, ...] | None = None  # None: all
    count: int | None = None
    vram_to_keep: Size = field(default=Size("bytes", GIB))
    interval: float = 1.0
    busy_threshold: float = 25
    target_utilization: float = 30
    max_allocation_retries: int = 5
    relu_iterations: int | None = None
    engine: EngineName = "auto"
    duration: float | None = None
    name: str | None = None
    note: str | None = None
    share: bool = False
    wait: bool = False
    wait_timeout: float | None = None
    settle: float = 5.0
    yield_to: YieldTo = "none"
    notify: str | None = None
    simulate: int | None = None

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "HoldSettings":
        """Settings from values as people give them. `None` means the default."""
        for key in values.keys() - PARSERS.keys():
            raise SettingsError(f"there is no setting {key!r}{did_you_mean(key, PARSERS)}")
        parsed = {
            key: checked(key, PARSERS[key], value)
            for key, value in values.items()
            if value is not None
        }
        parsed.setdefault("wait", "wait_timeout" in parsed)
        return cls(**parsed)


def checked(label: str, parse: Callable[[Any], Any], value: object) -> Any:
    """`parse(value)`, with `label` saying in any error where the value came from."""
    try:
        return parse(value)
    except SettingsError as error:
        raise SettingsError(f"{label}: {error}") from None


def parse_gpus(value: object) -> tuple[GPUSelector, ...] | None:
    """Selectors from `0,1`, `0-3`, UUID prefixes or a list of those; `None` for `all`."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for item in items for word in re.split(r"[,\s]+", _closed(item)) if word]
    if [word.lower() for word in words] == ["all"]:
        return None
    if not words:
        raise SettingsError("no GPU is named; write it like 0,1 or 0-3 or all")
    selectors = [selector for word in words for selector in _selectors(word)]
    for selector in selectors:
        if selectors.count(selector) > 1:
            raise SettingsError(f"GPU {selector} is named twice")
    return tuple(selectors)


def _closed(item: object) -> str:
    return re.sub(r"(?<=\d)\s*-\s*(?=\d)", "-", str(item))


def _selectors(word: str) -> list[GPUSelector]:
    if match := re.fullmatch(r"(?:cuda:)?(\d{1,4})(?:-(\d{1,4}))?", word, re.ASCII):
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 <= last - first < _MAX_GPUS:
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


def _percent(*also: int) -> Callable[[object], float]:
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


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise SettingsError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def parse_name(value: object) -> str:
    name = str(value)
    if not re.fullmatch(r"\w[\w.:@+-]*", name) or len(name.encode()) > MAX_NAME_BYTES:
        raise SettingsError(
            f"{value!r} is not a name: use up to {MAX_NAME_BYTES} letters, digits and . _ - : @ +, "
            "starting with a letter or digit; free text goes in the note"
        )
    return name


def _text(limit: int) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise SettingsError(f"{value!r} is not valid text")
        if len(value) > limit:
            raise SettingsError(f"{len(value)} characters are more than the {limit} allowed")
        return value

    return parse


# Each parser also accepts its own result, so a value can be checked where it is read.
PARSERS: Mapping[str, Callable[[Any], Any]] = {
    "gpu_ids": parse_gpus,
    "count": whole_number(1, _MAX_GPUS),
    "vram_to_keep": parse_size,
    "interval": parse_seconds,
    "busy_threshold": _percent(NEVER_BACK_OFF),
    "target_utilization": _percent(),
    "max_allocation_retries": whole_number(0),
    "relu_iterations": whole_number(1),
    "engine": one_of(*get_args(EngineName)),
    "duration": parse_duration,
    "name": parse_name,
    "note": _text(MAX_NOTE_CHARACTERS),
    "share": _switch,
    "wait": _switch,
    "wait_timeout": parse_seconds,
    "settle": parse_seconds,
    "yield_to": one_of(*get_args(YieldTo)),
    "notify": _text(100_000),
    "simulate": whole_number(1, MOST_SIMULATED),
}
