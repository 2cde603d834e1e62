"""Run a job in a process of its own, which outlives its caller, with its output in a log."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.errors import HoldEndedError
from keep_gpu.hold.background import Started, detached, tell_parent
from keep_gpu.jobs.job import Job
from keep_gpu.jobs.report_file import ReportFile
from keep_gpu.jobs.run import Run
from keep_gpu.reports import history
from keep_gpu.status import HoldStatus
from keep_gpu.system import detach


@dataclass(frozen=True)
class _Task:
    job: Job
    report_file: ReportFile | None
    record_id: str

    @property
    def log(self) -> Path:
        return history.job_log(self.record_id)


def start(job: Job, report_file: ReportFile | None = None) -> Started:
    """Return once the job runs or has its place in line. If this raises, it has neither."""
    task = _Task(job, report_file, history.new_id(job.name))
    return detached(_be_the_job, job.name, task, task.log)


def _be_the_job(task: _Task, parent: detach.Parent) -> None:
    def on_start(status: HoldStatus) -> None:
        parent.send(Started(status, f"{status.name} is running", task.log))

    # Into a pipe, Python would keep its lines back from `logs -f`, and lose them to a `stop`.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    run = Run(
        task.job,
        record_id=task.record_id,
        log_file=task.log,
        subscriber=functools.partial(tell_parent, parent, task.log),
        on_start=on_start,
    )
    run.execute()
    if not run.report.started_at:
        if not history.load(task.record_id):  # then nothing leads to its log
            task.log.unlink(missing_ok=True)
        parent.send(run.error or HoldEndedError(f"{task.job.name} was cancelled"))
    raise SystemExit(run.conclude(task.report_file))
