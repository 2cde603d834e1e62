"""Stay with a job from its start to its end: pass signals on, keep its time, and sample it."""

import logging
import math
import signal
import time
from collections.abc import Iterable, Sequence

from keep_gpu.jobs.borrower import Borrower
from keep_gpu.jobs.handover import STRAY_DOUBT, Handover
from keep_gpu.jobs.job_process import CANCELLING, FORWARDED, JobProcess
from keep_gpu.jobs.oom import diagnosis
from keep_gpu.jobs.oom.diagnosis import FailedAllocation
from keep_gpu.jobs.oom.watch import OomWatch
from keep_gpu.jobs.relay import Relay
from keep_gpu.machine.limits import Limit
from keep_gpu.storage.job import Job
from keep_gpu.storage.report import GPUReport, JobReport, Outcome
from keep_gpu.system import notify, processes, signals
from keep_gpu.system.threads import best_effort
from keep_gpu.units import GIB, format_bytes, now_text

SIGNALS = (*FORWARDED, signal.SIGCHLD, signal.SIGWINCH)  # those that must be deferred meanwhile
TIMEOUT_EXIT_CODE = 124

_LONGEST_PAUSE_SECONDS = 1.0
_LEFTOVER_SECONDS = 1.0  # helpers such as multiprocessing's resource tracker end just after a job
# Ctrl-C may only break into a debugger. A job that goes on for longer was not cancelled by it.
_INTERRUPT_SECONDS = 60

_MARGIN = 1.25  # a peak is sampled, and the next trial may differ
_SMALL_SHARE = 0.45  # of the card: two such jobs fit side by side


