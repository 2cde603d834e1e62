"""Hand lent GPUs to a job: set its environment, close the lender's contexts, measure its use."""

import functools
import logging
import os
import time
from collections import deque
from collections.abc import Sequence

from keep_gpu.errors import SettingsError
from keep_gpu.gpus.base import GPU, HOLD_VARIABLE, Backend, Detail
from keep_gpu.gpus.monitor import Monitor, Monitors
from keep_gpu.jobs.borrower import Borrower
from keep_gpu.jobs.meter import Meter
from keep_gpu.machine.admission import granted_by
from keep_gpu.machine.loan_client import as_seen_here
from keep_gpu.machine.requests import LentGPU
from keep_gpu.storage.job import Job
from keep_gpu.storage.report import GPUReport, JobReport
from keep_gpu.system import processes
from keep_gpu.system.threads import best_effort_in_thread

log = logging.getLogger(__name__)

# A peak of half a second gets two samples. Sampling is faster until the job appears on its GPUs,
# and fastest just after it may have started CUDA: a job on the wrong GPU can fail within 80 ms.
_SAMPLE_SECONDS = 0.2
_ARRIVAL_SECONDS = 0.1
_ALERT_SAMPLE_SECONDS = 0.04
_ALERT_SECONDS = 1
_STRAY_SECONDS = 1

_STRAY_READ_SECONDS = 0.05


STRAY_DOUBT = (
    "the job was not seen on the GPUs that it was given; a launcher may have replaced its mask"
)


@functools.lru_cache(maxsize=1024)
def _is_job(pid: int) -> bool:
    return os.getpid() in processes.ancestors(pid)


