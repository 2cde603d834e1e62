"""Be the runner of a spooled job: a `run` that waits at the head of its line.

Until it takes the job from the spool, a runner owns nothing. It may be killed, or leave, and the
dispatcher starts another.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.hold.events import Event
from keep_gpu.jobs.run import Run
from keep_gpu.machine import dispatchers, spool
from keep_gpu.machine.spool import Stage
from keep_gpu.reports import history
from keep_gpu.status import HoldStatus
from keep_gpu.sweeps.entry import Entry, read_entry
from keep_gpu.system import detach


def main(task: tuple[str, bool], send: detach.Send) -> NoReturn:
    """The task has the job's id, and whether its submitter still waits to hear of a refusal."""
    job_id, submitter_waits = task
    try:
        lock = spool.become_runner(job_id)
        entry = read_entry(job_id, Stage.WAITING)
    except OSError:  # it has another runner, or has been cancelled
        raise SystemExit(0) from None
    with lock:
        run = _SpooledRun(entry, send, submitter_waits)
        run.execute()
        if not run.report.started_at:
            send(run.error or HoldEndedError(f"{entry.record.name} was cancelled"))
    dispatchers.wake()
    raise SystemExit(run.conclude() if run.has_taken else 0)


class _SpooledRun(Run):
    def __init__(self, entry: Entry, send: detach.Send, submitter_waits: bool) -> None:
        job, log_file = entry.job, history.job_log(entry.id)
        os.umask(job.umask)
        entry.inheritance.apply()
        with suppress(OSError):  # for its --notify. The job's own turn decides
            os.chdir(job.folder or "/")
        # Into a pipe, Python would keep its lines back from `logs -f`, and lose them to a `stop`.
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        super().__init__(
            # The dispatcher times the waits of all its jobs, and requeues them.
            replace(job, settings=replace(job.settings, wait_timeout=None)),
            log_file=log_file,
            subscriber=lambda event, hold: (
                None if event.kind == "obtained" else send((event, hold))
            ),
            spooled_on=entry.hold,
        )
        self._entry, self._send, self._submitter_waits = entry, send, submitter_waits
        self._log, self.has_taken = log_file, False
        self._listeners = tuple(entry.read_listeners())

    def _on_queued(self) -> None:
        self._submitter_waits = False

    def _before_start(self) -> None:
        self._submitter_waits = False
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
        dispatchers.wake()

    def _finish(self) -> None:
        # The dispatcher sees to a refusal, and to the whole line of a hold that has ended. After
        # an upgrade in place our later imports may fail, and a fresh runner's will not.
        error = self.error
        retry = isinstance(error, HoldEndedError) or isinstance(
            error and error.__cause__, ImportError
        )
        if not self.has_taken and error and (retry or self._submitter_waits):
            return
        if self._take():
            if self.report.outcome == "completed":
                spool.environment_path(self._job.id).unlink(missing_ok=True)
            super()._finish()
