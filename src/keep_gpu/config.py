"""The options by their public names, read from flags, variables and a TOML file."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.options import OPTIONS, HoldSettings, Option, checked
from keep_gpu.system import files
from keep_gpu.system.text import did_you_mean

log = logging.getLogger(__name__)

Values = dict[str, object]  # by option key, checked but still as the user wrote them

FLAGS = {name: option for name, option in OPTIONS.items() if option.keys}
# Variables and files describe holds. A job's own options are only ever typed.
HOLD_FLAGS = {name: FLAGS[name] for name in FLAGS if name in HoldSettings.__dataclass_fields__}
_BY_KEY = {key: option for option in FLAGS.values() for key in option.keys}
_SETTING = {option.key: name for name, option in FLAGS.items()}


def gather(
    flags: Mapping[str, object], file: Path | None = None, *, use_default_file: bool = True
) -> Values:
    """Every option that was set. Flags beat variables, which beat the file."""
    if file is None and os.environ.get("KEEP_GPU_CONFIG"):
        file = Path(os.environ["KEEP_GPU_CONFIG"])
    if file is None and use_default_file:
        file = _default_file()
    values: Values = {}
    for layer in (read_file(file) if file else {}, _read_environment(), check_flags(flags)):
        if "wait-timeout" in layer:
            values.pop("wait", None)  # a timeout means waiting, whatever a weaker layer says
        values |= layer
    return values


def _default_file() -> Path | None:
    with suppress(SettingsError):  # a user without a home has none
        path = files.base_folder("XDG_CONFIG_HOME", "~/.config") / "keep-gpu/config.toml"
        return path if os.path.lexists(path) else None
    return None


def settings_from(values: Mapping[str, object]) -> HoldSettings:
    return HoldSettings.parse(by_python_name(values))


def one_gpu_unless_told(values: Mapping[str, object]) -> Values:
    """Whatever runs out of sight must not take the whole machine by accident."""
    return dict(values) if "gpus" in values else {"count": 1, **values}


def by_python_name(values: Mapping[str, object]) -> Values:
    return {_SETTING[key]: value for key, value in values.items()}


def parse_flag(key: str, value: object) -> Any:
    """One value, by its flag. `None` stays so."""
    return None if value is None else checked(f"--{key}", _BY_KEY[key].parse, value)


def check_flags(flags: Mapping[str, object]) -> Values:
    return {
        key: _check(f"--{key}", _BY_KEY[key], value)
        for key, value in flags.items()
        if value is not None
    }


def _check(label: str, option: Option, value: object) -> object:
    checked(label, option.parse, value)
    return value


def _read_environment() -> Values:
    known = {variable: option for option in HOLD_FLAGS.values() for variable in option.variables}
    values: Values = {}
    for variable, value in os.environ.items():
        if variable in known:
            if value:
                values[known[variable].key] = _check(variable, known[variable], value)
        elif variable.startswith("KEEP_GPU_") and (hint := did_you_mean(variable, known, 0.88)):
            log.warning("%s is not a setting and is ignored%s", variable, hint)
    return values


def read_file(path: Path) -> Values:
    table = read_toml(path)
    for heading in (key for key, value in table.items() if isinstance(value, dict)):
        raise SettingsError(f"{path}: [{heading}]: options go at the top, under no heading")
    keys = {alias: option.key for option in HOLD_FLAGS.values() for alias in option.keys}
    values: Values = {}
    for key, (label, value) in known_keys(str(path), table, keys).items():
        option = _BY_KEY[key]
        # As text, `vram = 20` and `for = 2` are as ambiguous here as on the command line.
        keep = isinstance(value, list) or (isinstance(value, bool) and option.metavar is None)
        values[key] = _check(label, option, value if keep else checked(label, str, value))
    return values


def known_keys(
    where: str, table: Mapping[str, object], keys: Mapping[str, str]
) -> dict[str, tuple[str, object]]:
    """Each value of a TOML table by its proper key, with a label for errors about it.

    `keys` gives the proper key for each one that is accepted. Case and `_` for `-` do not matter.
    """
    found: dict[str, tuple[str, object]] = {}
    for written, value in table.items():
        plain = written.lower().replace("_", "-").removeprefix("--")
        if plain not in keys:
            meant = FLAGS[written].key if written in FLAGS else plain  # as Python names it
            raise SettingsError(f"{where}: unknown key {written!r}{did_you_mean(meant, keys, 0)}")
        if keys[plain] in found:
            raise SettingsError(f"{where}: {keys[plain]!r} is set twice, once as {written!r}")
        found[keys[plain]] = f"{where}: {written}", value
    return found


def read_toml(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = files.read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f'{path} is not valid TOML: {error}; write key = "text", with plain spaces and quotes'
        ) from None
    except RecursionError:
        raise SettingsError(f"{path} nests its values too deeply to be read") from None
    except ValueError:  # Python's own limit
        raise SettingsError(f"{path} has a number with too many digits") from None
