"""`keep-gpu stop`"""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import JobId, Json, complete_name, name_or_job_id
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.machine import directory, holds, snapshot
from keep_gpu.machine.directory import where_it_is
from keep_gpu.machine.ipc.protocol import Stop, StopResult
from keep_gpu.parsers import checked
from keep_gpu.status import HoldStatus, Phase, State
from keep_gpu.system.console import complain
from keep_gpu.system.text import is_pattern, plural
from keep_gpu.units import format_duration, parse_duration

_SENTENCES = {
    StopResult.STOPPED: "Stopped {}.",
    StopResult.DRAINING: "{} is lent, and ends when the work on it does.",
    StopResult.LEFT_RUNNING: "Left the job {} running; stop it by name to cancel it.",
}
_WAY_BACK = "To run what is left: keep-gpu rerun --unfinished"


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="Names, or patterns such as 'lr*'. For root, also USER/NAME.",
            autocompletion=complete_name,
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Stop all your holds, but no job that is running.")
    ] = False,
    when_done: Annotated[
        bool, typer.Option("--when-done", help="End a hold only once its last job has.")
    ] = False,
    delay: Annotated[
        str | None,
        typer.Option("--in", metavar="TIME", help="Tell the owner now, and end the hold then."),
    ] = None,
    reason: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Why, for the owner's log, notification and history."),
    ] = None,
    as_json: Json = False,
    job_id: JobId = None,
) -> None:
    """End a hold or cancel a job, and return once its memory is free."""
    names = names or []
    if name_or_job_id(" ".join(names) or None, job_id) and job_id:
        names = [job_id]
    if everything == bool(names):
        raise SettingsError("say what to stop: give a name, or --all")
    if when_done and delay is not None:
        raise SettingsError("give either --in or --when-done")
    seconds = None if delay is None else checked("--in", parse_duration, delay)
    one_name = len(names) == 1 and not is_pattern(names[0])  # then its failure is the command's
    missing: list[SettingsError] = []
    if one_name:
        found = [directory.find(names[0])]
    elif names:
        found, missing = directory.find_each(names)
    else:
        found = [hold for hold in directory.find_all() if hold.is_own]
    request = Stop(reason, bool(names) or when_done or bool(seconds), when_done, seconds)
    if request.is_for_later and not one_name:
        if jobs := sum(hold.seen.for_job for hold in found):
            output.say(f"Left {plural(jobs, 'job')} alone: this is for holds.")
        found = [hold for hold in found if not hold.seen.for_job]
    results: list[tuple[HoldStatus, StopResult | KeepGPUError]]
    if one_name and not request.is_for_later:
        results = [(found[0].seen, found[0].stop(request))]
    else:
        results = holds.stop_each(found, request)
    if everything and not results:
        output.say("You have no holds.")
    report: dict[str, Any] = {each.value: [] for each in StopResult}
    for error in map(where_it_is, missing):
        complain(error)
        report["error"] = output.error_record(error)
    listed = snapshot.latest_of([status for status, _ in results]) if as_json else []
    for place, (status, result) in enumerate(results):
        if isinstance(result, KeepGPUError):
            complain(result)
            report["error"] = output.error_record(result)
            continue
        output.say(_sentence(status, result, request))
        if as_json:
            report[result.value].append(asdict(_afterwards(listed[place], result)))
    left = sum(each.for_job and each.phase is Phase.QUEUED for each, _ in results)
    if everything and left:
        output.say(f"That leaves {plural(left, 'job')} not run. {_WAY_BACK}")
    if as_json:
        output.print_json(report)
    raise SystemExit(report["error"]["exit_code"] if "error" in report else 0)


def _sentence(hold: HoldStatus, result: StopResult, request: Stop) -> str:
    if result is StopResult.SCHEDULED:
        seconds = request.in_seconds or 0
        return f"{hold.label} ends within {format_duration(seconds)}. Its owner has been told."
    if request.when_done and result is StopResult.DRAINING:
        return f"{hold.label} will end once its jobs have."
    text = _SENTENCES[result].format(hold.label)
    if waiting := hold.waiting_jobs:
        text += f"\nThat leaves {plural(waiting, 'waiting job')}. {_WAY_BACK}"
    return text


def _afterwards(status: HoldStatus, result: StopResult) -> HoldStatus:
    if result is not StopResult.STOPPED:
        return status
    gpus = (
        replace(gpu, state=State.RELEASED, reason="stopped", held_bytes=0, own_utilization=0.0)
        for gpu in status.gpus
    )
    return replace(status, phase=Phase.ENDED, gpus=tuple(gpus))
