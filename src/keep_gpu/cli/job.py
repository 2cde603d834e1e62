"""Run a job from the command line, and deliver its report."""

from pathlib import Path

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.flags import Flags
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.jobs.report import ReportFile
from keep_gpu.jobs.run import SIGNALS, Job, Run
from keep_gpu.settings import checked
from keep_gpu.system import signals
from keep_gpu.units import parse_seconds

NOT_FOR_JOBS = {"for", "yield-to"}
KILL_AFTER = "10s"

_WITH_HOLD = {"wait", "wait-timeout", "target"}


def run_job(
    flags: Flags,
    argv: list[str],
    hold: str | None = None,
    timeout: str | None = None,
    kill_after: str = KILL_AFTER,
    report: str | None = None,
) -> None:
    if hold is not None and (surplus := sorted(flags.typed.keys() - _WITH_HOLD)):
        raise SettingsError(f"--{surplus[0]} does not go with --hold, which has its own settings")
    values = {"target": 0} | flags.gather()
    job = Job(
        tuple(argv),
        config.settings_from(values),
        hold,
        timeout=None if timeout is None else checked("--timeout", parse_seconds, timeout),
        kill_after=checked("--kill-after", parse_seconds, kill_after),
        gpus_given="gpus" in values,
    )
    file = None if report is None else ReportFile(Path(report))
    output.hide_state_changes()
    signals.catch(*SIGNALS)
    run = Run(job, signals.wait, signals.wake)
    try:
        run.execute()
    except KeepGPUError as error:
        output.say(output.complaint(error))
    if file:
        try:
            file.write(run.report)
        except OSError as error:
            run.report.notes.append(f"could not write {file.path}: {error.strerror}")
    signals.let_go()  # only a reader that has stopped reading can keep us now
    output.say("\n" * (not run.drain()) + f"keep-gpu: {run.report}")
    raise SystemExit(run.report.exit_code or 0)
