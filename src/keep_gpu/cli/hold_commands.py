"""`start`, `wait`, `extend`, `resize` and `stop`"""

import math
import time
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.flags import (
    Flags,
    Hosts,
    JobId,
    Json,
    complete_name,
    complete_past_name,
    flag,
    hold_options,
    name_or_job_id,
)
from keep_gpu.errors import CancelledError, KeepGPUError, SettingsError
from keep_gpu.hold import background
from keep_gpu.machine import directory, handle, snapshot
from keep_gpu.machine.outlook import Outlook
from keep_gpu.machine.requests import Stop, Stopped, StopResult
from keep_gpu.machine.resize_client import resize
from keep_gpu.options import checked
from keep_gpu.status import HoldStatus, Phase, State, how_it_ended
from keep_gpu.storage import outcomes
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.system import signals
from keep_gpu.system.console import complain
from keep_gpu.system.text import is_pattern, plural
from keep_gpu.units import format_duration, parse_duration, parse_seconds, parse_time


@hold_options()
def start_command(flags: Flags, hosts: Hosts = None, as_json: Json = False) -> None:
    """Hold GPUs in the background.

    It takes one GPU unless told otherwise, and returns once the memory is held or, with --wait,
    once the request is queued. With --hosts, it returns once one of those machines has granted it.
    """
    if hosts is not None:
        from keep_gpu.cli import ssh_commands

        ssh_commands.start(hosts, config.one_gpu_unless_told(flags.gather()), as_json)
        return
    try:
        signals.interrupt()
        values = config.one_gpu_unless_told(flags.gather())
        started = background.start(config.settings_from(values))
    except signals.Interrupted as signal:
        raise CancelledError("cancelled; nothing is held", signal.exit_code) from None
    name = started.status.name
    hint = f"Work in it with `keep-gpu shell {name}`. End it with `keep-gpu stop {name}`."
    if not started.status.held_since:
        hint = f"`keep-gpu wait {name}` returns when it has its GPUs."
    output.announce(started.status, f"{started.summary.rstrip('.')}.\n{hint}", as_json)


def wait_command(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...",
            help="Holds and jobs, or patterns such as 'lr*'.",
            autocompletion=complete_past_name,
        ),
    ],
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long (exit 75).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Wait until holds have their GPUs, and jobs have ended.

    A job gives its exit code, even long afterwards. Of several, the first that is not 0 counts.
    """
    seconds = math.inf if timeout is None else checked("--timeout", parse_seconds, timeout)
    deadline, results = time.monotonic() + seconds, []
    found, missing = directory.find_each(names, past=True)
    if missing:
        raise missing[0]
    for hold in found:
        if hold.other_host and (record := hold.record()) and record.kind == "job":
            output.say(handle.is_on(hold.name, hold.other_host))
        result = hold.wait(deadline)
        if isinstance(result, HoldStatus) and result.trouble:
            result = snapshot.latest(result)  # with the GPUs numbered as the reader counts
        results.append(result)
        output.say(_what_has_come(result))
    if as_json:
        listed = iter(
            snapshot.latest_of([each for each in results if isinstance(each, HoldStatus)])
        )
        records = [
            asdict(next(listed) if isinstance(each, HoldStatus) else each) for each in results
        ]
        just_one = len(records) == 1 and not any(map(is_pattern, names))
        output.print_json(records[0] if just_one else {"results": records})
    raise SystemExit(next(filter(None, map(_exit_code, results)), 0))


def _what_has_come(result: HoldStatus | HistoryRecord) -> str:
    if isinstance(result, HoldStatus):
        if result.trouble:
            return f"{result.label} got its GPUs, but {result.trouble}."
        return f"{result.label} has its GPUs."
    if result.kind == "hold":
        return f"{result.name} got its GPUs, but {how_it_ended(result.outcome, result.reason)}."
    return f"{result.name} {outcomes.as_clause(result)}"


def _exit_code(result: HoldStatus | HistoryRecord) -> int:
    """A job that was lost has no code of its own, and one that was cut off may have exited 0."""
    if isinstance(result, HoldStatus) or result.kind == "hold":
        return 0
    return result.exit_code or int(result.outcome != "completed")


def extend_command(
    name: Annotated[
        str, typer.Argument(help="NAME, or for root USER/NAME.", autocompletion=complete_name)
    ],
    by: Annotated[str, typer.Argument(metavar="TIME", help="Such as 2h or 90m.")],
    as_json: Json = False,
) -> None:
    """Add time to a hold. One without an expiry gets one."""
    seconds = parse_duration(by)
    hold = directory.find(name)
    label = hold.seen.label
    if expires_at := hold.extend(seconds).expires_at:
        left = format_duration(parse_time(expires_at) - time.time())
        output.say(f"{label} now ends in {left}, at {expires_at}.")
    else:
        output.say(f"{label} has no GPUs yet; {format_duration(seconds)} is added to its time.")
    if hold.seen.phase is Phase.DRAINING and hold.seen.waiting_jobs:
        output.say(
            "Its waiting jobs had moved to the machine's queue. To bring them back, stop them,\n"
            f"and then: keep-gpu rerun --hold {hold.name} NAME..."
        )
    if as_json:
        output.print_json(asdict(snapshot.latest(hold.seen)))


def resize_command(
    name: Annotated[
        str, typer.Argument(help="NAME, or for root USER/NAME.", autocompletion=complete_name)
    ],
    count: Annotated[str | None, flag("count", "Hold this many GPUs.")] = None,
    gpus: Annotated[str | None, flag("gpu_ids", "Hold these, or --count of these.")] = None,
    vram: Annotated[str | None, flag("vram_to_keep", "Memory per GPU.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Queue for more GPUs instead of failing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Give a hold more GPUs or fewer, or change its memory.

    Idle GPUs are given back first, and a lent one when its job has ended.
    """
    config.check_flags({"count": count, "gpus": gpus, "vram": vram})  # so that an error names it
    result = resize(directory.find(name), gpus, count, vram, wait)
    output.say(result.summary)
    for warning in result.warnings:
        output.say(f"keep-gpu: warning: {warning}")
    if as_json:
        output.print_json(asdict(result.hold))


