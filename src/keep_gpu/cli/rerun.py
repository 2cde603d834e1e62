"""`keep-gpu rerun`"""

from typing import Annotated, Any

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Json, Names, flag
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.parsers import checked
from keep_gpu.reports.history import Stored
from keep_gpu.sweeps import rerun
from keep_gpu.system.console import complain
from keep_gpu.system.text import plural, printable
from keep_gpu.units import parse_duration


def command(
    names: Names = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Those that failed, ran out of memory or timed out.")
    ] = False,
    unfinished: Annotated[
        bool,
        typer.Option("--unfinished", help="Those that were lost, not run, or ended by a shutdown."),
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only this far back. Default: 7d.")
    ] = None,
    hold: Annotated[str | None, flag("hold", "Run them on this hold.")] = None,
    count: Annotated[str | None, flag("count", "Give each N GPUs.")] = None,
    need: Annotated[str | None, flag("need")] = None,
    timeout: Annotated[str | None, flag("timeout")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    as_json: Json = False,
) -> None:
    """Queue past jobs again, each as it was last submitted under its name.

    A job goes back to its hold if that is there, and else waits for the machine.
    """
    if not (names or failed or unfinished):
        raise SettingsError("say which jobs: give their names, --failed or --unfinished")
    typed = {"hold": hold, "count": count, "need": need, "timeout": timeout}
    changes = {key: config.parse_flag(key, value) for key, value in typed.items() if value}
    seconds = None if since is None else checked("--since", parse_duration, since)
    notify = config.settings_from(config.gather({})).notify
    report: dict[str, Any] = {"jobs": []}
    for past in rerun.select(names or (), failed, unfinished, seconds):
        try:
            if queued := _queue(past, changes, notify, dry_run):
                report["jobs"].append(queued)
                where = f"on {queued['hold']}" if queued["hold"] else "for the machine"
                if not as_json:
                    output.show(printable(f"{queued['name']} {where}: {queued['command']}"))
        except KeepGPUError as error:  # one that is refused does not keep the others back
            error.args = (f"{past.record.name}: {error}",)
            complain(error)
            report.setdefault("error", output.error_record(error))
    if jobs := len(report["jobs"]):
        output.say(f"{'It would queue' if dry_run else 'Queued'} {plural(jobs, 'job')}.")
    elif "error" not in report:
        output.say("There is nothing to run again.")
    if as_json:
        output.print_json(report)
    raise SystemExit(report["error"]["exit_code"] if "error" in report else 0)


def _queue(
    past: Stored, changes: dict[str, Any], notify: str | None, dry_run: bool
) -> dict[str, object] | None:
    if reason := rerun.why_not_now(past):
        output.say(f"{past.record.name} is left alone, as {reason}.")
        return None
    job = rerun.plan(past, changes, notify)
    if not dry_run:
        rerun.submit_again(past, job)
    return {"name": job.name, "hold": job.hold, "command": job.command}
