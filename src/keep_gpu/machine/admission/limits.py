"""The admin's bounds on holding. They bind only those who use keep-gpu."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from keep_gpu.config import read_toml
from keep_gpu.errors import NotPermittedError, SettingsError
from keep_gpu.parsers import checked, whole_number
from keep_gpu.settings import HoldSettings
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import did_you_mean, plural
from keep_gpu.units import format_duration, parse_duration

SYSTEM_FILE = Path("/etc/keep-gpu/limits.toml")
FURTHER_FILE_VARIABLE = "KEEP_GPU_LIMITS"

_PARSERS: dict[str, Callable[[Any], float]] = {
    "max-duration": parse_duration,
    "max-gpus-per-user": whole_number(0),
    "idle-timeout": parse_duration,
}
_NO_LIMIT = "none"


class Limit(NamedTuple):
    value: float
    key: str
    file: Path

    def __str__(self) -> str:
        gpus = self.key == "max-gpus-per-user"
        amount = plural(int(self.value), "GPU") if gpus else format_duration(self.value)
        return f"the limit of {amount} ({self.key} in {self.file})"


@dataclass(frozen=True)
class Limits:
    duration: Limit | None = None
    gpus: Limit | None = None
    idle_timeout: Limit | None = None

    def applied_to(self, settings: HoldSettings) -> HoldSettings:
        """With the longest times allowed where none is set. Raises `NotPermittedError`."""
        return replace(
            settings,
            duration=within(self.duration, settings.duration, "a hold"),
            idle_timeout=within(self.idle_timeout, settings.idle_timeout, "an idle timeout"),
        )


def within(limit: Limit | None, seconds: float | None, what: str) -> float | None:
    if limit and seconds and seconds > limit.value:
        raise NotPermittedError(f"{what} of {format_duration(seconds)} is more than {limit}")
    return seconds or (limit.value if limit else None)


def check_count(limit: Limit | None, gpus: int) -> None:
    if limit and gpus > limit.value:
        raise NotPermittedError(f"a hold of {plural(gpus, 'GPU')} is more than {limit}")


def current() -> Limits:
    """This user's limits. A broken file raises `SettingsError`, rather than lift a limit."""
    further = os.environ.get(FURTHER_FILE_VARIABLE)
    files = [SYSTEM_FILE] if os.path.lexists(SYSTEM_FILE) else []
    found = [
        limit for file in files + ([Path(further)] if further else []) for limit in _read(file)
    ]

    def tightest(key: str) -> Limit | None:
        return min((limit for limit in found if limit.key == key), default=None)

    return Limits(tightest("max-duration"), tightest("max-gpus-per-user"), tightest("idle-timeout"))


def _read(file: Path) -> list[Limit]:
    table = read_toml(file)
    users = table.pop("users", {})
    if not isinstance(users, dict) or not all(isinstance(each, dict) for each in users.values()):
        raise SettingsError(f"{file}: write each user's exceptions under [users.NAME]")
    exceptions = {name: _values(f"{file}: users.{name}", each) for name, each in users.items()}
    values = _values(str(file), table)
    for name in (str(os.getuid()), user_name(os.getuid())):
        values |= exceptions.get(name, {})
    return [Limit(value, key, file) for key, value in values.items() if value is not None]


def _values(where: str, table: dict[str, object]) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for written, value in table.items():
        key = written.lower().replace("_", "-")
        if isinstance(value, dict):
            raise SettingsError(
                f"{where}: unknown table {written!r}; write exceptions as [users.NAME], "
                'or as [users."first.last"] for a name with a dot'
            )
        if key not in _PARSERS:
            hint = did_you_mean(key, [*_PARSERS, "users"], cutoff=0)
            raise SettingsError(f"{where}: unknown key {written!r}{hint}")
        if key in values:
            raise SettingsError(f"{where}: {key!r} is set twice, once as {written!r}")
        # As text, so that `max-duration = 12` is refused as ambiguous.
        text = checked(f"{where}: {written}", str, value)
        unlimited = text.strip().lower() == _NO_LIMIT
        values[key] = None if unlimited else checked(f"{where}: {written}", _PARSERS[key], text)
    return values
