"""`keep-gpu ray`. Ray is optional and slow to import, so each command loads it for itself."""

import os
import time
from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import framework, output, table
from keep_gpu.cli.flags import Flags, Json, hold_options
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError
from keep_gpu.machine import limits
from keep_gpu.ray import require_ray
from keep_gpu.ray.ray_records import STRATEGIES, RayHoldStatus, Shape
from keep_gpu.system import signals
from keep_gpu.units import format_duration, parse_time

ray_command = typer.Typer(
    help="Hold GPUs across the machines of a Ray cluster.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_ONE_MACHINE_ONLY = ("gpus", "notify", "simulate", "idle-timeout", "give-way")
_COLUMNS = [
    Column("NAME", least=18),
    Column("USER", least=14, importance=3),
    Column("LEFT"),
    Column("BUNDLE", importance=1),
    Column("NODE", least=14),
    Column("STATE"),
    Column("HELD", importance=2),
    Column("WHY", least=14, wraps=True),
]

_Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The cluster's head. Default: RAY_ADDRESS, or the cluster on this machine.",
    ),
]


def _connect(address: str | None) -> None:
    require_ray()
    # Under `uv run`, Ray would upload the current folder and start our actors in its project.
    # They need none of it. Ray reads this as it is imported.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    try:
        os.getcwd()
    except FileNotFoundError:  # Ray cannot join from a folder that has been deleted
        os.chdir("/")
    from keep_gpu.ray.cluster import connect

    connect(address, dedicated=True)
    signals.interrupt()  # Ray has just taken SIGTERM for itself


@ray_command.command(cls=framework.Command)
@hold_options(without=("count", *_ONE_MACHINE_ONLY))
def hold(
    flags: Flags,
    count: Annotated[
        str | None, typer.Option(metavar="N", help="GPUs to hold, on any nodes. Default: 1.")
    ] = None,
    cpus_per_gpu: Annotated[
        str, typer.Option(metavar="N", help="CPUs to reserve beside each GPU.")
    ] = "1",
    cpu_bundles: Annotated[
        str, typer.Option(metavar="N", help="Further bundles, of one CPU and no GPU.")
    ] = "0",
    strategy: Annotated[
        str, typer.Option(metavar="|".join(STRATEGIES), help="How bundles are laid on nodes.")
    ] = "pack",
    address: _Address = None,
) -> None:
    """Hold GPUs, all or nothing. Returns once they are held, and the hold lives on."""
    typed = Flags(flags.typed | {"count": count}, flags.file).typed
    values = config.gather(typed, flags.file, use_default_file=False)  # that is for one machine
    for key in _ONE_MACHINE_ONLY:
        if key in values:
            raise SettingsError(
                f"{key!r} does not apply on Ray; take it out of the config file or unset "
                f"KEEP_GPU_{key.upper().replace('-', '_')}"
            )
    settings = limits.current().applied_to(config.settings_from(values))
    shape = Shape.parse(settings.count or 1, cpus_per_gpu, cpu_bundles, strategy)
    _connect(address)
    from keep_gpu.ray.ray_hold import obtain

    try:
        held = obtain(shape, settings)
    except KeyboardInterrupt:
        output.say("Cancelled; nothing is held.")
        raise
    duration = settings.duration
    until = f"for {format_duration(duration)}" if duration else "until it is stopped"
    output.say(f"{held.name} holds {held.reason} {until}.")
    output.say(f"End it with: keep-gpu ray stop {held.name}")
    output.show(held.name)


@ray_command.command()
def status(
    name: Annotated[str | None, typer.Argument(help="Only this hold.")] = None,
    as_json: Json = False,
    address: _Address = None,
) -> None:
    """List the cluster's holds."""
    _connect(address)
    from keep_gpu.ray.ray_hold import attach, statuses

    holds = statuses() if name is None else [attach(name).status()]
    if as_json:
        output.print_json({"holds": [asdict(each) for each in holds]})
    elif holds:
        output.show(table.render(_COLUMNS, [row for each in holds for row in _rows(each)]))
    else:
        output.say("No holds on this cluster.")


@ray_command.command()
def stop(
    name: Annotated[str, typer.Argument(help="The hold's name.")], address: _Address = None
) -> None:
    """End a hold and any work in its slots, and return once its memory is free."""
    _connect(address)
    from keep_gpu.ray.ray_hold import attach

    attach(name).stop()
    output.say(f"Stopped {name}.")


def _rows(hold: RayHoldStatus) -> list[list[str]]:
    """One row for the hold as a whole, then one for each GPU that has been placed."""
    left = format_duration(parse_time(hold.expires_at) - time.time()) if hold.expires_at else "-"
    rows = [[hold.name, hold.user or output.UNKNOWN, left, "", "", hold.state, "", hold.reason]]
    for gpu in hold.gpus if hold.state != "pending" else ():
        where = [str(gpu.bundle), gpu.node or output.UNKNOWN]
        rows.append(["", "", "", *where, gpu.state, output.size(gpu.held_bytes), gpu.reason])
    if hold.note:
        rows.append([""] * 7 + [f"note: {hold.note}"])
    return rows