class Handover:
    def __init__(self, job: Job, borrower: Borrower, lent: Sequence[LentGPU]) -> None:
        self._borrower, self._lender_works = borrower, bool(job.settings.target_utilization)
        self._backend = backend = borrower.backend
        gpus = as_seen_here(backend, [each.uuid for each in lent])
        self.kept_bytes = max(each.kept_bytes for each in lent)
        self.card_bytes = min(gpu.total_bytes for gpu in gpus)
        self._mask = backend.mask(gpus, job.settings.mask)
        self._monitors = Monitors(backend, gpus)
        self._strays, self._strays_due = StrayWatch(backend, gpus), 0.0
        self._meters: list[Meter] = []
        self._to_vacate: list[Meter] = []
        self._vacated: deque[Meter] = deque()  # filled by other threads
        for gpu, loan, start in zip(gpus, lent, self._monitors.read(Detail.BASIC), strict=True):
            self._check_exclusive(gpu, loan)
            context_bytes = 0 if gpu.exclusive else loan.context_bytes  # the lender closed it
            lender_bytes = context_bytes + loan.kept_bytes
            has_a_part = bool(job.hold and job.settings.need)
            meter = Meter(gpu, start, borrower.lender_pid, lender_bytes, _is_job, has_a_part)
            self._meters.append(meter)
            if loan.closes_context and not (gpu.exclusive or self._lender_works):
                self._to_vacate.append(meter)
        backend.seconds_since_a_process_started()  # the first call starts the watch

    def _check_exclusive(self, gpu: GPU, loan: LentGPU) -> None:
        if gpu.exclusive and not loan.closes_context:
            raise SettingsError(
                f"{gpu} takes one process only, and the torch engine cannot leave it to the job; "
                "hold it with the driver engine"
            )
        if gpu.exclusive and self._lender_works:
            _warn(f"{gpu} takes one process only, so its idle phases cannot be filled")

    def environment(self) -> dict[str, str]:
        """The job's whole environment. A `run` in it must not queue for the hold that it is on."""
        changes = (
            self._mask | granted_by(self._borrower.lender_pid, os.getpid()) | {HOLD_VARIABLE: None}
        )
        return processes.environment_with(changes)

    @property
    def lone_process_works(self) -> bool:
        """Whether the job is one process, which the last sample showed at work on a GPU."""
        pids = {pid for meter in self._meters for pid in meter.pids}
        return len(pids) == 1 and any(meter.at_work for meter in self._meters)

    @property
    def job_never_seen(self) -> bool:
        """Whether the job was seen on no GPU, although ours had room for it to start."""
        seen = self._strays.found or any(meter.job_seen for meter in self._meters)
        return not seen and all(meter.had_room for meter in self._meters)

    def sample(self) -> float:
        """Take a reading, and return the time until the next is due."""
        while self._vacated:  # first, so that no older reading meets the new baseline
            self._vacated.popleft().lender_left()
        readings = self._monitors.read(Detail.BASIC | Detail.SHARES)
        for meter, reading in zip(self._meters, readings, strict=True):
            meter.add(reading)
        for meter in [each for each in self._to_vacate if each.job_seen]:
            self._to_vacate.remove(meter)
            # A lender that is slow or stopped must not hold up signals and the timeout.
            best_effort_in_thread("vacating", functools.partial(self._vacate, meter), logging.DEBUG)
        arriving = not all(meter.job_seen for meter in self._meters)
        alert = arriving and self._backend.seconds_since_a_process_started() < _ALERT_SECONDS
        if alert or time.monotonic() >= self._strays_due:
            self._strays_due = time.monotonic() + _STRAY_SECONDS
            for gpu in self._strays.look():
                _warn(stray_warning(gpu))
        if alert:
            return _ALERT_SAMPLE_SECONDS
        return _ARRIVAL_SECONDS if arriving else _SAMPLE_SECONDS

    def _vacate(self, meter: Meter) -> None:
        self._borrower.loan.vacate(meter.gpu.uuid)
        self._vacated.append(meter)

    def account(self, report: JobReport) -> list[str]:
        """Put the GPUs in the report. Returns their keys there, as the job counts them."""
        self._monitors.close()
        self._strays.close()
        # Where the job never appeared, count the lender's context as closed: it would have been.
        for meter in [*self._vacated, *self._to_vacate]:
            meter.lender_left()
        report.simulated = self._meters[0].gpu.simulated
        report.gpus = {each.gpu.number: each.report(self._lender_works) for each in self._meters}
        if not self._strays.found:
            return list(report.gpus)
        report.gpus |= {gpu.number: found for gpu, found in self._strays.found.items()}
        report.notes += map(stray_warning, self._strays.found)
        # The job has replaced our mask, so its GPU numbers can be mapped only if it used just one.
        used = [*self._strays.found, *(each.gpu for each in self._meters if each.job_seen)]
        return [used[0].number] if len(used) == 1 else []


def _warn(text: str) -> None:
    """Log from another thread, since a write to our stderr may block."""
    best_effort_in_thread("a warning", lambda: log.warning("%s", text))


class StrayWatch:
    """Notices a job on GPUs that it was not given, as when its launcher replaces the mask."""

    def __init__(self, backend: Backend, given: Sequence[GPU]) -> None:
        others = [gpu for gpu in (*backend.gpus(), *backend.hidden_gpus()) if gpu not in given]
        self._monitors = {gpu: Monitor(backend, gpu) for gpu in others if not gpu.error}
        self.found: dict[GPU, GPUReport] = {}

    def look(self) -> list[GPU]:
        """The GPUs on which the job shows for the first time."""
        new = []
        for monitor in self._monitors.values():
            monitor.ask(Detail.PROCESSES)
        for gpu, monitor in self._monitors.items():
            reading = monitor.read(Detail.PROCESSES, _STRAY_READ_SECONDS)
            if reading and (pids := list(filter(_is_job, reading.pids))):
                if gpu not in self.found:
                    new.append(gpu)
                    self.found[gpu] = GPUReport(uuid=gpu.uuid, given=False)
                report, used = self.found[gpu], sum(reading.bytes_of(pid) or 0 for pid in pids)
                report.peak_bytes = max(report.peak_bytes or 0, used) or None
        return new

    def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.close()


def stray_warning(gpu: GPU) -> str:
    return (
        f"the job is on {gpu}, which it was not given; a launcher may have replaced its mask, as "
        "`deepspeed --num_gpus` and `accelerate launch --gpu_ids` do"
    )
