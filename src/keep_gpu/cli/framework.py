"""Typer's commands, with help in sections, `--debug` everywhere, and errors as JSON on request."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from keep_gpu.cli import output
from keep_gpu.errors import SettingsError
from keep_gpu.options import SECTIONS
from keep_gpu.system import console

_OTHER_OPTIONS = "Options"
# A long help starts with these, in this order.
_MOST_USED = ("--hold", "--count", "--vram", "--for", "--need", "--wait", "--detach", "--name")
_LONG_HELP_OPTIONS = 15


def _write_options(command: Any, context: Any, formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = {
        each: [] for each in ("Arguments", "Most used", _OTHER_OPTIONS, *SECTIONS)
    }
    parameters = command.get_params(context)
    by_flag = {each.opts[0]: each for each in parameters if len(parameters) > _LONG_HELP_OPTIONS}
    most_used = [by_flag[flag] for flag in _MOST_USED if flag in by_flag]
    for parameter in dict.fromkeys(most_used + parameters):
        heading = getattr(parameter, "rich_help_panel", None) or _OTHER_OPTIONS
        if parameter.param_type_name == "argument":
            heading = "Arguments"
        if record := parameter.get_help_record(context):
            sections["Most used" if parameter in most_used else heading].append(record)
    _write_sections(formatter, sections)


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, records in sections.items():
        if records:
            with formatter.section(heading):
                formatter.write_dl(records, col_max=22)


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        super().format_epilog(ctx, formatter)  # the example, which is all that most people need
        _write_options(self, ctx, formatter)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        pass


class Root(TyperGroup):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Typer makes an option only from a function's signature, so one is made to borrow from.
        template = typer.Typer(add_completion=False)
        template.command()(_debuggable)
        _add_options(self, typer.main.get_command(template).params)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            if not command.hidden:
                heading = str(getattr(command, "rich_help_panel", "Commands"))
                sections.setdefault(heading, []).append((name, command.get_short_help_str(120)))
        _write_sections(formatter, sections)
        _write_options(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _errors_as_json():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _errors_as_json():
            try:
                return super().invoke(ctx)
            except SettingsError as error:
                if not error.missing_hold:
                    raise
                from keep_gpu.machine.directory import where_it_is

                raise where_it_is(error) from None


@contextmanager
def _errors_as_json() -> Iterator[None]:
    """With `--json`, a script gets one object on stdout whatever happens."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message"):  # typer's own, raised before it has read any option
            ours = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv
            if "--json" in ours:
                output.print_json(
                    {"error": output.error_record(SettingsError(error.format_message()))}
                )
        elif output.owes_json() and not isinstance(error, typer.Exit):
            output.print_json({"error": output.error_record(console.as_our_error(error))})
        raise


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
