"""`keep-gpu run`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, Json, hold_options
from keep_gpu.errors import SettingsError
from keep_gpu.jobs.checks import job_settings, new_job
from keep_gpu.machine import registration
from keep_gpu.reports.job import Job
from keep_gpu.reports.report import JobReport
from keep_gpu.reports.report_file import ReportFile
from keep_gpu.sweeps import submission
from keep_gpu.system import signals


@hold_options(without={"for", "yield-to", "idle-timeout"}, for_job=True)
def command(
    flags: Flags,
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Queue it in the background, with its output in a log."),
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
