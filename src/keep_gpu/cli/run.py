"""`keep-gpu run`"""

from typing import Annotated

import typer

from keep_gpu.cli import start
from keep_gpu.cli.options import Flags, Json, Mask, complete_name, hold_options, masks_by_uuid
from keep_gpu.errors import SettingsError
from keep_gpu.jobs import background
from keep_gpu.jobs.job import HOLD_VARIABLE, Job, job_settings
from keep_gpu.jobs.report_file import ReportFile
from keep_gpu.jobs.run import Run
from keep_gpu.parsers import checked
from keep_gpu.reports.report import JobReport
from keep_gpu.system import signals
from keep_gpu.units import parse_seconds


@hold_options(without={"for", "yield-to", "idle-timeout"})
def command(
    flags: Flags,
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    hold: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            envvar=HOLD_VARIABLE,
            autocompletion=complete_name,
            help="Borrow from this hold of yours: all its GPUs, or --count or --gpus of them.",
        ),
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Queue it in the background, with its output in a log."),
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="End the job after this long (exit 124).")
    ] = None,
    kill_after: Annotated[
        str, typer.Option(metavar="TIME", help="From TERM to KILL, when ending the job.")
    ] = "10s",
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also write the report here, as JSON; - is stdout."),
    ] = None,
    mask: Mask = "numbers",
    as_json: Json = False,
) -> None:
    """Get GPUs, hand them to a command, and report what it used.

    It takes one GPU unless told otherwise, and runs no batches unless --target is given.
    """
    if as_json and not detach:
        raise SettingsError("--json goes with --detach; for the report as JSON, give --report -")
    file = None if report is None else ReportFile(report)
    try:
        signals.interrupt()
        job = Job(
            argv=tuple(argv),
            settings=job_settings(flags.gather(), flags.typed, hold, queues=detach),
            hold=hold or None,
            timeout=None if timeout is None else checked("--timeout", parse_seconds, timeout),
            kill_after=checked("--kill-after", parse_seconds, kill_after),
            mask_by_uuid=masks_by_uuid(mask),
        )
        if detach:
            start.announce(background.start(job, file), "Follow it with: keep-gpu logs -f", as_json)
            return
        run = Run(job)
    except signals.Interrupted as signal:
        if file:
            file.deliver_unless_a_stream(JobReport(outcome="cancelled", exit_code=signal.exit_code))
        raise SystemExit(signal.exit_code) from None
    try:
        run.execute()
        raise SystemExit(run.conclude(file))
    except signals.Interrupted as signal:
        raise SystemExit(signal.exit_code) from None
