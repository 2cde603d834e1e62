"""The hold options of a command line, and a way to read the plain cases without typer."""

from collections.abc import Collection, Sequence
from pathlib import Path

from keep_gpu import config


class Flags:
    """The hold options that were typed on the command line."""

    def __init__(self, typed: dict[str, object], file: Path | None) -> None:
        self.typed = {key: value for key, value in typed.items() if value is not None}
        self.file = file

    def gather(self) -> config.Values:
        """These, over the KEEP_GPU_* variables, over the config file."""
        return config.gather(self.typed, self.file)


def read_plain(
    words: Sequence[str], without: Collection[str] = (), own: Collection[str] = ()
) -> tuple[Flags, dict[str, str]] | None:
    """The flags, and the values of a command's `own` options; or `None` to leave it to typer.

    Typer takes longer to load than all the rest, and a hold would carry it for days. So a line of
    nothing but well-formed options is read here. Help and every mistake in form remain typer's.
    """
    options = [option for option in config.OPTIONS if option.key not in without]
    switches = {
        f"--{prefix}{option.key}": (option.key, not prefix)
        for option in options
        for prefix in ("", "no-")
        if option.metavar is None
    }
    keys = {f"--{key}": key for key in ("config", *own)} | {
        f"--{name}": option.key
        for option in options
        for name in (option.key, *option.aliases)
        if option.metavar
    }
    typed: dict[str, object] = {}
    rest = iter(words)
    for word in rest:
        name, equals, attached = word.partition("=")
        if word in switches:
            key, on = switches[word]
            typed[key] = on
        elif name in keys and (value := attached if equals else next(rest, None)) is not None:
            typed[keys[name]] = value
        else:
            return None
    file = str(typed.pop("config", ""))
    owned = {key: str(typed.pop(key)) for key in own if key in typed}
    return Flags(typed, Path(file) if file else None), owned
