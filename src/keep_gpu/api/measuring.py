"""`measure()`: the job report for a block of a Python program, from torch's exact counters."""

import gc
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from keep_gpu.errors import UnavailableError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import GPU, Detail
from keep_gpu.gpus.monitor import Monitors
from keep_gpu.jobs.oom import diagnosis
from keep_gpu.storage.report import GPUReport, JobReport, Outcome
from keep_gpu.system.threads import best_effort


@dataclass(eq=False)
class _Baseline:
    gpu: GPU
    allocated_bytes: int
    headroom_bytes: int | None
    peak_bytes: int = 0  # up to the last time that an inner block reset torch's counter


_open: list[_Baseline] = []


@contextmanager
def measure(*, cleanup: bool = False) -> Iterator[JobReport]:
    """Yield a report, which is filled when the block ends, also by an exception.

    It resets torch's peak statistics. With `cleanup`, it then collects garbage, empties torch's
    cache and reports what is still allocated above the baseline as `leaked_bytes`.
    Without a GPU it gives the outcome and the runtime.
    """
    report, baselines = JobReport(), []
    with best_effort("measuring"):
        baselines = _begin()
    _open.extend(baselines)
    began = time.monotonic()
    failure = None
    try:
        yield report
    except BaseException as error:
        failure = error
        raise
    finally:
        report.outcome = _outcome(failure)
        with best_effort("measuring"):
            _synchronize(baselines)  # kernels still queued are part of the block's time
        report.runtime_seconds = time.monotonic() - began
        _open[:] = [each for each in _open if each not in baselines]
        with best_effort("measuring"):
            _finish(report, baselines, failure)
            if cleanup:
                _clean_up(report, baselines, failure)
        failure = None  # it refers to this frame, and the cycle would keep its tensors alive


def _cuda() -> Any:
    """`torch.cuda` if the program has begun to use it. Until then every counter is zero."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


def _begin() -> list[_Baseline]:
    try:
        backend = detect.find_backend()
        backend.start_driver()
        gpus = backend.gpus()
    except UnavailableError:
        return []
    # From the telemetry, as torch's own figure would open a context on each GPU.
    with closing(Monitors(backend, gpus)) as monitors:
        readings = monitors.read(Detail.BASIC)
    cuda, baselines = _cuda(), []
    for gpu, reading in zip(gpus, readings, strict=True):
        allocated, headroom = 0, reading.free_bytes
        if cuda:
            for outer in _open:
                if outer.gpu.index == gpu.index:
                    outer.peak_bytes = max(outer.peak_bytes, cuda.max_memory_allocated(gpu.index))
            cuda.reset_peak_memory_stats(gpu.index)
            allocated = cuda.memory_allocated(gpu.index)
            if headroom is not None:
                headroom += cuda.memory_reserved(gpu.index) - allocated
                if cuda.memory_reserved(gpu.index) and hasattr(
                    cuda, "get_per_process_memory_fraction"
                ):
                    cap = int(cuda.get_per_process_memory_fraction(gpu.index) * gpu.total_bytes)
                    headroom = min(headroom, max(0, cap - allocated))
        baselines.append(_Baseline(gpu, allocated, headroom))
    return baselines


def _outcome(failure: BaseException | None) -> Outcome:
    if failure is None or (isinstance(failure, SystemExit) and not failure.code):
        return "completed"
    return "cancelled" if isinstance(failure, KeyboardInterrupt) else "failed"


def _synchronize(baselines: list[_Baseline]) -> None:
    if cuda := _cuda():
        for each in baselines:
            if cuda.memory_reserved(each.gpu.index):  # elsewhere it would open a context
                cuda.synchronize(each.gpu.index)


def _finish(report: JobReport, baselines: list[_Baseline], failure: BaseException | None) -> None:
    cuda = _cuda()
    for each in baselines:
        peak = max(each.peak_bytes, cuda.max_memory_allocated(each.gpu.index) if cuda else 0)
        report.gpus[str(each.gpu.index)] = gpu = GPUReport(uuid=each.gpu.uuid, method="torch")
        gpu.set_peak(max(0, peak - each.allocated_bytes), each.headroom_bytes)
    causes = [failure, failure.__cause__] if failure else []
    if refusals := [refusal for each in causes if (refusal := diagnosis.parse(str(each)))]:
        diagnosis.record(report, refusals, list(report.gpus))


def _clean_up(report: JobReport, baselines: list[_Baseline], failure: BaseException | None) -> None:
    if failure:
        traceback.clear_frames(failure.__traceback__)  # its frames hold the failed trial's tensors
    gc.collect()
    cuda = _cuda()
    _synchronize(baselines)
    if cuda and (used := [each for each in baselines if cuda.memory_reserved(each.gpu.index)]):
        with cuda.device(used[0].gpu.index):  # it can open a context on the current device
            cuda.empty_cache()
    for each in baselines:
        allocated = cuda.memory_allocated(each.gpu.index) if cuda else 0
        leaked = max(0, allocated - each.allocated_bytes)
        report.gpus[str(each.gpu.index)].leaked_bytes = leaked
        report.leaked_bytes = (report.leaked_bytes or 0) + leaked
