"""Notice a job on GPUs that it was not given, as when its launcher replaces the mask."""

from collections.abc import Callable, Sequence

from keep_gpu.devices.base import GPU, Backend, Detail
from keep_gpu.devices.monitor import Monitor
from keep_gpu.reports.report import GPUReport

_TIMEOUT_SECONDS = 0.05


DOUBT = "the job was not seen on the GPUs that it was given; a launcher may have replaced its mask"


class StrayWatch:
    def __init__(
        self, backend: Backend, given: Sequence[GPU], is_job: Callable[[int], bool]
    ) -> None:
        others = [gpu for gpu in (*backend.gpus(), *backend.hidden_gpus()) if gpu not in given]
        self._monitors = {gpu: Monitor(backend, gpu) for gpu in others if not gpu.error}
        self._is_job = is_job
        self.found: dict[GPU, GPUReport] = {}

    def look(self) -> list[GPU]:
        """The GPUs on which the job shows for the first time."""
        new = []
        for monitor in self._monitors.values():
            monitor.ask(Detail.PROCESSES)
        for gpu, monitor in self._monitors.items():
            reading = monitor.read(Detail.PROCESSES, _TIMEOUT_SECONDS)
            if reading and (pids := list(filter(self._is_job, reading.pids))):
                if gpu not in self.found:
                    new.append(gpu)
                    self.found[gpu] = GPUReport(uuid=gpu.uuid, given=False)
                report, used = self.found[gpu], sum(reading.bytes_of(pid) or 0 for pid in pids)
                report.peak_bytes = max(report.peak_bytes or 0, used) or None
        return new

    def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.close()


def complaint(gpu: GPU) -> str:
    return (
        f"the job is on {gpu}, which it was not given; a launcher may have replaced its mask, as "
        "`deepspeed --num_gpus` and `accelerate launch --gpu_ids` do"
    )
