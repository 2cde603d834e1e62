"""`keep-gpu service`"""

import os
from contextlib import suppress
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, hold_options
from keep_gpu.errors import SettingsError
from keep_gpu.parsers import checked, parse_name
from keep_gpu.service import install as installer
from keep_gpu.service import supervisor
from keep_gpu.service.unit import DEFAULT_NAME, Service, unit_text
from keep_gpu.system import signals

command = typer.Typer(help="Hold GPUs as a systemd service.", no_args_is_help=True)

System = Annotated[
    bool | None,
    typer.Option(
        "--system/--user", help="Default: system for root, else user.", show_default=False
    ),
]
RunAs = Annotated[
    str | None,
    typer.Option(metavar="USER", help="Whose hold a system service is. Default: the sudo caller."),
]


@command.callback()
def _any(context: typer.Context) -> None:
    if context.invoked_subcommand != "run":
        signals.interrupt()


def _service(name: object, system: bool | None, run_as: str | None = None) -> Service:
    service = Service(str(name or DEFAULT_NAME), os.geteuid() == 0 if system is None else system)
    if run_as and not service.system:
        raise SettingsError("--run-as is for a --system service; a user service runs as you")
    return service


@command.command()
@hold_options(without={"wait"})
def install(flags: Flags, system: System = None, run_as: RunAs = None) -> None:
    """Write the unit and its config, then enable and start it."""
    values = flags.gather()
    service = _service(values.get("name"), system, run_as)
    installer.install(service, values, run_as)
    output.say(f"Started {service.unit_name}. Its settings are in {service.config_path}.")
    if not service.system and not installer.lingers():
        output.say(
            "Lingering is off, so it stops when you log out and does not start at boot. "
            "To change that: loginctl enable-linger"
        )


@command.command("print")
@hold_options(without={"wait"})
def print_unit(flags: Flags, system: System = None, run_as: RunAs = None) -> None:
    """Print the unit that install would write, and change nothing."""
    service = _service(flags.gather().get("name"), system, run_as)
    user = installer.login(installer.account(run_as)) if service.system else None
    output.show(unit_text(service, user), end="")


@command.command()
def uninstall(
    name: Annotated[str, typer.Option(help="The name given at install.")] = DEFAULT_NAME,
    system: System = None,
) -> None:
    """Stop the service, and remove what install wrote."""
    for path in installer.uninstall(_service(checked("--name", parse_name, name), system)):
        output.say(f"Removed {path}.")


@command.command()
@hold_options(without={"wait"})
def run(flags: Flags) -> None:
    """What the unit runs: a hold that waits for its GPUs and reports to systemd."""
    with suppress(signals.Interrupted):
        signals.interrupt()
        supervisor.serve(installer.settings_for_service(flags.gather()))
