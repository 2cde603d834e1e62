"""Be the runner of a spooled job: a `run` that waits at the head of its line.

Until it takes the job from the spool, a runner owns nothing. It may be killed, or leave, and the
dispatcher starts another.
"""

import os
from contextlib import suppress
from typing import NoReturn

from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.hold.events import Event
from keep_gpu.jobs.borrower import Borrower
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.run import Run
from keep_gpu.machine import spool_access
from keep_gpu.status import HoldStatus
from keep_gpu.storage import spool
from keep_gpu.storage.job import Job, read_job
from keep_gpu.system import spawn


def main(task: tuple[str, bool], send: spawn.Send) -> NoReturn:
    """The task has the job's id, and whether its submitter still waits to hear of a refusal."""
    job_id, submitter_waits = task
    try:
        attendance, job = spool_access.attend(job_id, "runner"), read_job(job_id)
    except OSError:  # it has another runner, or has been refused
        raise SystemExit(0) from None
    with attendance:
        run = _SpooledRun(job, send, submitter_waits)
        run.execute()
        exit_code = run.conclude() if run.has_taken else 0
    if not run.report.started_at:
        send(run.error or KeepGPUError(f"{job.name} was cancelled"))
    if run.has_taken or not run.submitter_waits:
        spool_access.wake()
    raise SystemExit(exit_code)


class _SpooledRun(Run):
    def __init__(self, job: Job, send: spawn.Send, submitter_waits: bool) -> None:
        os.umask(job.umask)
        if job.inheritance:
            job.inheritance.apply()
        with suppress(OSError):  # for its --notify. The job's own turn decides
            os.chdir(job.folder or "/")
        # Into a pipe, Python would keep its lines back from `logs -f`, and lose them to a `stop`.
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        super().__init__(job, detached=True)
        self._send, self.submitter_waits, self.has_taken = send, submitter_waits, False

    def _as_run(self) -> Job:
        return super()._as_run().changed(wait_timeout=None)  # the dispatcher times all the waits

    def _hear(self, event: Event, status: HoldStatus) -> None:
        if event.kind == "queued":
            self.submitter_waits = False
        if event.kind != "obtained":  # the job has yet to start
            self._send((event, status))

    def _wait_for_gpus(self, borrower: Borrower) -> Handover:
        # Whoever drops the job looks for its name afterwards, and it has been listed by now.
        if not spool.is_waiting(self._job.id):
            raise KeepGPUError(f"{self._job.name} was cancelled")
        return super()._wait_for_gpus(borrower)

    def _before_start(self) -> None:
        if not self._take():
            raise KeepGPUError(f"{self._job.name} was cancelled just before its turn")
        try:
            os.chdir(self._job.folder or "")
        except OSError as error:
            raise KeepGPUError(
                f"cannot enter its folder {self._job.folder}: {error.strerror}"
            ) from None

    def _take(self) -> bool:
        self.has_taken = self.has_taken or spool.take(self._job.id)
        return self.has_taken

    def _on_start(self, status: HoldStatus) -> None:
        where = f" on {status.borrows_from}" if status.borrows_from else ""
        self._send((Event("obtained", f"{status.name} is running{where}."), status))
        if not self.submitter_waits:  # or else the submitter does
            spool_access.wake()

    def _finish(self) -> None:
        # The submitter sees to a refusal, and the dispatcher to the line of a hold that has ended.
        # After an upgrade in place our later imports may fail, and a fresh runner's will not.
        error = self.error
        retry = isinstance(error, HoldEndedError) or isinstance(
            error and error.__cause__, ImportError
        )
        if (self.has_taken or not (error and (retry or self.submitter_waits))) and self._take():
            self._record_end()  # the dispatcher tells of it
