"""The commands, put together for typer."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from keep_gpu import __version__
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, WithDebug, hold_options
from keep_gpu.errors import SettingsError
from keep_gpu.system import signals

# Each has a module, whose `command` is a function, or a Typer with commands of its own.
COMMANDS = (
    "start",
    "wait",
    "shell",
    "env",
    "run",
    "logs",
    "history",
    "status",
    "stop",
    "extend",
    "list-gpus",
    "serve",
    "usage",
    "doctor",
    "service",
    "ray",
    "runpod",
)
# A signal is a way to end these, with an exit code of their own. The others are just interrupted.
_ENDED_BY_SIGNALS = {"start", "run", "service"}


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _build(sys.argv[1:])(sys.argv[1:], prog_name="keep-gpu")


def _print_version(wanted: bool) -> None:
    if wanted:
        output.show(f"keep-gpu {__version__}")
        raise typer.Exit


@hold_options()
def _root(
    context: typer.Context,
    flags: Flags,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Hold GPUs politely, and hand them to your job.

    Without a command, hold in the foreground until Ctrl-C: keep-gpu --vram 20GiB --gpus 0,1
    """
    command = context.invoked_subcommand
    if command is None:
        from keep_gpu.cli.hold import hold

        hold(flags)
    elif flags.typed or flags.file:
        option = next(iter(flags.typed), "config")
        raise SettingsError(f"options go after the command: keep-gpu {command} --{option} ...")
    elif command not in _ENDED_BY_SIGNALS:
        signals.interrupt()


def _build(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=WithDebug,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in _needed(arguments):
        command = import_module(f"keep_gpu.cli.{name.replace('-', '_')}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # Whatever follows the job's program belongs to the job.
            app.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _needed(arguments: list[str]) -> tuple[str, ...]:
    """The commands to load. Loading them all would slow every one."""
    if "_KEEP_GPU_COMPLETE" in os.environ:
        return COMMANDS
    if arguments and arguments[0] in COMMANDS:
        return (arguments[0],)
    mistyped = bool(arguments) and not arguments[0].startswith("-")
    return COMMANDS if mistyped or {*arguments} & {"-h", "--help", *COMMANDS} else ()
