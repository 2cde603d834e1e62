"""One job's whole way: wait, hand over, run, take back, and record."""

import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from keep_gpu.errors import KeepGPUError, NotObtainedError
from keep_gpu.hold import log
from keep_gpu.hold.events import Subscriber
from keep_gpu.jobs import supervision
from keep_gpu.jobs.borrowed_hold import BorrowedHold
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.job import Job
from keep_gpu.jobs.lenders import Lender, OwnHold
from keep_gpu.jobs.process import CANCELLING, check_program, inherited_descriptors
from keep_gpu.jobs.report_file import ReportFile
from keep_gpu.jobs.supervision import Supervision
from keep_gpu.reports import history
from keep_gpu.reports.report import JobReport, Outcome
from keep_gpu.status import HoldStatus
from keep_gpu.system import console, signals
from keep_gpu.system.best_effort import best_effort, best_effort_in_thread
from keep_gpu.system.text import first_line
from keep_gpu.units import now_text

_TELLING_SECONDS = 0.5
_CANCELLED_OUTPUT_SECONDS = 3


class Run:
    """Takes one job from queue to report. Use it on the main thread, as it handles signals."""

    def __init__(
        self,
        job: Job,
        *,
        record_id: str | None = None,
        log_file: Path | None = None,
        subscriber: Subscriber | None = None,
        on_start: Callable[[HoldStatus], None] = lambda status: None,
    ) -> None:
        """`log_file` is where this process's stderr goes. The job's stdout then goes there too."""
        self._job, self._log_file, self._on_start = job, log_file, on_start
        self._record_id = record_id or history.new_id(job.name)
        self._subscribers = [log.write_briefly, *filter(None, [subscriber])]
        self._descriptors = inherited_descriptors()  # before any driver opens its own
        self._began = time.monotonic()
        self._recorder: history.HistoryWriter | None = None
        self._supervision: Supervision | None = None
        self._reason: str | None = None
        self._signalled_late = False
        self.error: KeepGPUError | None = None  # why the job could not be started
        self.report = JobReport(
            name=job.name,
            command=job.command,
            queued_at=now_text(),
            simulated=bool(job.settings.simulate),
        )

    def execute(self) -> None:
        """Fill `report` and the history, however the run ends."""
        report = self.report
        with signals.deferred(*supervision.SIGNALS):
            try:
                check_program(self._job.argv[0])
                self._execute(signals.in_background(self._find_lender, CANCELLING))
            except signals.Interrupted as interruption:
                self._not_started("cancelled", interruption.exit_code, str(interruption))
            except KeepGPUError as error:
                self.error = error
                self._not_started("failed", error.exit_code, first_line(error))
            report.ended_at = now_text()
            if self._recorder:
                self._recorder.update(
                    outcome=report.outcome,
                    reason=self._reason,
                    exit_code=report.exit_code,
                    started_at=report.started_at,
                    ended_at=report.ended_at,
                    gpus=report.gpus,
                    report=report,
                )

    def _not_started(self, outcome: Outcome, exit_code: int, reason: str) -> None:
        report = self.report
        report.outcome, report.exit_code = outcome, exit_code
        report.waited_seconds = round(time.monotonic() - self._began, 3)
        report.notes.append("the job was not started")
        self._reason = self._reason or reason

    def _find_lender(self) -> Lender:
        job = self._job
        if job.hold:
            return BorrowedHold(job, job.hold, self._subscribers, on_stop=signals.wake)
        return OwnHold(job, self._subscribers, on_stop=signals.wake)

    def _execute(self, lender: Lender) -> None:
        try:
            handover = self._wait_for_gpus(lender)
            self._supervision = job = Supervision(self._job, lender, handover, self.report)
            with closing(job):
                signals.pause(0, CANCELLING)
                self.report.waited_seconds = round(time.monotonic() - self._began, 3)
                job.start(self._descriptors, relay_stdout=self._log_file is not None)
                telling = best_effort_in_thread(
                    "telling of the job's start", lambda: self._tell_start(lender)
                )
                job.supervise()
            telling.join(_TELLING_SECONDS)
        finally:
            if reason := lender.stop_reason:
                self._reason = reason
                self.report.notes.append(reason)
            left_running = bool(self._supervision and self._supervision.left_running)
            # If a signal cuts the wait for this short, our exit ends the hand-over just as well.
            try:
                with best_effort("ending the hand-over"):
                    signals.in_background(lambda: lender.end(left_running), CANCELLING)
            except signals.Interrupted:
                self._signalled_late = True
        with best_effort("the report"):
            job.account()
        self._reason = self._reason or next(iter(self.report.notes), None)

    def _wait_for_gpus(self, lender: Lender) -> Handover:
        def wait() -> Handover:
            # The job has its name only now, so one refused for a taken name leaves no record.
            self._recorder = history.HistoryWriter(
                self._record_id,
                name=self._job.name,
                kind="job",
                command=self._job.command,
                note=self._job.settings.note,
                log=self._log_file and str(self._log_file),
                simulated=lender.status().simulated,
            )
            self._recorder.update()
            return Handover(self._job, lender, lender.borrow())

        def check_not_stopped() -> None:
            if lender.stop_reason:
                raise signals.Interrupted(signal.SIGTERM)

        try:
            return signals.in_background(wait, CANCELLING, on_wake=check_not_stopped)
        except NotObtainedError:
            check_not_stopped()
            raise

    def _tell_start(self, lender: Lender) -> None:
        self._on_start(lender.status())
        with suppress(KeepGPUError):  # the lender has ended or hangs, which the job need not mind
            lender.job_started()
        if self._recorder:
            self._recorder.update(outcome=history.RUNNING, started_at=self.report.started_at)

    def conclude(self, file: ReportFile | None) -> int:
        """Deliver the report and the last of the job's output, and return the exit code."""

        def deliver() -> None:
            if self.error:
                console.complain(self.error)
            if file:
                file.deliver(self.report)
            if self._supervision and not self._supervision.relay.drain():
                console.say("")  # the job's last line has no end
            console.say(f"keep-gpu: {self.report}")

        # Whoever has cancelled the job wants it gone, even if nobody reads what it has to say.
        cancelled = self.report.outcome == "cancelled" or self._signalled_late
        timeout = _CANCELLED_OUTPUT_SECONDS if cancelled else None
        with suppress(TimeoutError):
            signals.in_background(deliver, timeout=timeout)
        return self.report.exit_code or 0
