"""`keep-gpu run`"""

from pathlib import Path
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, hold_options
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.jobs.report import ReportFile
from keep_gpu.jobs.run import Job, Run
from keep_gpu.parsers import checked
from keep_gpu.system import signals
from keep_gpu.system.console import complain
from keep_gpu.units import parse_seconds

_WITH_HOLD = {"wait", "wait-timeout", "target"}


@hold_options(without={"for", "yield-to"})
def command(
    flags: Flags,
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    hold: Annotated[
        str | None, typer.Option(metavar="NAME", help="Borrow the GPUs of one of your holds.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="End the job after this long (exit 124).")
    ] = None,
    kill_after: Annotated[
        str, typer.Option(metavar="TIME", help="From TERM to KILL, when ending the job.")
    ] = "10s",
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the report here, as JSON.")
    ] = None,
) -> None:
    """Get GPUs, hand them to a command, and report what it used.

    It takes one GPU unless told otherwise, and runs no batches unless --target is given.
    """
    if hold is not None and (surplus := sorted(flags.typed.keys() - _WITH_HOLD)):
        raise SettingsError(f"--{surplus[0]} does not go with --hold, which has its own settings")
    try:
        signals.interrupt()
        values = {"target": 0} | flags.gather()
        job = Job(
            tuple(argv),
            config.settings_from(values),
            hold,
            timeout=None if timeout is None else checked("--timeout", parse_seconds, timeout),
            kill_after=checked("--kill-after", parse_seconds, kill_after),
            gpus_given="gpus" in values,
        )
        exit_code = _run(job, None if report is None else ReportFile(Path(report)))
    except signals.Interrupted as signal:
        exit_code = signal.exit_code
    raise SystemExit(exit_code)


def _run(job: Job, file: ReportFile | None) -> int:
    run = Run(job)
    try:
        run.execute()
    except KeepGPUError as error:
        complain(error)
    if file:
        file.deliver(run.report)
    if not run.drain():
        output.say("")  # the job's last line has no end
    output.say(f"keep-gpu: {run.report}")
    return run.report.exit_code or 0
