"""`keep-gpu stop`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.machine import holds
from keep_gpu.machine.holds import StopResult
from keep_gpu.system.console import complain

_SENTENCES = {
    StopResult.STOPPED: "Stopped {}.",
    StopResult.DRAINING: "{} is lent. It is draining, and will end when the work on it does.",
    StopResult.LEFT_RUNNING: "Left the job {} running; stop it by name to cancel it.",
}


def command(
    name: Annotated[str | None, typer.Argument(help="NAME, or for root USER/NAME.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Stop all your holds, but no job that is running.")
    ] = False,
    reason: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Why, for the owner's log, notification and history."),
    ] = None,
) -> None:
    """End a hold, and return once its memory is free."""
    if everything == (name is not None):
        raise SettingsError("give either a hold's name or --all")
    if name is None:
        _stop_all(reason)
    else:
        hold = holds.find(name)
        output.say(_SENTENCES[hold.stop(reason)].format(hold.status.label))


def _stop_all(reason: str | None) -> None:
    found, exit_code = False, 0
    for hold, result in holds.stop_own(reason):
        found = True
        if isinstance(result, KeepGPUError):
            complain(result)
            exit_code = result.exit_code
        else:
            output.say(_SENTENCES[result].format(hold.label))
    if not found:
        output.say("You have no holds.")
    raise SystemExit(exit_code)
