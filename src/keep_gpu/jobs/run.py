"""One job's whole way: wait, hand over, run, take back, and record."""

import logging
import math
import signal
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError
from keep_gpu.hold.events import Event, Subscriber, log
from keep_gpu.jobs import checks, notifications, supervision
from keep_gpu.jobs.borrower import Borrower, OnHold, OnPrivateHold
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.job import Job
from keep_gpu.jobs.process import CANCELLING, inherited_descriptors
from keep_gpu.jobs.report_file import ReportFile
from keep_gpu.jobs.supervision import Supervision
from keep_gpu.machine import holds
from keep_gpu.machine.admission import limits
from keep_gpu.reports import history, outcomes
from keep_gpu.reports.report import JobReport, Outcome
from keep_gpu.status import HoldStatus
from keep_gpu.system import console, signals
from keep_gpu.system.best_effort import best_effort, best_effort_in_thread
from keep_gpu.system.notify import Listener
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
        log_file: Path | None = None,
        subscriber: Subscriber | None = None,
        spooled_on: HoldStatus | None = None,
    ) -> None:
        """`log_file` is where this process's stderr goes. The job's stdout then goes there too.

        `spooled_on` is the hold that a spooled job was submitted to.
        """
        self._job, self._log_file, self._spooled_on = job, log_file, spooled_on
        self._subscriber = subscriber
        self._descriptors = inherited_descriptors()  # before any driver opens its own
        record = replace(job.to_record(), log=str(log_file) if log_file else None)
        self._writer = history.HistoryWriter(job.id, record)
        notify = job.settings.notify
        self._listeners: tuple[Listener | None, ...] = (Listener(notify),) if notify else ()
        self._supervision: Supervision | None = None
        self._reason: str | None = None
        self._cause: str | None = None
        self._has_waited = self._signalled_late = False
        self.error: KeepGPUError | None = None  # why the job could not be started
        self.report = JobReport(
            name=job.name, command=job.command, queued_at=job.queued_at, simulated=record.simulated
        )

    def execute(self) -> None:
        """Fill `report` and the history, however the run ends."""
        with signals.deferred(*supervision.SIGNALS):
            try:
                self._execute_somewhere()
            except signals.Interrupted as interruption:
                self._not_started("cancelled", interruption.exit_code, str(interruption))
                self._cause = self._cause or _cause_of(interruption.number)
            except Exception as error:
                self.error = console.as_our_error(error)
                self._not_started("failed", self.error.exit_code, first_line(self.error))
            self.report.ended_at = now_text()
            self._finish()

    # A spooled job's runner does more at these points.

    def _on_queued(self) -> None:
        self._has_waited = True
        self._writer.update()

    def _before_start(self) -> None:
        pass

    def _on_start(self, status: HoldStatus) -> None:
        pass

    def _finish(self) -> None:
        report, job = self.report, self._supervision
        if self.error and not (report.started_at or self._has_waited or self._log_file):
            return  # it was refused at once, and a retry loop would fill the history with those
        self._writer.update(
            outcome=report.outcome,
            reason=self._reason,
            cause=(self._cause or (job and _cause_of(job.cancelled_by)))
            if report.outcome == "cancelled"
            else None,
            error=job.last_error if job and report.outcome in ("failed", "oom") else None,
            exit_code=report.exit_code,
            started_at=report.started_at,
            ended_at=report.ended_at,
            simulated=report.simulated,
            gpus=report.gpus,
            report=report,
        )
        notifications.job_ended(self._listeners, self._writer.record)

    # The way

    def _hear(self, event: Event, status: HoldStatus) -> None:
        if event.kind == "queued":
            self._on_queued()
        if self._subscriber:
            self._subscriber(event, status)

    def _not_started(self, outcome: Outcome, exit_code: int, reason: str) -> None:
        report = self.report
        report.outcome, report.exit_code = outcome, exit_code
        self._reason = self._reason or reason
        if not report.started_at:
            report.waited_seconds = round(time.monotonic() - self._job.began, 3)
            report.notes.append("the job was not started")

    def _execute_somewhere(self) -> None:
        if self._log_file is None:  # a spooled job was checked at its submission
            checks.check_program(self._job.argv[0])
            checks.check_limits(self._job)
        limit, timeout = limits.current().job_duration, self._job.settings.timeout
        self._limit = limit if limit and limit.value <= (timeout or math.inf) else None
        try:
            self._execute(signals.in_background(self._new_borrower, CANCELLING))
        except HoldEndedError as error:
            if not (self._job.settings.requeue and self._job.settings.hold) or self._spooled_on:
                raise
            log.warning("%s; it now waits for the machine", error)
            self._job = self._job.on_machine()
            self._writer.update(hold=None, options=self._job.to_record().options)
            self._execute(signals.in_background(self._new_borrower, CANCELLING))

    @property
    def _limited(self) -> Job:
        """The job under the admin's limit. That is never recorded, as it may change."""
        if self._limit is None:
            return self._job
        return replace(self._job, settings=replace(self._job.settings, timeout=self._limit.value))

    def _new_borrower(self) -> Borrower:
        if not self._job.settings.hold:
            return OnPrivateHold(self._limited, self._hear, signals.wake)
        if self._spooled_on:
            hold = holds.find(self._spooled_on, spooled=False)
            hold = replace(hold, status=hold.wait_until(lambda status: status.phase is not None))
        else:
            hold = holds.find(self._job.settings.hold, own=True, spooled=False).answering()
            self._job = checks.check_hold(self._job, hold.status)
            self._writer.record = replace(self._job.to_record(), pid=self._writer.record.pid)
            self._listeners += (checks.listener_of(hold),)
            if warning := checks.expiry_warning(self._job, hold.status):
                log.warning("%s", warning)
        spooled = self._spooled_on is not None
        return OnHold(self._limited, self._hear, signals.wake, hold, spooled)

    def _execute(self, borrower: Borrower) -> None:
        try:
            handover = self._wait_for_gpus(borrower)
            self._supervision = job = Supervision(
                self._limited, borrower, handover, self.report, self._limit
            )
            with closing(job):
                signals.pause(0, CANCELLING)
                self._before_start()
                self.report.waited_seconds = round(time.monotonic() - self._job.began, 3)
                job.start(self._descriptors, relay_stdout=self._log_file is not None)
                telling = best_effort_in_thread(
                    "telling of the job's start", lambda: self._tell_start(borrower)
                )
                job.supervise()
            telling.join(_TELLING_SECONDS)
        finally:
            if stop := borrower.stop:
                self._reason = stop.reason
                self._cause = outcomes.BY_NAME if stop.by_name else outcomes.BY_STOP_ALL
                self.report.notes.append(stop.reason)
            left_running = bool(self._supervision and self._supervision.left_running)
            # If a signal cuts the wait for this short, our exit ends the hand-over just as well.
            try:
                with best_effort("ending the hand-over"):
                    signals.in_background(lambda: borrower.end(left_running), CANCELLING)
            except signals.Interrupted:
                self._signalled_late = True
        with best_effort("the report"):
            job.account()
        self._reason = self._reason or next(iter(self.report.notes), None)

    def _wait_for_gpus(self, borrower: Borrower) -> Handover:
        def check_not_stopped() -> None:
            if borrower.stop:
                raise signals.Interrupted(signal.SIGTERM)

        try:
            return signals.in_background(
                lambda: Handover(self._job, borrower, borrower.borrow()),
                CANCELLING,
                on_wake=check_not_stopped,
            )
        except NotObtainedError:
            check_not_stopped()
            raise

    def _tell_start(self, borrower: Borrower) -> None:
        # The lender may have ended or may hang, which the job need not mind.
        best_effort_in_thread("telling the lender", borrower.loan.job_has_started, logging.DEBUG)
        status = borrower.status()
        self._writer.update(
            outcome=history.RUNNING, started_at=self.report.started_at, simulated=status.simulated
        )
        self._on_start(status)

    def conclude(self) -> int:
        """Deliver the report and the last of the job's output, and return the exit code."""

        def deliver() -> None:
            if self.error:
                console.complain(self.error)
            if self._job.settings.report:
                ReportFile(self._job.settings.report).deliver(self.report)
            if self._supervision and not self._supervision.relay.drain():
                console.say("")  # the job's last line has no end
            hint = self._supervision and self._supervision.hint
            if self.report.started_at or not self.error:  # otherwise the error says it all
                console.say(f"keep-gpu: {self.report}" + (f"\n  {hint}" if hint else ""))

        # Whoever has cancelled the job wants it gone, even if nobody reads what it has to say.
        cancelled = self.report.outcome == "cancelled" or self._signalled_late
        timeout = _CANCELLED_OUTPUT_SECONDS if cancelled else None
        with suppress(TimeoutError):
            signals.in_background(deliver, timeout=timeout)
        return self.report.exit_code or 0


def _cause_of(number: int | None) -> str:
    """A shutdown sends TERM and HUP. Only somebody at a terminal sends the other two."""
    return outcomes.BY_KEYBOARD if number in (signal.SIGINT, signal.SIGQUIT) else outcomes.BY_SIGNAL
