"""One job's whole way: wait, hand over, run, take back, and record."""

import logging
import math
import os
import signal
import time
from contextlib import closing, suppress
from dataclasses import replace

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError
from keep_gpu.hold.events import Event, log
from keep_gpu.jobs import intake, named_files, supervision
from keep_gpu.jobs.borrower import Borrower, OnHold, OnPrivateHold
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.job_process import CANCELLING, inherited_descriptors
from keep_gpu.jobs.supervision import Supervision
from keep_gpu.machine import limits
from keep_gpu.machine.handle import POLL_SECONDS, Handle
from keep_gpu.status import HoldStatus
from keep_gpu.storage import history, outcomes
from keep_gpu.storage.job import Job
from keep_gpu.storage.report import JobReport, Outcome, ReportFile
from keep_gpu.system import console, signals
from keep_gpu.system.text import first_line
from keep_gpu.system.threads import best_effort, best_effort_in_thread
from keep_gpu.units import now_text

_TELLING_SECONDS = 0.5
_CANCELLED_OUTPUT_SECONDS = 3


class Run:
    """Takes one job from queue to report. Use it on the main thread, as it handles signals."""

    def __init__(self, job: Job, detached: bool = False) -> None:
        """A `detached` job was checked at its submission, and all its output goes to its log."""
        self._job, self._detached = job, detached
        self._descriptors = inherited_descriptors()  # before any driver opens its own
        record = job.record(detached)
        self._writer = history.HistoryWriter(record, job.public)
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

    def _as_run(self) -> Job:
        """The job under the admin's limit. That is never recorded, as it may change."""
        return self._job.changed(timeout=self._limit.value) if self._limit else self._job

    def _hear(self, event: Event, status: HoldStatus) -> None:
        if event.kind == "queued":
            self._has_waited = True
            self._writer.update()

    def _before_start(self) -> None:
        pass

    def _on_start(self, status: HoldStatus) -> None:
        pass

    def _finish(self) -> None:
        # One that is refused at once leaves no record, or a retry loop would fill the history.
        if self.report.started_at or self._has_waited or not self.error:
            self._record_end()
            outcomes.notify_of_end(self._job.listeners, self._writer.record)

    # The way

    def _record_end(self) -> None:
        report, job = self.report, self._supervision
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

    def _not_started(self, outcome: Outcome, exit_code: int, reason: str) -> None:
        report = self.report
        report.outcome, report.exit_code = outcome, exit_code
        self._reason = self._reason or reason
        if not report.started_at:
            report.waited_seconds = round(time.monotonic() - self._job.began, 3)
            report.notes.append("the job was not started")

    def _execute_somewhere(self) -> None:
        if not self._detached:
            intake.check_program(self._job.argv[0])
            intake.check_limits(self._job)
        limit, timeout = limits.current().job_duration, self._job.settings.timeout
        self._limit = limit if limit and limit.value <= (timeout or math.inf) else None
        try:
            self._execute(signals.in_background(self._new_borrower, CANCELLING))
        except HoldEndedError as error:
            if self._detached or not self._outlives_its_hold():
                raise
            log.warning("%s; it now waits for the machine", error)
            self._change_to(intake.outside_its_hold(self._job.on_machine()))
            os.environ.clear()
            os.environ.update(self._job.environment or {})
            self._execute(signals.in_background(self._new_borrower, CANCELLING))

    def _outlives_its_hold(self) -> bool:
        job = self._job
        if not (job.hold_id and self._has_waited):
            return bool(job.hold and job.settings.requeue)
        while not (ending := Handle.of(job.hold_id).ending()):
            signals.pause(POLL_SECONDS, CANCELLING)
        return job.outlives(ending[0])

    def _change_to(self, job: Job) -> None:
        """Its record says so from its next update on."""
        self._job, record = job, self._writer.record
        self._writer.record = replace(record, hold=job.hold, options=job.options)

    def _new_borrower(self) -> Borrower:
        if not self._job.hold:
            return OnPrivateHold(self._as_run(), self._hear, signals.wake)
        if self._job.hold_id:
            hold = Handle(Handle.of(self._job.hold_id).wait_until(lambda it: it.phase is not None))
        else:
            job, hold = intake.bound_to_its_hold(self._job)
            self._change_to(job)
        return OnHold(self._as_run(), self._hear, signals.wake, hold, self._detached)

    def _execute(self, borrower: Borrower) -> None:
        try:
            handover = self._wait_for_gpus(borrower)
            self._supervision = job = Supervision(
                self._as_run(), borrower, handover, self.report, self._limit
            )
            with closing(job):
                signals.pause(0, CANCELLING)
                self._before_start()
                self._note_changed_files()
                self.report.waited_seconds = round(time.monotonic() - self._job.began, 3)
                job.start(self._descriptors, relay_stdout=self._detached)
                telling = best_effort_in_thread(
                    "telling of the job's start", lambda: self._tell_start(borrower)
                )
                job.supervise()
            telling.join(_TELLING_SECONDS)
        finally:
            if stop := borrower.stop:
                self._reason = stop.reason
                self._cause = outcomes.cause_of_stop(stop.by_name)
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

    def _note_changed_files(self) -> None:
        if changed := named_files.changed(self._job):
            self._writer.record = replace(self._writer.record, changed_files=changed)
            self.report.notes.append(f"{', '.join(changed)} had changed since its submission")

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
        if self._job.hold and not (self._job.settings.count or self._job.settings.gpu_ids):
            self._change_to(self._job.changed(hold_gpus=len(status.gpus)))  # it may be resized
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
