"""The lent GPUs during a job: its view of them, the lender's retreat, and the accounts."""

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence

from keep_gpu.devices.base import GPU, Detail
from keep_gpu.devices.monitor import Monitors
from keep_gpu.errors import KeepGPUError, NotObtainedError, SettingsError
from keep_gpu.jobs.lenders import Lender
from keep_gpu.jobs.meter import Meter
from keep_gpu.jobs.report import GPUReport
from keep_gpu.machine.admission.admission import GRANTED_BY
from keep_gpu.machine.ipc.protocol import LentGPU
from keep_gpu.system import processes

log = logging.getLogger(__name__)

# A peak of half a second is seen twice. Until the lender has left, the job is watched for closely.
_SAMPLE_SECONDS = 0.2
_ARRIVAL_SECONDS = 0.1


@functools.lru_cache(maxsize=1024)
def _is_job(pid: int) -> bool:
    return processes.descends_from(pid, os.getpid())


class Handover:
    def __init__(self, lender: Lender, lent: Sequence[LentGPU], lender_works: bool) -> None:
        if not lent:
            raise NotObtainedError("the hold ended before it could hand its GPUs over")
        self._lender, self._lender_works = lender, lender_works
        visible = {gpu.uuid: gpu for gpu in lender.backend.gpus()}
        self.gpus = [_usable(visible, each) for each in lent]
        self._monitors = Monitors(lender.backend, self.gpus)
        self._meters: list[Meter] = []
        self._to_vacate: list[Meter] = []
        self._vacated: deque[Meter] = deque()  # filled by other threads
        for gpu, loan, start in zip(
            self.gpus, lent, self._monitors.read(Detail.BASIC), strict=True
        ):
            context_bytes = 0 if gpu.exclusive else loan.context_bytes  # there, it has closed
            meter = Meter(gpu, start, lender.pid, context_bytes, _is_job)
            self._meters.append(meter)
            if gpu.exclusive and lender_works:
                log.warning("%s takes one process only, so its idle phases cannot be filled", gpu)
            if loan.closes_context and not (gpu.exclusive or lender_works):
                self._to_vacate.append(meter)

    def environment(self) -> dict[str, str]:
        """The job's whole environment."""
        claimants = map(str, {self._lender.pid, os.getpid()})
        granted = filter(None, [os.environ.get(GRANTED_BY), *claimants])
        changed = {
            **os.environ,
            **self._lender.backend.mask(self.gpus),
            GRANTED_BY: ",".join(granted),
        }
        return {name: value for name, value in changed.items() if value is not None}

    @property
    def lone_process_works(self) -> bool:
        """Whether the job is one process, which the last sample showed at work on a GPU."""
        pids = {pid for meter in self._meters for pid in meter.pids}
        return len(pids) == 1 and any(meter.at_work for meter in self._meters)

    def sample(self) -> float:
        """Take a reading, and return the time until the next is due."""
        while self._vacated:  # first, so that no older reading meets the new baseline
            self._vacated.popleft().lender_left()
        for meter, reading in zip(
            self._meters, self._monitors.read(Detail.BASIC | Detail.SHARES), strict=True
        ):
            meter.add(reading)
        for meter in [each for each in self._to_vacate if each.job_shows]:
            self._to_vacate.remove(meter)
            # A lender that is slow or stopped must not hold up signals and the timeout.
            threading.Thread(target=self._vacate, args=(meter,), daemon=True).start()
        return _ARRIVAL_SECONDS if self._to_vacate else _SAMPLE_SECONDS

    def _vacate(self, meter: Meter) -> None:
        try:
            self._lender.vacate(meter.gpu.uuid)
        except KeepGPUError as error:
            log.debug("%s: the lender did not leave: %s", meter.gpu, error)
        else:
            self._vacated.append(meter)

    def reports(self) -> dict[str, GPUReport]:
        self._monitors.close()
        while self._vacated:
            self._vacated.popleft().lender_left()
        for meter in self._to_vacate:
            meter.lender_left()  # it would have, had the job come
        return {str(each.gpu.index): each.report(self._lender_works) for each in self._meters}


def _usable(visible: dict[str, GPU], lent: LentGPU) -> GPU:
    gpu = visible.get(lent.uuid)
    if gpu is None:
        raise SettingsError(f"the hold's GPU {lent.uuid} is hidden by this environment's mask")
    if gpu.exclusive and not lent.closes_context:
        raise SettingsError(
            f"{gpu} takes one process only, and the torch engine cannot leave it to the job; "
            "hold it with the driver engine"
        )
    return gpu
