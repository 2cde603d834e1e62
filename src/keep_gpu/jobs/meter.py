"""Account for what a job uses of one GPU, from a series of readings."""

from collections.abc import Callable

from keep_gpu import occupancy
from keep_gpu.gpus.base import GPU, LARGEST_CONTEXT_BYTES, SMALLEST_CONTEXT_BYTES, Reading
from keep_gpu.machine.claims import ClaimReader
from keep_gpu.storage.report import GPUReport
from keep_gpu.system import processes


class Meter:
    """Measures both per process and by the GPU's total. Only the end shows which is usable."""

    def __init__(
        self,
        gpu: GPU,
        start: Reading,
        lender_pid: int,
        lender_bytes: int,
        leaving_bytes: int,
        is_job: Callable[[int], bool],
        has_a_part: bool = False,
    ) -> None:
        """`lender_bytes` is an estimate, for where the lender is not listed. At most
        `leaving_bytes` of them go once the job has come.

        If the job `has_a_part` of the GPU, the total also moves with the hold and its other jobs.
        """
        self.gpu = gpu
        self.job_seen = False
        self.pids: set[int] = set()  # the job's, at the last reading
        self.at_work = False  # it ran kernels or took more memory just then
        self._lender_bytes = start.bytes_of(lender_pid) or lender_bytes
        self._leaving_bytes = leaving_bytes
        self._lender_pid, self._is_ours, self._there_before = lender_pid, is_job, start.pids
        self._saw_container = False
        self._per_process = start.bytes_of(lender_pid) is not None
        self._has_a_part = has_a_part
        self._free_without_job = start.free_bytes
        self._own_bytes = self._own_peak = self._total_peak = 0
        self._samples = self._missed = 0
        self._own_busy = self._total_busy = 0.0
        self._shares_match = self._shared = False
        self._neighbours = Reading()

    @property
    def had_room(self) -> bool:
        """Whether the GPU had room for the job's context."""
        return (self._free_without_job or 0) >= LARGEST_CONTEXT_BYTES

    def _is_job(self, pid: int) -> bool:
        """A container that comes to a card that is lent whole is taken for the job's."""
        if self._is_ours(pid):
            return True
        who = None if pid in self._there_before else processes.identify([pid]).get(pid)
        is_container = bool(who and who.in_container)
        self._saw_container |= is_container
        return is_container and not self._has_a_part

    def lender_left(self) -> None:
        gone_bytes, self._leaving_bytes = min(self._leaving_bytes, self._lender_bytes), 0
        if self._free_without_job is not None:
            self._free_without_job += gone_bytes
        self._lender_bytes -= gone_bytes

    def add(self, reading: Reading) -> None:
        needs_list = self.job_seen and self._per_process
        if reading.processes is None and (needs_list or reading.free_bytes is None):
            self._missed += 1
            self.at_work = False
            return
        own = {pid for pid in reading.pids if self._is_job(pid)}
        own_bytes = sum(reading.bytes_of(pid) or 0 for pid in own)
        self._per_process |= bool(own_bytes)
        self._own_peak = max(self._own_peak, own_bytes)
        self.at_work = own_bytes > self._own_bytes or any(map((reading.shares or {}).get, own))
        self.pids, self._own_bytes = own, own_bytes
        total_bytes = 0
        if self._free_without_job is not None and reading.free_bytes is not None:
            total_bytes = self._free_without_job - reading.free_bytes
            self._total_peak = max(self._total_peak, total_bytes)
        if total_bytes >= SMALLEST_CONTEXT_BYTES and not (own or self.job_seen):
            # Memory is being taken, and a list with no process that we know cannot show by whom.
            self._per_process &= bool(processes.identify(reading.pids))
        present = bool(own) or (not self._per_process and total_bytes >= SMALLEST_CONTEXT_BYTES)
        if present or not self.job_seen:  # ignore processes that come after the job has left
            ours = own | {self._lender_pid}
            others = tuple(each for each in reading.processes or () if each.pid not in ours)
            self._neighbours = reading._replace(processes=others)
            self._shared |= self._per_process and bool(others)
        self.job_seen |= present
        if reading.utilization is not None:
            shares = reading.shares or {}
            self._samples += 1
            self._shares_match |= bool(shares.keys() & reading.pids)
            self._own_busy += min(100, sum(shares[pid] for pid in shares if self._is_job(pid)))
            self._total_busy += reading.utilization if present else 0

    def report(self, lender_works: bool) -> GPUReport:
        """`lender_works`: its batches are in the device's total utilization."""
        report = GPUReport(uuid=self.gpu.uuid, keeper_bytes=self._lender_bytes)
        # The job may have run between good readings, or in that container.
        if (self._missed or self._saw_container) and not self.job_seen:
            return report
        report.partial = bool(self._missed)
        if self._per_process:
            report.method = "per-process"
            report.set_peak(self._own_peak, self._free_without_job)
            holds = ClaimReader().read().get(self.gpu.uuid, []) if self._neighbours.pids else []
            view = occupancy.look(self.gpu, self._neighbours, holds)
            report.neighbours = [view.describe(each) for each in view.processes]
        elif self._free_without_job is not None and not self._has_a_part:
            report.method = "device-total"
            report.set_peak(self._total_peak, self._free_without_job)
        if self._samples and self._per_process and (self._shares_match or not self.job_seen):
            report.mean_utilization = round(self._own_busy / self._samples, 1)
        elif self._samples and report.method and not (self._shared or lender_works):
            report.mean_utilization = round(self._total_busy / self._samples, 1)
        return report
