"""`keep-gpu stop`"""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import JobId, Json, complete_name, name_or_job_id
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.machine import holds, snapshot
from keep_gpu.machine.holds import StopResult
from keep_gpu.status import HoldStatus, Phase, State
from keep_gpu.system.console import complain

_SENTENCES = {
    StopResult.STOPPED: "Stopped {}.",
    StopResult.DRAINING: "{} is lent. It is draining, and will end when the work on it does.",
    StopResult.LEFT_RUNNING: "Left the job {} running; stop it by name to cancel it.",
}


def command(
    name: Annotated[
        str | None,
        typer.Argument(help="NAME, or for root USER/NAME.", autocompletion=complete_name),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Stop all your holds, but no job that is running.")
    ] = False,
    reason: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Why, for the owner's log, notification and history."),
    ] = None,
    as_json: Json = False,
    job_id: JobId = None,
) -> None:
    """End a hold or cancel a job, and return once its memory is free."""
    name = name_or_job_id(name, job_id)
    if everything == (name is not None):
        raise SettingsError("give either a hold's name or --all")
    results: list[tuple[HoldStatus, StopResult | KeepGPUError]] = []
    if name is None:
        results += holds.stop_own(reason)
    else:
        hold = holds.find(name)
        results.append((hold.status, hold.stop(reason)))
    if not results:
        output.say("You have no holds.")
    report: dict[str, Any] = {each.name.lower(): [] for each in StopResult}
    for status, result in results:
        if isinstance(result, KeepGPUError):
            complain(result)
            report["error"] = output.error_record(result)
        else:
            output.say(_SENTENCES[result].format(status.label))
            if as_json:
                report[result.name.lower()].append(asdict(_afterwards(status, result)))
    if as_json:
        output.print_json(report)
    raise SystemExit(report["error"]["exit_code"] if "error" in report else 0)


def _afterwards(status: HoldStatus, result: StopResult) -> HoldStatus:
    status = snapshot.latest(status)
    if result is not StopResult.STOPPED:
        return status
    gpus = (
        replace(gpu, state=State.RELEASED, reason="stopped", held_bytes=0, own_utilization=0.0)
        for gpu in status.gpus
    )
    return replace(status, phase=Phase.ENDED, gpus=tuple(gpus))
