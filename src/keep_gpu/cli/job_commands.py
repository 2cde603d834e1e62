"""`run` and `rerun`"""

from typing import Annotated, Any

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.flags import Flags, Json, Names, flag, hold_options
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.jobs.intake import job_settings, new_job
from keep_gpu.machine import registration
from keep_gpu.options import checked
from keep_gpu.storage.job import Job
from keep_gpu.storage.report import JobReport, ReportFile
from keep_gpu.sweeps import rerun, submission
from keep_gpu.system import signals
from keep_gpu.system.console import complain
from keep_gpu.system.text import plural, printable
from keep_gpu.units import parse_duration


@hold_options(without={"for", "yield-to", "idle-timeout", "give-way"}, for_job=True)
def run_command(
    flags: Flags,
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    detach: Annotated[
        bool, typer.Option("--detach", help="Queue it in the background, with its output in a log.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a command on GPUs, and report what it used.

    It takes one GPU unless told otherwise. With --hold, it borrows from a hold of yours.
    """
    if as_json and not detach:
        raise SettingsError("--json goes with --detach; for the report as JSON, give --report -")
    if report := flags.typed.get("report"):
        report = flags.typed["report"] = ReportFile(str(report)).check()
    try:
        signals.interrupt()
        job = new_job(tuple(argv), job_settings(flags.gather(), flags.typed, queues=detach))
        if detach:
            return _submit(job, as_json)
        from keep_gpu.jobs.run import Run  # a submission has no use for all that this loads

        registration.check_not_in_spool(job.name)
        run = Run(job)
    except signals.Interrupted as signal:
        if report:
            cancelled = JobReport(outcome="cancelled", exit_code=signal.exit_code)
            ReportFile(str(report)).deliver_unless_a_stream(cancelled)
        raise SystemExit(signal.exit_code) from None
    try:
        run.execute()
        raise SystemExit(run.conclude())
    except signals.Interrupted as signal:
        raise SystemExit(signal.exit_code) from None


def _submit(job: Job, as_json: bool) -> None:
    accepted = submission.submit(job)
    for warning in submission.lost_inputs(job.argv):
        output.say(f"keep-gpu: warning: {warning}")
    output.announce(accepted.status, accepted.summary, as_json)


def rerun_command(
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

    Only a command's latest attempt counts, unless you name a job in full.
    A job goes back to its hold if that is there, and else waits for the machine.
    """
    if not (names or failed or unfinished):
        raise SettingsError("say which jobs: give their names, --failed or --unfinished")
    typed = {"hold": hold, "count": count, "need": need, "timeout": timeout}
    changes = {key: config.parse_flag(key, value) for key, value in typed.items() if value}
    seconds = None if since is None else checked("--since", parse_duration, since)
    notify = config.settings_from(config.gather({})).notify
    report: dict[str, Any] = {"jobs": [], "passed_over": []}
    with rerun.claimed(names or (), failed, unfinished, seconds) as candidates:
        for past, reason in candidates:
            name = past.record.name
            if reason:
                output.say(f"{name} is passed over, as {reason}.")
                report["passed_over"].append({"name": name, "reason": reason})
                continue
            try:
                job = rerun.plan(past, changes, notify)
                if not dry_run:
                    rerun.submit_again(past, job)
            except KeepGPUError as error:  # one that is refused does not keep the others back
                error.args = (f"{name}: {error}",)
                complain(error)
                report.setdefault("error", output.error_record(error))
                continue
            report["jobs"].append({"name": name, "hold": job.hold, "command": job.command})
            if not as_json:
                where = f"on {job.hold}" if job.hold else "for the machine"
                output.show(printable(f"{name} {where}: {job.command}"))
    if jobs := len(report["jobs"]):
        output.say(f"{'It would queue' if dry_run else 'Queued'} {plural(jobs, 'job')}.")
    elif "error" not in report:
        output.say("There is nothing to run again.")
    if as_json:
        output.print_json(report)
    raise SystemExit(report["error"]["exit_code"] if "error" in report else 0)
