"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from keep_gpu import config
from keep_gpu.cli.flags import Flags
from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import find_backend

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Simulate = Annotated[
    str | None,
    typer.Option(metavar="N", envvar="KEEP_GPU_SIMULATE", help="Use N pretend GPUs."),
]

_Config = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="Read options from this TOML file."),
]


def backend_for(simulate: str | None) -> Backend:
    return find_backend(config.settings_from(config.check_flags({"simulate": simulate})).simulate)


def hold_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the hold options. It receives them together, as its `flags` argument."""
    options = [option for option in config.OPTIONS if option.key not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(config_file: str | None, **arguments: Any) -> None:
            typed = {option.key: arguments.pop(option.setting) for option in options}
            command(flags=Flags(typed, Path(config_file) if config_file else None), **arguments)

        parameters = [
            *(_parameter(option.setting, _annotation(option)) for option in options),
            _parameter("config_file", _Config),
            *(
                parameter.replace(kind=parameter.KEYWORD_ONLY)
                for parameter in inspect.signature(command).parameters.values()
                if parameter.name != "flags"
            ),
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _annotation(option: config.Option) -> object:
    if option.metavar is None:
        flags = f"--{option.key}/--no-{option.key}"
        return Annotated[bool | None, typer.Option(flags, help=option.help, show_default=False)]
    names = [f"--{key}" for key in (option.key, *option.aliases)]
    return Annotated[str | None, typer.Option(*names, metavar=option.metavar, help=option.help)]
