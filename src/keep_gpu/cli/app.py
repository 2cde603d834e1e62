"""The commands, put together for typer."""

import gc
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from keep_gpu import __version__
from keep_gpu.cli import framework, output
from keep_gpu.cli.flags import Flags, hold_options
from keep_gpu.errors import SettingsError
from keep_gpu.storage import spool
from keep_gpu.system import signals

# The commands by section of the help, each with its example, if any. Each is `NAME_command` in
# its module: a function, or a Typer with subcommands.
_SECTIONS: dict[str, dict[str, str | None]] = {
    "Hold GPUs": {
        "start": "--count 2 --vram 70GiB --wait --for 12h --name exp",
        "wait": "exp",
        "extend": "exp 2h",
        "resize": "exp --count 1",
        "stop": "exp",
    },
    "Work in a hold": {
        "shell": "exp",
        "env": "exp --format dotenv > exp.env",
        "run": "--hold exp --count 1 --detach --name lr1 -- python train.py",
        "logs": "-f lr1",
        "history": "'lr*' --failed",
        "rerun": "--unfinished",
        "clean": "--older-than 90d --dry-run",
    },
    "See the machine": {
        "status": "--watch",
        "list-gpus": "--json",
        "serve": "--port 8765",
        "usage": "--since 7d --by user",
        "limits": "--user alice",
        "doctor": "--gpus 0",
    },
    "Hold in other ways": {"service": None, "ray": None, "runpod": None, "mcp": None},
}
COMMANDS = {name: section for section, names in _SECTIONS.items() for name in names}
_MODULES = {
    name: module
    for module, names in {
        "cli.hold_commands": "start wait extend resize stop",
        "cli.shell_commands": "shell env",
        "cli.job_commands": "run rerun",
        "cli.history_commands": "history logs clean",
        "cli.status_commands": "status list-gpus",
        "cli.check_commands": "limits doctor",
        "cli.usage_commands": "usage",
        "cli.server_commands": "serve mcp",
        "cli.service_commands": "service",
        "ray.ray_commands": "ray",
        "runpod.runpod_commands": "runpod",
    }.items()
    for name in names.split()
}
# These commands handle signals and choose their own exit code. The others are just interrupted.
_ENDED_BY_SIGNALS = {"start", "run", "service"}


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app = _build(sys.argv[1:])
    gc.freeze()
    gc.enable()
    app(sys.argv[1:], prog_name="keep-gpu")


def _print_version(wanted: bool) -> None:
    if wanted:
        output.show(f"keep-gpu {__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    flags: Flags,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Hold GPUs politely, and lend them to your work.

    \b
      keep-gpu --vram 20GiB --gpus 0,1               hold until Ctrl-C
      keep-gpu start --count 2 --wait --name exp     queue, in the background
      keep-gpu shell exp                             work on those GPUs
      keep-gpu status                                who has what
    """
    command = context.invoked_subcommand
    if command is None:
        _revive_dispatcher()
        from keep_gpu.cli.bare_command import hold

        hold(flags)
    elif flags.typed or flags.file:
        option = next(iter(flags.typed), "config")
        raise SettingsError(f"options go after the command: keep-gpu {command} --{option} ...")
    else:
        _before_a_command(context)


def _before_a_command(context: typer.Context) -> None:
    _revive_dispatcher()
    if context.invoked_subcommand not in _ENDED_BY_SIGNALS:
        signals.interrupt()


def _revive_dispatcher() -> None:
    if spool.ids(*spool.Stage):  # otherwise every command would pay for the import
        from keep_gpu.machine import spool_access

        spool_access.revive()


def _build(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=framework.Root,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    if arguments and arguments[0] in COMMANDS:  # then the hold's many options need not be made
        app.callback()(_before_a_command)
    else:
        app.callback(invoke_without_command=True)(hold_options()(_root))
    for name in _needed(arguments):
        section = COMMANDS[name]
        module = import_module(f"keep_gpu.{_MODULES[name]}")
        command = getattr(module, f"{name.replace('-', '_')}_command")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=section)
            continue
        example = _SECTIONS[section][name]
        app.command(
            name,
            cls=framework.Command,
            rich_help_panel=section,
            epilog=example and f"\b\nExample:\n  keep-gpu {name} {example}",
            # Whatever follows the job's program belongs to the job.
            context_settings={"allow_interspersed_args": name != "run"},
        )(command)
    app.command("peer", hidden=True)(_peer)
    return app


def _peer() -> None:
    """What `--hosts` runs on each machine."""
    from keep_gpu.ssh import peer

    peer.serve()


def _needed(arguments: list[str]) -> Iterable[str]:
    """The commands to load. Loading them all would slow every one."""
    if "_KEEP_GPU_COMPLETE" in os.environ:
        return COMMANDS
    if arguments and arguments[0] in COMMANDS:
        return (arguments[0],)
    mistyped = bool(arguments) and not arguments[0].startswith("-") and arguments[0] != "peer"
    return COMMANDS if mistyped or {*arguments} & {"-h", "--help", *COMMANDS} else ()