def stop_command(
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
    request = Stop(reason, bool(names) or when_done or bool(seconds), when_done, seconds)
    if names:
        found, missing = directory.find_each(names)
    else:
        found, missing = [hold for hold in directory.find_all() if hold.is_own], []
    for absence in [] if request.is_for_later else missing.copy():
        if (name := absence.missing_hold) and directory.end_leftovers(name):
            output.say(f"Ended what {name} had left running.")
            missing.remove(absence)
    if one_name and missing:
        raise missing[0]
    if request.is_for_later and not one_name:
        if jobs := sum(hold.seen.for_job for hold in found):
            output.say(f"Left {plural(jobs, 'job')} alone: this is for holds.")
        found = [hold for hold in found if not hold.seen.for_job]
    results: list[tuple[HoldStatus, Stopped | KeepGPUError]]
    if one_name and found and not request.is_for_later:
        results = [(found[0].seen, found[0].stop(request))]
    else:
        results = handle.stop_each(found, request)
    if everything and not results:
        output.say("You have no holds.")
    report: dict[str, Any] = {each.value: [] for each in StopResult}
    errors = list(map(directory.where_it_is, missing))
    if not (one_name or request.is_for_later):
        unmatched = {error.missing_hold for error in missing}  # those have had their say
        matched = [each for each in names if each not in unmatched]
        errors += directory.unreached(matched, found) if matched or everything else []
    for error in errors:
        complain(error)
        report["error"] = output.error_record(error)
    listed = snapshot.latest_of([status for status, _ in results]) if as_json else []
    for place, (status, result) in enumerate(results):
        if isinstance(result, KeepGPUError):
            complain(result)
            report["error"] = output.error_record(result)
            continue
        output.say(_what_the_stop_did(status, result, request))
        if as_json:
            report[result.result.value].append(asdict(_afterwards(listed[place], result.result)))
    left = sum(each.for_job and each.phase is Phase.QUEUED for each, _ in results)
    if everything and left:
        output.say(*Outlook(jobs_unrun=left).of_jobs())
    if as_json:
        output.print_json(report)
    raise SystemExit(report["error"]["exit_code"] if "error" in report else 0)


def _what_the_stop_did(hold: HoldStatus, stopped: Stopped, request: Stop) -> str:
    if stopped.result is StopResult.SCHEDULED:
        seconds = request.in_seconds or 0
        return f"{hold.label} ends within {format_duration(seconds)}. Its owner has been told."
    if stopped.result is StopResult.LEFT_RUNNING:
        return f"Left the job {hold.label} running; stop it by name to cancel it."
    return stopped.outlook.words(hold.label, is_done=True)


def _afterwards(status: HoldStatus, result: StopResult) -> HoldStatus:
    if result is not StopResult.STOPPED:
        return status
    gpus = (
        replace(gpu, state=State.RELEASED, reason="stopped", held_bytes=0, own_utilization=0.0)
        for gpu in status.gpus
    )
    return replace(status, phase=Phase.ENDED, gpus=tuple(gpus))
