"""Be the runner of a spooled job: a `run` that waits at the head of its line.

Until it takes the job from the spool, a runner owns nothing. It may be killed, or leave, and the
dispatcher starts another.
"""

import os
import tempfile
from contextlib import suppress
from typing import NoReturn

from keep_gpu.errors import HoldEndedError, KeepGPUError, NeverFitsError, UnavailableError
from keep_gpu.hold.events import Event, log
from keep_gpu.jobs.borrower import Borrower
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.intake import PASSING
from keep_gpu.jobs.run import Run
from keep_gpu.machine import spool_access
from keep_gpu.machine.handle import Handle
from keep_gpu.status import Cause, HoldStatus, State
from keep_gpu.storage import spool
from keep_gpu.storage.job import Job, read_job
from keep_gpu.storage.spool import Stage
from keep_gpu.sweeps import submission
from keep_gpu.system import files, signals, spawn
from keep_gpu.system.text import first_line

_RETRY_SECONDS = 1


def main(task: tuple[str, bool], send: spawn.Send) -> NoReturn:
    """The task has the job's id, and whether its submitter still waits to hear of a refusal."""
    job_id, submitter_waits = task
    try:
        attendance, job = spool_access.attend(job_id, "runner"), read_job(job_id)
    except OSError:  # it has another runner, or has been refused
        raise SystemExit(0) from None
    with attendance:
        if not submitter_waits:
            _check_for_room()
        run = _SpooledRun(job, send, submitter_waits)
        run.execute()
        exit_code = run.conclude() if run.has_taken else 0
    if not run.report.started_at:
        send(run.error or KeepGPUError(f"{job.name} was cancelled"))
    if run.has_taken or not run.submitter_waits:
        spool_access.wake()
    raise SystemExit(exit_code)


def _check_for_room() -> None:
    """Or a runner would pile up for each job that ends, waiting to write that down."""
    with tempfile.TemporaryFile(buffering=0, dir=files.state_folder()) as probe:
        probe.write(b"x")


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
            refusal = KeepGPUError(f"cannot enter its folder {self._job.folder}: {error.strerror}")
            refusal.may_pass = error.errno in PASSING
            raise refusal from None

    def _take(self) -> bool:
        with spool_access.moving(self._job.id):
            self.has_taken = self.has_taken or spool.take(self._job.id)
        return self.has_taken

    def _on_start(self, status: HoldStatus) -> None:
        where = f" on {status.borrows_from}" if status.borrows_from else ""
        self._send((Event("obtained", f"{status.name} is running{where}."), status))
        if not self.submitter_waits:  # or else the submitter does
            spool_access.wake()

    def _finish(self) -> None:
        error = None if self.report.started_at else self.error
        if error and self.submitter_waits and not self.has_taken:
            return  # the submitter sees to a refusal
        if isinstance(error, HoldEndedError):
            return  # and the dispatcher to the line of a hold that has ended
        # Where a hold has got GPUs, only the job's own mask can be hiding them.
        is_masked = isinstance(error, UnavailableError) and self._job.hold
        if error and error.may_pass and not (is_masked or self.submitter_waits):
            if self.has_taken:
                self.has_taken = not spool.move(self._job.id, Stage.TAKEN, Stage.WAITING)
            if spool.is_waiting(self._job.id):
                log.warning(
                    "it cannot be started just now, and goes on waiting: %s", first_line(error)
                )
        elif isinstance(error, NeverFitsError) and self._outlives_a_lost_gpu():
            submission.move_to_machine(self._job)
        elif self._take():
            self._record_end()  # the dispatcher tells of it
            while not self._writer.is_saved:  # without its ending, it would read as lost
                signals.pause(_RETRY_SECONDS)
                self._writer.save()

    def _outlives_a_lost_gpu(self) -> bool:
        job = self._job
        gpus = Handle.of(job.hold_id).status().gpus if job.hold_id else ()
        return job.outlives(Cause.FAILED) and any(gpu.state == State.FAILED for gpu in gpus)
