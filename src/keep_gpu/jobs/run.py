"""One job's whole way: wait, hold, hand over, account, take back."""

import logging
import math
import os
import shlex
import signal
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from keep_gpu.errors import KeepGPUError, NotObtainedError
from keep_gpu.hold.loans import JOB_MARK
from keep_gpu.jobs import oom
from keep_gpu.jobs.handover import Handover
from keep_gpu.jobs.lenders import BorrowedHold, Lender, OwnHold
from keep_gpu.jobs.oom_watch import OomWatch
from keep_gpu.jobs.process import (
    CANCELLING,
    FORWARDED,
    JobProcess,
    check_program,
    inherited_descriptors,
)
from keep_gpu.jobs.relay import Relay
from keep_gpu.jobs.report import JobReport, Outcome
from keep_gpu.settings import HoldSettings
from keep_gpu.system import notify, signals
from keep_gpu.system.best_effort import best_effort
from keep_gpu.system.text import plural

TIMEOUT_EXIT_CODE = 124

_LONGEST_COMMAND = 1000
_LONGEST_PAUSE_SECONDS = 1.0
# Ctrl-C may only break into a debugger. A job that goes on for longer was not cancelled by it.
_INTERRUPT_SECONDS = 60


@dataclass(frozen=True)
class Job:
    argv: tuple[str, ...]
    settings: HoldSettings  # a target above 0 keeps the lender filling idle phases
    hold: str | None  # the name of one to borrow
    timeout: float | None
    kill_after: float
    gpus_given: bool  # even as `all`; with neither that nor a count, the job gets one


class Run:
    """For the main thread, as it handles signals."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._mark = os.urandom(8).hex()
        self._descriptors = inherited_descriptors()  # before any driver opens its own
        self._cancelled_until = 0.0  # a job that ends before then was cancelled
        self._watch = OomWatch()
        self._relay: Relay | None = None
        self.report = JobReport(simulated=bool(job.settings.simulate))

    def drain(self) -> bool:
        """Wait until the job's stderr is all passed on. False if it ended in mid-line."""
        if self._relay:
            self._relay.drain()
        return self._relay is None or self._relay.ends_in_newline

    def execute(self) -> None:
        """Fill `report`, however the run ends. Raises only if the job could not be started."""
        report, began = self.report, time.monotonic()
        try:
            with signals.deferred(*FORWARDED, signal.SIGCHLD, signal.SIGWINCH):
                self._execute(began)
        except (signals.Interrupted, KeepGPUError) as error:
            if report.outcome is None:
                report.waited_seconds = round(time.monotonic() - began, 3)
                report.notes.append("the job was not started")
                report.outcome = "failed" if isinstance(error, KeepGPUError) else "cancelled"
                report.exit_code = error.exit_code
            if isinstance(error, KeepGPUError):
                raise

    def _execute(self, began: float) -> None:
        check_program(self._job.argv[0])
        lender = signals.in_background(self._find_lender, CANCELLING)
        try:
            handover = self._hand_over(lender)
            self._relay = relay = Relay(lambda data: self._watch.feed(data, time.monotonic()))
            process = JobProcess(helpers=lambda: {relay.helper_pid, *notify.running.copy()})
            with closing(relay), closing(process):
                signals.pause(0, CANCELLING)
                self.report.waited_seconds = round(time.monotonic() - began, 3)
                ended_at = self._attend(process, lender, handover, relay)
        finally:
            # If a signal cuts this short, our exit ends the hand-over just as well.
            with best_effort("ending the hand-over"), suppress(signals.Interrupted):
                signals.in_background(lender.end, CANCELLING)
        with best_effort("the report"):
            self._account(handover, ended_at)

    def _find_lender(self) -> Lender:
        job, command = self._job, shlex.join(self._job.argv)[:_LONGEST_COMMAND]
        if job.hold is not None:
            return BorrowedHold(job.hold, job.settings, command, self._mark)
        count = job.settings.count or (None if job.gpus_given else 1)
        settings = replace(job.settings, count=count, duration=None, yield_to="none")
        return OwnHold(settings, command, on_stop=signals.wake)

    def _hand_over(self, lender: Lender) -> Handover:
        fills_idle_phases = bool(self._job.settings.target_utilization)
        try:
            return signals.in_background(
                lambda: Handover(lender, lender.borrow(), fills_idle_phases), CANCELLING
            )
        except NotObtainedError:
            if lender.was_stopped:
                raise signals.Interrupted(signal.SIGTERM) from None
            raise

    def _attend(
        self, process: JobProcess, lender: Lender, handover: Handover, relay: Relay
    ) -> float:
        """Run the job to its end, set the outcome, and return when that was."""
        job, report = self._job, self.report
        env = handover.environment() | {JOB_MARK: self._mark}
        process.start(job.argv, env, relay.job_end, self._descriptors)
        relay.start()
        began = sample_at = time.monotonic()
        timeout_at, kill_at = began + (job.timeout or math.inf), math.inf
        forced: Outcome | None = None
        while (exit_code := process.exit_code) is None:
            now = time.monotonic()
            if not forced and (now >= timeout_at or lender.was_stopped):
                forced = "cancelled" if lender.was_stopped else "timeout"
                kill_at = now + job.kill_after
                process.terminate()
            elif now >= kill_at:
                process.kill()
            elif now >= sample_at:
                sample_at = now + _LONGEST_PAUSE_SECONDS
                with best_effort("a sample", logging.DEBUG):
                    sample_at = now + handover.sample()
                    if handover.lone_process_works:
                        self._watch.worked_at = now
            else:
                self._hear(process, min(sample_at, kill_at if forced else timeout_at) - now)
        ended_at = time.monotonic()
        while self._hear(process, 0):  # the Ctrl-C that ended it may still be queued
            pass
        outcome = forced or ("cancelled" if ended_at < self._cancelled_until else None)
        report.runtime_seconds = round(ended_at - began, 3)
        report.outcome = outcome or ("failed" if exit_code else "completed")
        report.exit_code = TIMEOUT_EXIT_CODE if outcome == "timeout" else exit_code
        if outcome:
            self._sweep(process, min(kill_at, ended_at + job.kill_after))
        elif left := len(process.members()):
            report.notes.append(f"it left {plural(left, 'program')} running in the background")
        return ended_at

    def _hear(self, process: JobProcess, seconds: float) -> bool:
        """Act on the next signal. False if none came in time."""
        if (number := signals.wait(seconds)) is None:
            return False
        if number in FORWARDED:
            process.forward(number)
        if number in CANCELLING:
            lasting = _INTERRUPT_SECONDS if number == signal.SIGINT else math.inf
            self._cancelled_until = max(self._cancelled_until, time.monotonic() + lasting)
        elif number == signal.SIGCHLD:
            process.members()  # reaps orphans
        elif number == signal.SIGWINCH and self._relay:
            self._relay.resize()
        return True

    def _sweep(self, process: JobProcess, kill_at: float) -> None:
        """Leave nothing of a job that was ended from outside."""
        process.terminate()
        while process.members() and time.monotonic() < kill_at:
            signals.wait(0.05)
        process.kill()

    def _account(self, handover: Handover, ended_at: float) -> None:
        report = self.report
        report.simulated = handover.gpus[0].simulated
        report.gpus = handover.reports()
        if report.outcome == "failed" and (refusals := self._watch.verdict(ended_at)):
            oom.record(report, refusals, list(report.gpus))
