"""What a hold or a job asks for, and how each value is read.

Each option is declared here, once. The command, the file, Python, MCP and the page all read that.
Every parser also accepts its own result. Sizes and durations are in `units`.
"""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

from keep_gpu.errors import SettingsError
from keep_gpu.system.text import did_you_mean
from keep_gpu.units import Size, parse_bytes, parse_duration, parse_seconds, parse_size

GPUSelector = int | str  # an ordinal, or the start of a UUID or PCI address

MAX_NAME_BYTES = 48  # a name is part of a socket's address, which has 107 bytes
MAX_GPUS = 1024

EngineName = Literal["auto", "driver", "torch"]
YieldTo = Literal["none", "me", "anyone"]
Need = int | Literal["all"]  # the bytes of each GPU that are to be free before the work starts
MaskStyle = Literal["numbers", "uuid", "hip"]  # on NVIDIA, the last is the first

NEVER_BACK_OFF = -1
MOST_SIMULATED = 64

SECTIONS = ("The job", "What to hold", "For how long", "Sharing the machine", "Tuning")
_JOB, _WHAT, _TIME, _SHARING, _TUNING = SECTIONS


Settings = TypeVar("Settings", bound="HoldSettings")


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


def parse_need(value: object) -> Need:
    return "all" if str(value).strip().lower() == "all" else parse_bytes(value)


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


class Option(NamedTuple):
    parse: Callable[[Any], Any]
    keys: tuple[str, ...]  # its long flags without their dashes, which are also its keys in a file
    metavar: str | None  # None: a switch
    help: str
    section: str  # of the help

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def variables(self) -> list[str]:
        return [f"KEEP_GPU_{key.upper().replace('-', '_')}" for key in self.keys]


def _option(
    section: str, usage: str, parse: Callable[[Any], Any], help: str, default: str | None = None
) -> Any:
    """A field of the settings. `usage` has the flag, any aliases, and the value's name."""
    words = usage.split()
    keys = tuple(word.removeprefix("--") for word in words if word.startswith("--"))
    metavar = next((word for word in words if not word.startswith("--")), None)
    if metavar and default:
        help += f" Default: {default}."
    return field(
        default=None if default is None else parse(default),
        metadata={"option": Option(parse, keys, metavar, help, section)},
    )


@dataclass(frozen=True)
class HoldSettings:
    """Checked settings. Times are in seconds and utilizations in percent."""

    gpu_ids: tuple[GPUSelector, ...] | None = _option(
        _WHAT,
        "--gpus --gpu-ids LIST",
        parse_gpus,
        "0,1 or 0-3 or UUID prefixes, numbered as PyTorch does, or all.",
    )
    count: int | None = _option(
        _WHAT,
        "--count N",
        whole_number(1, MAX_GPUS),
        "Take any N free GPUs among --gpus, the emptiest first.",
    )
    vram_to_keep: Size = _option(
        _WHAT,
        "--vram SIZE",
        parse_size,
        "Memory per GPU: 20GiB, 50%, or all (what is free, less 512 MiB).",
        default="1GiB",
    )
    interval: float = _option(
        _TUNING,
        "--interval SECONDS",
        parse_seconds,
        "Time between retries, and between checks while resting.",
        default="1",
    )
    busy_threshold: float = _option(
        _TUNING,
        "--busy-threshold --util-threshold PERCENT",
        percent(NEVER_BACK_OFF),
        "Rest while other work is at or above this; -1 never rests.",
        default="25",
    )
    target_utilization: float = _option(
        _TUNING,
        "--target PERCENT",
        percent(),
        "Top utilization up to this; 0 holds memory only.",
        default="30",
    )
    max_allocation_retries: int = _option(
        _TUNING,
        "--max-retries N",
        whole_number(0),
        "Further attempts when the memory does not fit.",
        default="5",
    )
    relu_iterations: int | None = _option(
        _TUNING,
        "",
        whole_number(1),
        "For Python only: the most launches in a batch of the torch engine.",
    )
    engine: EngineName = _option(
        _TUNING,
        "--engine auto|driver|torch",
        one_of(*get_args(EngineName)),
        "What reserves the memory; auto is driver on NVIDIA and torch on ROCm.",
        default="auto",
    )
    duration: float | None = _option(
        _TIME, "--for TIME", parse_duration, "End the hold after 2h, 90m, 1d or 01:30:00."
    )
    name: str | None = _option(
        _SHARING, "--name --job-id NAME", parse_name, "The hold's name. Default: a generated one."
    )
    note: str | None = _option(
        _SHARING, "--note TEXT", text_up_to(500), "Why you hold, for everybody to read."
    )
    share: bool = _option(
        _SHARING,
        "--share",
        parse_switch,
        "Hold a GPU although another user is on it.",
        default="off",
    )
    wait: bool = _option(
        _SHARING,
        "--wait",
        parse_switch,
        "Queue for occupied GPUs instead of failing.",
        default="off",
    )
    wait_timeout: float | None = _option(
        _SHARING, "--wait-timeout TIME", parse_seconds, "Wait, but give up after this long."
    )
    settle: float = _option(
        _TUNING,
        "--settle TIME",
        parse_seconds,
        "How long a GPU must stay clear before it is taken, or taken back after another user.",
        default="5s",
    )
    yield_to: YieldTo | None = _option(
        _SHARING,
        "--yield-to none|me|anyone",
        one_of(*get_args(YieldTo)),
        "Free the memory while such a process is on the GPU. Default: me, if it can be seen.",
    )
    notify: str | None = _option(
        _SHARING,
        "--notify COMMAND",
        text_up_to(100_000),
        "Shell command for each event, such as getting GPUs or ending; gets JSON on stdin.",
    )
    simulate: int | None = _option(
        _WHAT,
        "--simulate N",
        whole_number(1, MOST_SIMULATED),
        "Use N pretend GPUs, to try keep-gpu anywhere.",
    )
    idle_timeout: float | None = _option(
        _TIME,
        "--idle-timeout TIME",
        parse_duration,
        "End the hold once you have not used it for this long.",
    )
    give_way: float | None = _option(
        _TIME,
        "--give-way TIME",
        parse_duration,
        "Let a waiter have a GPU that has been idle this long, and be first to have it back.",
    )

    @property
    def wait_seconds(self) -> float:
        """For how long it may queue. 0: not at all."""
        return (self.wait_timeout or math.inf) if self.wait else 0

    @property
    def asked_count(self) -> int | None:
        """How many GPUs it asks for. `None`: all that it can have."""
        return self.count or len(self.gpu_ids or ()) or None

    @classmethod
    def parse(cls: type[Settings], values: Mapping[str, object]) -> Settings:
        """Settings from values as people give them. `None` means the default."""
        known = cls.__dataclass_fields__
        for name in values.keys() - known.keys():
            raise SettingsError(f"there is no setting {name!r}{did_you_mean(name, known)}")
        parsed = {
            name: parse_option(name, value) for name, value in values.items() if value is not None
        }
        parsed.setdefault("wait", "wait_timeout" in parsed)
        return cls(**parsed)


