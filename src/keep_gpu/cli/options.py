"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from keep_gpu import config
from keep_gpu.parsers import checked, one_of
from keep_gpu.settings import Option
from keep_gpu.system import console

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Simulate = Annotated[
    str | None,
    typer.Option(metavar="N", envvar="KEEP_GPU_SIMULATE", help="Use N pretend GPUs."),
]

Mask = Annotated[
    str,
    typer.Option(
        metavar="numbers|uuid", help="How CUDA_VISIBLE_DEVICES and its kin name the GPUs."
    ),
]

_Config = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="Read options from this TOML file."),
]


def masks_by_uuid(mask: str) -> bool:
    return bool(checked("--mask", one_of("numbers", "uuid"), mask) == "uuid")


def simulated_count(simulate: str | None) -> int | None:
    return config.settings_from(config.check_flags({"simulate": simulate})).simulate


class WithDebug(TyperGroup):
    """A group in which every command, however deep, takes `--debug`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Typer makes an option only from a function's signature, so one is made to borrow from.
        template = typer.Typer(add_completion=False)
        template.command()(_debuggable)
        _add_options(self, typer.main.get_command(template).params)


def _on_debug(wanted: bool) -> None:
    if wanted:
        console.start_debugging()


_DEBUG = typer.Option(
    "--debug", help="Show tracebacks.", callback=_on_debug, is_eager=True, expose_value=False
)


def _debuggable(debug: Annotated[bool, _DEBUG] = False) -> None:
    pass


def _add_options(command: Any, options: list[Any]) -> None:
    command.params += options
    for subcommand in getattr(command, "commands", {}).values():
        _add_options(subcommand, options)


class Flags:
    """The hold options that were typed on the command line."""

    def __init__(self, typed: dict[str, object], file: Path | None) -> None:
        self.typed = {key: value for key, value in typed.items() if value is not None}
        self.file = file

    def gather(self) -> config.Values:
        """These, over the KEEP_GPU_* variables, over the config file."""
        return config.gather(self.typed, self.file)


def hold_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the hold options. It receives them together, as its `flags` argument."""
    options = {name: option for name, option in config.FLAGS.items() if option.key not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(config_file: str | None, **arguments: Any) -> None:
            typed = {option.key: arguments.pop(name) for name, option in options.items()}
            command(flags=Flags(typed, Path(config_file) if config_file else None), **arguments)

        parameters = [
            *(_parameter(name, _annotation(option)) for name, option in options.items()),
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


def _annotation(option: Option) -> object:
    if option.metavar is None:
        flags = f"--{option.key}/--no-{option.key}"
        return Annotated[bool | None, typer.Option(flags, help=option.help, show_default=False)]
    names = [f"--{key}" for key in option.keys]
    return Annotated[str | None, typer.Option(*names, metavar=option.metavar, help=option.help)]