class Supervision:
    """Watches over a running job. Use it on the main thread, as it handles signals."""

    def __init__(
        self,
        job: Job,
        borrower: Borrower,
        handover: Handover,
        report: JobReport,
        limit: Limit | None,
    ) -> None:
        """`limit` is the admin's, if that is what the job's timeout comes from."""
        self._limit = limit
        self._job, self._borrower, self._handover, self._report = job, borrower, handover, report
        self._watch = OomWatch()
        self.relay = relay = Relay(lambda data: self._watch.feed(data, time.monotonic()))
        self._process = JobProcess(
            helpers=lambda: {relay.helper_pid, *borrower.helper_pids, *notify.running.copy()}
        )
        self.left_running = False
        self._forced: Outcome | None = None
        self._forced_at = math.inf
        self.cancelled_by: int | None = None  # the last signal that could end it
        self.last_error: str | None = None
        self.hint: str | None = None  # for whoever reads its output, and no part of the report
        self._signalled = False  # to end for good
        self._interrupted_at = -math.inf

    def start(self, descriptors: list[int], relay_stdout: bool) -> None:
        job, stderr = self._job, self.relay.job_end
        stdout = stderr if relay_stdout else None
        self._handover.gate.watch(self._process.paused)
        self._process.start(
            self._handover.command(job.argv),
            self._handover.environment(),
            job.mark,
            stdout,
            stderr,
            descriptors,
        )
        self._began = time.monotonic()
        self._report.started_at = now_text()  # whatever fails from here on, it must not run again
        self.relay.start()

    def supervise(self) -> None:
        """Sets the report's outcome, exit code and runtime."""
        report, exit_code = self._report, self._wait_for_exit()
        self._ended_at = time.monotonic()
        while self._hear(0):  # the Ctrl-C that ended it may still be queued
            pass
        interrupted = exit_code and self._ended_at - self._interrupted_at < _INTERRUPT_SECONDS
        outcome = self._forced or ("cancelled" if self._signalled or interrupted else None)
        if self._handover.trespass and not self._borrower.stop:  # even if it was quicker to end
            outcome, exit_code = "failed", exit_code or 1
        report.runtime_seconds = round(self._ended_at - self._began, 3)
        report.outcome = outcome or ("failed" if exit_code else "completed")
        report.exit_code = TIMEOUT_EXIT_CODE if outcome == "timeout" else exit_code
        if outcome:  # leave nothing of a job that was ended from outside
            self._process.terminate()
            self._wait_for_members(
                min(self._forced_at, self._ended_at) + self._job.settings.kill_after
            )
            self._process.kill()
        else:
            self._wait_for_members(self._ended_at + _LEFTOVER_SECONDS)
        if left := self._process.members():
            self.left_running = True
            report.notes.append(
                f"it left {processes.describe(left)} running in the background, which keeps its "
                f"GPUs claimed; `keep-gpu stop {self._job.name}` ends that"
            )

    def _wait_for_exit(self) -> int:
        sample_at, timeout_at = self._began, self._began + (self._job.settings.timeout or math.inf)
        while (exit_code := self._process.exit_code) is None:
            now, kill_at = time.monotonic(), self._forced_at + self._job.settings.kill_after
            if not self._forced and (outcome := self._why_to_end(now >= timeout_at)):
                self._forced, self._forced_at = outcome, now
                self._process.terminate()
            elif now >= kill_at:
                self._process.kill()
            elif now >= sample_at:
                sample_at = now + _LONGEST_PAUSE_SECONDS
                with best_effort("a sample", logging.DEBUG):
                    sample_at = now + self._handover.sample()
                    if self._handover.lone_process_works:
                        self._watch.worked_at = now
            else:
                self._hear(min(sample_at, kill_at if self._forced else timeout_at) - now)
        return exit_code

    def _why_to_end(self, time_is_up: bool) -> Outcome | None:
        if self._borrower.stop:
            return "cancelled"
        return "failed" if self._handover.trespass else "timeout" if time_is_up else None

    def _hear(self, seconds: float) -> bool:
        """Act on the next signal. False if none came in time."""
        if (number := signals.wait(seconds)) is None:
            return False
        if number in FORWARDED:
            self._process.forward(number)
        if number in CANCELLING:
            self.cancelled_by = number
        if number == signal.SIGINT:
            self._interrupted_at = time.monotonic()
        elif number in CANCELLING:
            self._signalled = True
        elif number == signal.SIGCHLD:
            self._process.members()  # reaps orphans
        elif number == signal.SIGWINCH:
            self.relay.resize()
        return True

    def _wait_for_members(self, deadline: float) -> None:
        while self._process.members() and time.monotonic() < deadline:
            signals.wait(0.05)

    def close(self) -> None:
        self._process.close()
        self._handover.gate.close()
        self.relay.close()

    def account(self) -> None:
        """After `close`, put what the job used, and any lack of memory, in the report."""
        job, report, handover = self._job, self._report, self._handover
        if lost := self.relay.lost:
            size, cause = lost
            report.notes.append(
                f"{format_bytes(size)} of its output is missing from its log: {cause}"
            )
        if report.outcome == "failed":
            self.last_error = handover.trespass or self._watch.last_error()
        numbers, gpus = handover.account(report), report.gpus.values()
        if handover.trespass:
            return
        if report.outcome == "failed" and (refusals := self._watch.verdict(self._ended_at)):
            if handover.job_never_seen and all(each.asked_bytes is None for each in refusals):
                # A job that strays to a full card is refused a context, and so shows nowhere.
                numbers = []
                report.notes.append(STRAY_DOUBT)
            diagnosis.record(report, refusals, numbers)
            if (hold := job.hold) and (need := job.settings.need_bytes) and numbers:
                kept, card = handover.kept_bytes, handover.card_bytes
                report.notes.append(need_after_running_out(hold, need, kept, gpus, refusals, card))
        elif report.outcome == "timeout":
            diagnosis.note(report, self._watch.unanswered(until=self._forced_at), numbers)
            if self._limit:
                report.notes.append(f"it reached {self._limit}")
        elif report.outcome == "completed" and job.hold and not job.settings.need:
            self.hint = need_after_a_small_peak(job.hold, gpus, handover.card_bytes)


def need_after_running_out(
    hold: str,
    need_bytes: int,
    kept_bytes: int,
    gpus: Iterable[GPUReport],
    refusals: Sequence[FailedAllocation],
    card_bytes: int,
) -> str:
    """For a job that borrowed a part of each GPU."""
    peak = max(gpu.peak_bytes or 0 for gpu in gpus)
    # It had at least its need, and sampling may have missed its peak. Without figures, double it.
    wanted = max(
        max(peak + (each.asked_bytes or 0), need_bytes + (each.shortfall_bytes or need_bytes))
        for each in refusals
    )
    kept = f"{hold} kept {format_bytes(kept_bytes)}" if kept_bytes else f"{hold} kept nothing"
    instead = _flag(wanted) if wanted + GIB < card_bytes else "it without --need"
    return f"{kept} beside its need of {format_bytes(need_bytes)}; try {instead}"


def need_after_a_small_peak(hold: str, gpus: Iterable[GPUReport], card_bytes: int) -> str | None:
    """For a job that completed on whole GPUs."""
    peaks = [gpu.peak_bytes if gpu.given and not gpu.partial else None for gpu in gpus]
    if not all(peaks):
        return None
    if (wanted := max(filter(None, peaks)) * _MARGIN) > card_bytes * _SMALL_SHARE:
        return None
    return f"with {_flag(wanted)}, {hold} would keep the rest of the card for you"


def _flag(size_bytes: float) -> str:
    return f"--need {math.ceil(size_bytes / GIB)}GiB"
