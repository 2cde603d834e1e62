"""Hand lent GPUs to a job: set its environment, have the lender leave, and measure its use."""

import functools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Sequence

from keep_gpu.errors import SettingsError
from keep_gpu.gpus import containers
from keep_gpu.gpus.base import GPU, HOLD_VARIABLE, Detail
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.gpus.monitor import Monitors
from keep_gpu.jobs.borrower import Borrower
from keep_gpu.jobs.gate import Gate
from keep_gpu.jobs.meter import Meter
from keep_gpu.machine.admission import granted_by
from keep_gpu.machine.loan_client import as_seen_here
from keep_gpu.machine.requests import LentGPU
from keep_gpu.machine.strays import Stray, StrayWatch, seconds_to_next_look
from keep_gpu.storage.job import Job
from keep_gpu.storage.report import GPUReport, JobReport
from keep_gpu.system import processes
from keep_gpu.system.threads import best_effort_in_thread

log = logging.getLogger(__name__)

# A peak of half a second gets two samples. Sampling is faster until the job appears on its GPUs.
_SAMPLE_SECONDS = 0.2
_ARRIVAL_SECONDS = 0.1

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
        self._uuids = [each.uuid for each in lent]
        self._gpus = gpus = as_seen_here(backend, self._uuids)
        self.kept_bytes = max(each.kept_bytes for each in lent)
        self.card_bytes = min(gpu.total_bytes for gpu in gpus)
        self.trespass: str | None = None  # why the job must end: it is on another user's GPU
        self._mask = backend.mask(gpus, job.settings.mask)
        self._monitors = Monitors(backend, gpus)
        self._driver, self._stray_watch = DriverWatch(backend.device), StrayWatch(backend, _is_job)
        self._strays: dict[GPU, Stray] = {}  # each at its peak
        self._strays_at = -math.inf
        self._meters: dict[GPU, Meter] = {}
        self._to_vacate: list[GPU] = []  # those whose memory is free, but not yet the context
        self._vacated: deque[GPU] = deque()  # filled by other threads
        for gpu, loan, start in zip(gpus, lent, self._monitors.read(Detail.BASIC), strict=True):
            self._check_exclusive(gpu, loan)
            context_bytes = 0 if gpu.exclusive else loan.context_bytes  # the lender closed it
            leaving_bytes = loan.kept_bytes if loan.awaits_work else 0
            if loan.closes_context and not (gpu.exclusive or self._lender_works):
                leaving_bytes = gpu.total_bytes
                self._to_vacate += [] if loan.awaits_work else [gpu]
            self._meters[gpu] = Meter(
                gpu,
                start,
                borrower.lender_pid,
                context_bytes + loan.kept_bytes,
                leaving_bytes,
                _is_job,
                has_a_part=job.settings.need_bytes is not None,
            )
        held = [gpu for gpu, loan in zip(gpus, lent, strict=True) if loan.awaits_work]
        self.gate = Gate(
            backend,
            held,
            self._driver,
            borrower.lender_pid,
            self._vacate,
            lambda gpu: borrower.loan.reoccupy(gpu.uuid),
        )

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
        return processes.environment_with(changes | containers.variables(self._uuids))

    def command(self, argv: Sequence[str]) -> list[str]:
        if (narrowed := containers.narrowed(argv, self._uuids)) != list(argv):
            numbers = ",".join(gpu.number for gpu in self._gpus)
            log.warning("the container gets only the job's GPU %s", numbers)
        return narrowed

    @property
    def lone_process_works(self) -> bool:
        """Whether the job is one process, which the last sample showed at work on a GPU."""
        pids = {pid for meter in self._meters.values() for pid in meter.pids}
        return len(pids) == 1 and any(meter.at_work for meter in self._meters.values())

    @property
    def job_never_seen(self) -> bool:
        """Whether the job was seen on no GPU, although ours had room for it to start."""
        seen = self._strays or any(meter.job_seen for meter in self._meters.values())
        return not seen and all(meter.had_room for meter in self._meters.values())

    def sample(self) -> float:
        """Take a reading, and return the time until the next is due."""
        while self._vacated:  # first, so that no older reading meets the new baseline
            self._meters[self._vacated.popleft()].lender_left()
        readings = self._monitors.read(Detail.BASIC | Detail.SHARES)
        for meter, reading in zip(self._meters.values(), readings, strict=True):
            meter.add(reading)
        for gpu in [each for each in self._to_vacate if self._meters[each].job_seen]:
            self._to_vacate.remove(gpu)
            # A lender that is slow or stopped must not hold up signals and the timeout.
            best_effort_in_thread("vacating", functools.partial(self._vacate, gpu), logging.DEBUG)
        strays_seconds = seconds_to_next_look(self._driver)
        if time.monotonic() - self._strays_at >= strays_seconds / 2:
            self._look_for_strays()
        arriving = not all(meter.job_seen for meter in self._meters.values())
        return min(strays_seconds, _ARRIVAL_SECONDS if arriving else _SAMPLE_SECONDS)

    def _vacate(self, gpu: GPU) -> None:
        self._borrower.loan.vacate(gpu.uuid)
        self._vacated.append(gpu)

    def _look_for_strays(self) -> None:
        self._strays_at = time.monotonic()
        for stray in self._stray_watch.look(self._uuids):
            earlier = self._strays.get(stray.gpu)
            if stray.other_users:
                self.trespass = self.trespass or self._words(stray)
            elif not earlier:
                _warn(self._words(stray))
            peak = max(stray.used_bytes, earlier.used_bytes if earlier else 0)
            self._strays[stray.gpu] = stray._replace(used_bytes=peak)

    def _words(self, stray: Stray) -> str:
        return f"the job {stray.words(self._backend, self._gpus)}"

    def account(self, report: JobReport) -> list[str]:
        """Put the GPUs in the report. Returns their keys there, as the job counts them."""
        for each in (self._monitors, self._stray_watch, self._driver):
            each.close()
        report.simulated = self._gpus[0].simulated
        for gpu, meter in self._meters.items():
            meter.lender_left()  # where the job never appeared, it would have
            report.gpus[gpu.number] = meter.report(self._lender_works)
        if not self._strays:
            return list(report.gpus)
        for gpu, stray in self._strays.items():
            peak = stray.used_bytes or None
            report.gpus[gpu.number] = GPUReport(uuid=gpu.uuid, peak_bytes=peak, given=False)
        report.notes += map(self._words, self._strays.values())
        # The job has replaced our mask, so its GPU numbers can be mapped only if it used just one.
        used = [*self._strays, *(gpu for gpu, meter in self._meters.items() if meter.job_seen)]
        return [used[0].number] if len(used) == 1 else []


def _warn(text: str) -> None:
    """Log from another thread, since a write to our stderr may block."""
    best_effort_in_thread("a warning", lambda: log.warning("%s", text))