@dataclass(frozen=True)
class JobSettings(HoldSettings):
    """A target above 0 keeps the job's lender filling its idle phases."""

    hold: str | None = _option(
        _JOB,
        "--hold NAME",
        str,
        "Borrow from this hold of yours: all its GPUs, or --count or --gpus of them.",
    )
    need: Need | None = _option(
        _JOB,
        "--need SIZE",
        parse_need,
        "Use only this much of each GPU, such as 20GiB, beside your other jobs; or all.",
    )
    requeue: bool | None = _option(
        _JOB,
        "--requeue",
        parse_switch,
        "If its hold ends first, wait for the machine. Default: unless that hold is stopped.",
    )
    next: bool | None = _option(
        _JOB, "--next", parse_switch, "Wait, but before your other waiting jobs."
    )
    timeout: float | None = _option(
        _JOB, "--timeout TIME", parse_seconds, "End the job after this long (exit 124)."
    )
    kill_after: float = _option(
        _JOB,
        "--kill-after TIME",
        parse_seconds,
        "From TERM to KILL, when ending the job.",
        default="10s",
    )
    report: str | None = _option(
        _JOB, "--report FILE", os.fspath, "Also write the report here, as JSON; - is stdout."
    )
    mask: MaskStyle = _option(
        _JOB,
        "--mask numbers|uuid|hip",
        one_of(*get_args(MaskStyle)),
        "How CUDA_VISIBLE_DEVICES and its kin name the GPUs. On AMD, hip sets only HIP's.",
        default="numbers",
    )
    hold_gpus: int | None = _option(
        _JOB, "", whole_number(1), "Never typed: how many GPUs its hold has for it."
    )

    @property
    def need_bytes(self) -> int | None:
        """If it needs only a part of each GPU."""
        return None if self.need == "all" else self.need

    @property
    def held_size(self) -> Size:
        """What is held for it until it comes, if it has no hold."""
        return Size("bytes", self.need_bytes) if self.need_bytes else self.vram_to_keep


OPTIONS: Mapping[str, Option] = {each.name: each.metadata["option"] for each in fields(JobSettings)}


def parse_option(name: str, value: object) -> Any:
    """One value, by the option's Python name. `None` stays so."""
    return None if value is None else checked(name, OPTIONS[name].parse, value)


class HoldOptions(TypedDict, total=False):
    """The settings as keyword arguments, for type checkers, which cannot follow the parsers."""

    vram_to_keep: str | int
    interval: float
    busy_threshold: float
    target_utilization: float
    max_allocation_retries: int
    relu_iterations: int | None
    engine: EngineName
    duration: str | float | None
    idle_timeout: str | float | None
    give_way: str | float | None
    name: str | None
    note: str | None
    share: bool
    wait: bool
    wait_timeout: str | float | None
    settle: str | float
    yield_to: YieldTo | None
    notify: str | None
    simulate: int | None
