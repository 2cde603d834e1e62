"""`keep-gpu service`"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import framework, output
from keep_gpu.cli.flags import Flags, hold_options
from keep_gpu.cli.server_commands import AllowHost, Host, LedgerFile, Port, load_server
from keep_gpu.errors import SettingsError
from keep_gpu.options import checked, parse_name
from keep_gpu.service import install as installer
from keep_gpu.service import supervisor
from keep_gpu.service.install import DEFAULT_NAME, SERVE_NAME, Service, serve_unit_text, unit_text
from keep_gpu.system import signals
from keep_gpu.web.serve_settings import Address, ServeSettings

service_command = typer.Typer(
    help="Run a hold, or the page, as a systemd service.", no_args_is_help=True
)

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
Serve = Annotated[
    bool, typer.Option("--serve", help="The service is a read-only `keep-gpu serve`, not a hold.")
]


@service_command.callback()
def _any(context: typer.Context) -> None:
    if context.invoked_subcommand != "run":
        signals.interrupt()


def _service(name: object, system: bool | None, run_as: str | None = None) -> Service:
    service = Service(str(name or DEFAULT_NAME), os.geteuid() == 0 if system is None else system)
    if run_as and not service.system:
        raise SettingsError("--run-as is for a --system service; a user service runs as you")
    return service


def _user(service: Service, run_as: str | None) -> str | None:
    return installer.login(installer.account(run_as)) if service.system else None


def _server(
    flags: Flags,
    system: bool | None,
    run_as: str | None,
    host: str | None,
    port: str | None,
    ledger: str | None,
    allow_host: list[str] | None,
) -> tuple[Service, ServeSettings, str]:
    """The service that runs `serve`, its settings and its unit."""
    for option in sorted(flags.typed.keys() - {"simulate"}) or (["config"] if flags.file else []):
        raise SettingsError(f"--{option} is for a hold, and --serve holds nothing")
    service = replace(_service(SERVE_NAME, system, run_as), serves=True)
    simulate = config.settings_from(config.check_flags(flags.typed)).simulate
    # Its output is a log, where no token belongs, and its holds would end with the unit.
    settings = ServeSettings.parse(
        host, port, ledger, allow_host, read_only=True, simulate=simulate, system=service.system
    )
    if not settings.port:
        raise SettingsError("--port: a service needs a fixed port, and not 0")
    user = _user(service, run_as)
    return service, settings, serve_unit_text(service, user, settings.to_flags(), settings.ledger)


def _refuse_without_serve(*options: object) -> None:
    if any(options):
        raise SettingsError("--host, --port, --ledger and --allow-host go with --serve")


@service_command.command(cls=framework.Command)
@hold_options(without={"wait"})
def install(
    flags: Flags,
    system: System = None,
    run_as: RunAs = None,
    serve: Serve = False,
    host: Host = None,
    port: Port = None,
    ledger: LedgerFile = None,
    allow_host: AllowHost = None,
) -> None:
    """Write the unit and its config, then enable and start it."""
    if serve:
        service, settings, unit = _server(flags, system, run_as, host, port, ledger, allow_host)
        load_server()  # or the unit would fail again and again
        installer.install_server(service, unit, settings.ledger)
        page = Address(settings.host, settings.port).public
        output.say(
            f"Started {service.unit_name}. It serves {page}, and records to {settings.ledger}."
        )
    else:
        _refuse_without_serve(host, port, ledger, allow_host)
        values = flags.gather()
        service = _service(values.get("name"), system, run_as)
        installer.install(service, values, run_as)
        output.say(f"Started {service.unit_name}. Its settings are in {service.config_path}.")
    if not service.system and not installer.lingers():
        output.say(
            "Lingering is off, so it stops when you log out and does not start at boot. "
            "To change that: loginctl enable-linger"
        )


@service_command.command("print", cls=framework.Command)
@hold_options(without={"wait"})
def print_unit(
    flags: Flags,
    system: System = None,
    run_as: RunAs = None,
    serve: Serve = False,
    host: Host = None,
    port: Port = None,
    ledger: LedgerFile = None,
    allow_host: AllowHost = None,
) -> None:
    """Print the unit that install would write, and change nothing."""
    if serve:
        _, _, unit = _server(flags, system, run_as, host, port, ledger, allow_host)
    else:
        _refuse_without_serve(host, port, ledger, allow_host)
        service = _service(flags.gather().get("name"), system, run_as)
        unit = unit_text(service, _user(service, run_as))
    output.show(unit, end="")


@service_command.command()
def uninstall(
    name: Annotated[str, typer.Option(help="The name given at install.")] = DEFAULT_NAME,
    system: System = None,
    serve: Serve = False,
) -> None:
    """Stop the service, and remove what install wrote."""
    if serve and name != DEFAULT_NAME:
        raise SettingsError("give either --name or --serve")
    service = _service(SERVE_NAME if serve else checked("--name", parse_name, name), system)
    for path in installer.uninstall(replace(service, serves=serve)):
        output.say(f"Removed {path}.")
    if serve:
        output.say("The ledger is kept, and `keep-gpu usage` still reads it.")


@service_command.command(cls=framework.Command)
@hold_options(without={"wait"})
def run(flags: Flags) -> None:
    """What the unit runs: a hold that waits for its GPUs and reports to systemd."""
    with suppress(signals.Interrupted):
        signals.interrupt()
        supervisor.serve(installer.settings_for_service(flags.gather()))
