"""The admin's bounds on holding. They bind only those who use keep-gpu."""

import math
import os
import pwd
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keep_gpu.config import known_keys, read_toml
from keep_gpu.errors import NotPermittedError, SettingsError
from keep_gpu.options import HoldSettings, checked, whole_number
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import did_you_mean, is_pattern, plural
from keep_gpu.units import format_duration, parse_duration

SYSTEM_FILE = Path("/etc/keep-gpu/limits.toml")
FURTHER_FILE_VARIABLE = "KEEP_GPU_LIMITS"

GPUS_KEY = "max-gpus-per-user"

_PARSERS: dict[str, Callable[[Any], float]] = {
    "max-duration": parse_duration,
    GPUS_KEY: whole_number(0),
    "idle-timeout": parse_duration,
    "max-job-duration": parse_duration,
    "give-way": parse_duration,
}
KEYS = tuple(_PARSERS)
_NO_LIMIT = "none"


@dataclass(frozen=True)
class Limit:
    value: float  # infinite where a file says "none"
    key: str
    file: str
    table: str | None = None  # the name in [users.NAME], if it is an exception

    @property
    def is_finite(self) -> bool:
        return self.value < math.inf

    @property
    def amount(self) -> str:
        if not self.is_finite:
            return _NO_LIMIT
        return (
            plural(int(self.value), "GPU") if self.key == GPUS_KEY else format_duration(self.value)
        )

    @property
    def source(self) -> str:
        return f"{self.file}, [users.{self.table}]" if self.table else self.file

    def refusal(self, what: str) -> NotPermittedError:
        rule = f"The rule is {self.key} in {self.file}."
        return NotPermittedError(f"{what} is more than the limit of {self.amount}\n{rule}")

    def __str__(self) -> str:
        return f"the limit of {self.amount} ({self.key} in {self.file})"


@dataclass(frozen=True)
class Limits:
    duration: Limit | None = None
    gpus: Limit | None = None
    idle_timeout: Limit | None = None
    job_duration: Limit | None = None
    give_way: Limit | None = None

    def applied_to(self, settings: HoldSettings) -> HoldSettings:
        """With the longest times allowed where none is set. Raises `NotPermittedError`."""
        return replace(
            settings,
            duration=within(self.duration, settings.duration, "a hold"),
            idle_timeout=within(self.idle_timeout, settings.idle_timeout, "an idle timeout"),
            give_way=within(self.give_way, settings.give_way, "a time to give way"),
        )


def within(limit: Limit | None, seconds: float | None, what: str) -> float | None:
    if limit and seconds and seconds > limit.value:
        raise limit.refusal(f"{what} of {format_duration(seconds)}")
    return seconds or (limit.value if limit else None)


def check_count(limit: Limit | None, gpus: int) -> None:
    if limit and gpus > limit.value:
        raise limit.refusal(f"a request for {plural(gpus, 'GPU')}")


def current() -> Limits:
    """This user's limits. A broken file raises `SettingsError`, rather than lift a limit."""
    try:
        rules = rules_for(os.getuid())
    except SettingsError as error:
        error.may_pass = True  # it is the admin's to mend, and no fault of a job's
        raise
    return Limits(*(rule if (rule := rules.get(key)) and rule.is_finite else None for key in KEYS))


def files() -> list[Path]:
    further = os.environ.get(FURTHER_FILE_VARIABLE)
    return [SYSTEM_FILE] * os.path.lexists(SYSTEM_FILE) + ([Path(further)] if further else [])


def rules_for(uid: int) -> dict[str, Limit]:
    """By key. Within a file, an exception wins; between files, the tighter rule."""
    rules: dict[str, Limit] = {}
    for file in files():
        tables = _read(file)
        in_file = {
            key: Limit(value, key, str(file), name)
            for name in (None, str(uid), user_name(uid))
            for key, value in tables.get(name, {}).items()
        }
        rules |= {
            key: rule for key, rule in in_file.items() if rule.value <= rules.get(key, rule).value
        }
    return rules


def warnings() -> list[str]:
    """Of exceptions that apply to nobody. They are no error, as an account may yet be made."""
    return [
        f"{file}: [users.{name}] applies to nobody: {why}"
        for file in files()
        for name in _read(file)
        if name is not None and (why := _why_nobody(name))
    ]


def _why_nobody(name: str) -> str | None:
    if is_pattern(name):
        return "patterns are not read; rules for everybody go at the top of the file"
    try:
        if not name.isdecimal():  # a uid needs no account
            pwd.getpwnam(name)
    except (KeyError, ValueError):
        hint = did_you_mean(name, [each.pw_name for each in pwd.getpwall()])
        return f"this machine has no such user{hint}"
    return None


def _read(file: Path) -> dict[str | None, dict[str, float]]:
    """Each user's exceptions, and under `None` the rules for everybody."""
    table = read_toml(file)
    users = table.pop("users", {})
    if not isinstance(users, dict) or not all(isinstance(each, dict) for each in users.values()):
        raise SettingsError(f"{file}: write each user's exceptions under [users.NAME]")
    exceptions = {name: _values(f"{file}: users.{name}", each) for name, each in users.items()}
    return {None: _values(str(file), table), **exceptions}


def _values(where: str, table: dict[str, object]) -> dict[str, float]:
    for heading in (key for key, value in table.items() if isinstance(value, dict)):
        raise SettingsError(
            f"{where}: unknown table {heading!r}; write exceptions as [users.NAME], "
            'or as [users."first.last"] for a name with a dot'
        )
    values: dict[str, float] = {}
    for key, (label, value) in known_keys(where, table, {key: key for key in KEYS}).items():
        text = checked(label, str, value)  # so that `max-duration = 12` is refused as ambiguous
        unlimited = text.strip().lower() == _NO_LIMIT
        values[key] = math.inf if unlimited else checked(label, _PARSERS[key], text)
    return values
