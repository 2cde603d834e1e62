"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.errors import SettingsError

Command = Callable[..., None]

Json = Annotated[
    bool,
    typer.Option(
        "--json", help="Print one JSON object, also for an error.", callback=output.expect_json
    ),
]
Hosts = Annotated[
    str | None,
    typer.Option(
        metavar="LIST|all", help="Ask these machines over ssh, or all in ~/.config/keep-gpu/hosts."
    ),
]
JobId = Annotated[str | None, typer.Option("--job-id", hidden=True)]  # KeepGPU's name for NAME
Simulate = Annotated[
    str | None, typer.Option(metavar="N", envvar="KEEP_GPU_SIMULATE", help="Use N pretend GPUs.")
]

_Config = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="Read options from this TOML file.")
]


def flag(name: str, help: str | None = None) -> Any:
    """An option of the table, by its Python name. `config.parse_flag` reads its value."""
    option = config.FLAGS[name]
    complete = complete_name if name == "hold" else None
    names = [f"--{key}" for key in option.keys]
    return typer.Option(
        *names,
        metavar=option.metavar,
        help=help or option.help,
        show_default=False,
        autocompletion=complete,
    )


def simulated_count(simulate: str | None) -> int | None:
    count: int | None = config.parse_flag("simulate", simulate)
    return count


def name_or_job_id(name: str | None, job_id: str | None) -> str | None:
    if name and job_id:
        raise SettingsError("give the name once: --job-id is only another way to give it")
    return job_id if name is None else name


def complete_name(incomplete: str) -> list[str]:
    """The user's own holds and jobs."""
    from keep_gpu.machine import directory

    names = [hold.seen.name for hold in directory.find_all() if hold.is_own]
    return [name for name in names if name.startswith(incomplete) and name.isprintable()]


def complete_past_name(incomplete: str) -> list[str]:
    from keep_gpu.storage import history

    past = [name for name in history.ids_by_name() if name.startswith(incomplete)]
    return list(dict.fromkeys(complete_name(incomplete) + past))


Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME]...",
        help="Names, or patterns such as 'lr*'.",
        autocompletion=complete_past_name,
    ),
]


class Flags:
    """The hold options that were typed on the command line."""

    def __init__(self, typed: dict[str, object], file: Path | None) -> None:
        self.typed = {key: value for key, value in typed.items() if value is not None}
        self.file = file

    def gather(self) -> config.Values:
        """All options that are set. Flags beat KEEP_GPU_* variables, which beat the file."""
        return config.gather(self.typed, self.file)


def hold_options(
    without: Collection[str] = (), for_job: bool = False
) -> Callable[[Command], Command]:
    """Give a command the hold options. It receives them together, as its `flags` argument."""
    table = config.FLAGS if for_job else config.HOLD_FLAGS
    options = {name: option for name, option in table.items() if option.key not in without}

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def wrapper(config_file: str | None, **arguments: Any) -> None:
            typed = {option.key: arguments.pop(name) for name, option in options.items()}
            command(flags=Flags(typed, Path(config_file) if config_file else None), **arguments)

        parameters = [
            *(_parameter(name, _annotation(name)) for name in options),
            _parameter("config_file", _Config),
            *(
                parameter.replace(kind=parameter.KEYWORD_ONLY)
                for parameter in own.values()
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


def _annotation(name: str) -> object:
    option = config.FLAGS[name]
    if option.metavar is None:
        kind: Any = bool
        shown = typer.Option(
            f"--{option.key}/--no-{option.key}", help=option.help, show_default=False
        )
    else:
        kind, shown = str, flag(name)
    shown.rich_help_panel = option.section
    return Annotated[kind | None, shown]
