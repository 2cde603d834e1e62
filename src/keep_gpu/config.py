"""The hold options by their public names, read from flags, variables and a TOML file."""

import codecs
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from keep_gpu.errors import SettingsError
from keep_gpu.settings import PARSERS, HoldSettings, checked
from keep_gpu.system.text import did_you_mean

log = logging.getLogger(__name__)

Values = dict[str, object]  # by option key, checked but still as the user wrote them


class Option(NamedTuple):
    key: str  # the long flag without its dashes, and the key in a file
    setting: str
    metavar: str | None  # None: a switch
    help: str
    aliases: tuple[str, ...] = ()

    @property
    def variables(self) -> list[str]:
        return [f"KEEP_GPU_{key.upper().replace('-', '_')}" for key in (self.key, *self.aliases)]


# fmt: off
OPTIONS = (
    Option("gpus", "gpu_ids", "LIST",
           "0,1 or 0-3 or UUID prefixes, numbered as PyTorch does, or all.", ("gpu-ids",)),
    Option("count", "count", "N", "Take any N free GPUs among --gpus, the emptiest first."),
    Option("vram", "vram_to_keep", "SIZE",
           "Memory per GPU: 20GiB, 50%, or all (what is free, less 512 MiB). Default: 1GiB."),
    Option("for", "duration", "TIME", "End the hold after 2h, 90m, 1d or 01:30:00."),
    Option("name", "name", "NAME", "The hold's name. Default: a generated one.", ("job-id",)),
    Option("note", "note", "TEXT", "Why you hold, for everybody to read."),
    Option("wait", "wait", None, "Queue for occupied GPUs instead of failing."),
    Option("wait-timeout", "wait_timeout", "TIME", "Wait, but give up after this long."),
    Option("settle", "settle", "TIME",
           "How long a GPU must stay clear before it is taken, or taken back. Default: 5s."),
    Option("share", "share", None, "Hold a GPU although another user is on it."),
    Option("yield-to", "yield_to", "none|me|anyone",
           "Free the memory while such a process is on the GPU. Default: none."),
    Option("notify", "notify", "COMMAND",
           "Shell command for GPUs obtained, lost or about to expire; gets JSON on stdin."),
    Option("target", "target_utilization", "PERCENT",
           "Top utilization up to this; 0 holds memory only. Default: 30."),
    Option("busy-threshold", "busy_threshold", "PERCENT",
           "Rest while other work is at or above this; -1 never rests. Default: 25.",
           ("util-threshold",)),
    Option("interval", "interval", "SECONDS",
           "Time between retries, and between checks while resting. Default: 1."),
    Option("max-retries", "max_allocation_retries", "N",
           "Further attempts when the memory does not fit. Default: 5."),
    Option("engine", "engine", "auto|driver|torch",
           "What reserves the memory. Default: auto (driver on NVIDIA, torch on ROCm)."),
    Option("simulate", "simulate", "N", "Use N pretend GPUs, to try keep-gpu anywhere."),
)
# fmt: on

_BY_KEY = {key: option for option in OPTIONS for key in (option.key, *option.aliases)}


def gather(flags: Mapping[str, object], file: Path | None = None) -> Values:
    """Every option that was set. Flags beat variables, which beat the file."""
    if file is None and os.environ.get("KEEP_GPU_CONFIG"):
        file = Path(os.environ["KEEP_GPU_CONFIG"])
    values: Values = {}
    for layer in (read_file(file) if file else {}, _read_environment(), check_flags(flags)):
        if "wait-timeout" in layer:
            values.pop("wait", None)  # a timeout means waiting, whatever a weaker layer says
        values |= layer
    return values


def settings_from(values: Mapping[str, object]) -> HoldSettings:
    return HoldSettings.parse({_BY_KEY[key].setting: value for key, value in values.items()})


def check_flags(flags: Mapping[str, object]) -> Values:
    return {
        key: _check(f"--{key}", _BY_KEY[key], value)
        for key, value in flags.items()
        if value is not None
    }


def _check(label: str, option: Option, value: object) -> object:
    checked(label, PARSERS[option.setting], value)
    return value


def _read_environment() -> Values:
    known = {variable: option for option in OPTIONS for variable in option.variables}
    values: Values = {}
    for variable, value in os.environ.items():
        if variable in known:
            if value:
                values[known[variable].key] = _check(variable, known[variable], value)
        elif variable.startswith("KEEP_GPU_") and (hint := did_you_mean(variable, known, 0.88)):
            log.warning("%s is not a setting and is ignored%s", variable, hint)
    return values


def read_file(path: Path) -> Values:
    values: Values = {}
    for written, value in _read_toml(path).items():
        key = written.lower().replace("_", "-").removeprefix("--")
        option = _BY_KEY.get(key)
        if isinstance(value, dict):
            raise SettingsError(f"{path}: [{written}]: options go at the top, under no heading")
        if option is None:
            by_setting = {option.setting: option.key for option in OPTIONS}
            hint = did_you_mean(by_setting.get(written, key), _BY_KEY, cutoff=0)
            raise SettingsError(f"{path}: unknown key {written!r}{hint}")
        if option.key in values:
            raise SettingsError(f"{path}: {option.key!r} is set twice, once as {written!r}")
        # As text, `vram = 20` and `for = 2` are as ambiguous here as on the command line.
        keep = isinstance(value, list) or (isinstance(value, bool) and option.metavar is None)
        values[option.key] = _check(f"{path}: {written}", option, value if keep else str(value))
    return values


def _read_toml(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        data = path.expanduser().read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f'{path} is not valid TOML: {error}; text needs straight quotes, as in vram = "20GiB"'
        ) from None
