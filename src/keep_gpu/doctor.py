"""Prove keep-gpu on this machine: hand a GPU to a job, and hold a little with each engine."""

import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from keep_gpu import __version__
from keep_gpu.errors import KeepGPUError, NotObtainedError, UnavailableError
from keep_gpu.gpus.amd import rocm_backend as amd
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.detect import find_backend, select
from keep_gpu.gpus.monitor import Monitors
from keep_gpu.hold import events
from keep_gpu.hold.launch import launch
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.jobs import rehearsal
from keep_gpu.machine import snapshot
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.options import GPUSelector, HoldSettings
from keep_gpu.status import Cause
from keep_gpu.system import spawn
from keep_gpu.units import MIB, format_bytes

SIZE_BYTES = 256 * MIB
TARGET = 30

_MEMORY_TOLERANCE_BYTES = 8 * MIB
_UTILIZATION_TOLERANCE = 10
_SETTLE_SECONDS = 2.0  # the slowest telemetry needs this long to forget what came before
_SAMPLES, _SAMPLE_SECONDS = 10, 0.2


@dataclass(kw_only=True)
class Trial:
    """What the telemetry saw of one engine."""

    engine: str
    gpu: int
    skipped: str | None = None
    asked_bytes: int = SIZE_BYTES
    taken_bytes: int | None = None  # the context aside
    returned_bytes: int | None = None
    left_bytes: int | None = None  # on the card after release
    target_utilization: float = TARGET
    mean_utilization: float | None = None
    idle_watts: float | None = None
    working_watts: float | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Checkup:
    """All that `doctor` found out, as far as it got."""

    simulated: bool
    versions: dict[str, str | None]
    masks: dict[str, str | None]
    gpus: tuple[ListedGPU, ...] = ()
    engines: list[Trial] = field(default_factory=list)
    handover: rehearsal.Result | None = None
    advice: list[str] = field(default_factory=list)
    failure: KeepGPUError | None = None


def check(
    selectors: Sequence[GPUSelector] | None, simulate: int | None, on_hold: Callable[[GPU], None]
) -> Checkup:
    """Try a free one of the GPUs. `on_hold` hears which, since that takes a few seconds."""
    masks = {name: os.environ.get(name) for name in (*amd.MASKS, "CUDA_DEVICE_ORDER")}
    checkup = Checkup(simulated=bool(simulate), versions=_versions(), masks=masks)
    try:
        backend = find_backend(simulate, dedicated=True)
        checkup.gpus = snapshot.take(backend).gpus
        checkup.versions |= backend.versions()
        checkup.advice = backend.advice()
        gpu = _pick(select(backend.gpus(), selectors), checkup.gpus)
        on_hold(gpu)
        with closing(Monitors(backend, [gpu])) as monitors:
            idle_watts = _mean([each.watts for each in _watch(monitors, 3)])
        if not simulate:  # first, as the torch engine will leave a context on the GPU
            checkup.handover = rehearsal.race(gpu)
        checkup.engines = trials = _try_engines(backend, gpu, simulate, idle_watts)
        if checkup.handover == "lost":
            raise KeepGPUError("a job came before its memory was free; give jobs `--need all`")
        if found := [f"{each.engine}: {problem}" for each in trials for problem in each.problems]:
            raise KeepGPUError("; ".join(found))
        if all(trial.skipped for trial in trials):
            raise UnavailableError(f"no engine starts: {trials[0].skipped}")
    except KeepGPUError as error:
        checkup.failure = error
    return checkup


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "keep_gpu": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    for package in ("torch", "nvidia-ml-py", "pyrsmi"):
        try:
            found[package.replace("-", "_")] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package.replace("-", "_")] = None
    return found


def _pick(candidates: list[GPU], listed: Sequence[ListedGPU]) -> GPU:
    for gpu in candidates:
        if listed[gpu.index].free:
            return gpu
    reasons = "; ".join(f"{gpu}: {listed[gpu.index].reason}" for gpu in candidates)
    blind = all(listed[gpu.index].error for gpu in candidates)
    raise (UnavailableError if blind else NotObtainedError)(f"no free GPU to try: {reasons}")


def _try_engines(
    backend: Backend, gpu: GPU, simulate: int | None, idle_watts: float | None
) -> list[Trial]:
    """Each in a process of its own, since each starts the driver in its own way."""
    first, *others = (
        partial(_judged, Trial(engine=name, gpu=gpu.index, idle_watts=idle_watts), gpu, simulate)
        for name in backend.engines
    )
    return [first(), *map(spawn.call, others)]


def _judged(trial: Trial, gpu: GPU, simulate: int | None) -> Trial:
    try:
        backend = find_backend(simulate, dedicated=True, engine=trial.engine)
        with closing(Monitors(backend, [gpu])) as monitors:
            _try(trial, backend, gpu, monitors)
    except UnavailableError as error:
        trial.skipped = str(error)
    except KeepGPUError as error:
        trial.problems.append(str(error))
    else:
        trial.problems = problems(trial)
    return trial


def _try(trial: Trial, backend: Backend, gpu: GPU, monitors: Monitors) -> None:
    def free() -> int | None:
        return monitors.read(Detail.BASIC)[0].free_bytes

    options = {
        "gpu_ids": [gpu.index],
        "vram_to_keep": SIZE_BYTES,
        "target_utilization": TARGET,
        "engine": "auto" if gpu.simulated else trial.engine,
        "note": "keep-gpu doctor, for a few seconds",
    }
    before = free()
    hold = launch(
        HoldSettings.parse(options), backend, [gpu], events.to_log_briefly, dedicated=True
    )
    try:
        hold.wait_until_held()
        time.sleep(_SETTLE_SECONDS)
        readings = _watch(monitors, _SAMPLES)
        held = free()
        with hold.freed():  # the context stays, so only the reservation is measured
            lent = free()
    finally:
        hold.release(Ending(Cause.RELEASED, "the check is over"))
        if hold.failure:
            raise hold.failure
    after = free()
    trial.mean_utilization = _mean([each.utilization for each in readings])
    trial.working_watts = _mean([each.watts for each in readings])
    if before is not None and held is not None and lent is not None and after is not None:
        trial.taken_bytes, trial.returned_bytes = lent - held, after - held
        trial.left_bytes = max(0, before - after)


def _watch(monitors: Monitors, samples: int) -> list[Reading]:
    readings = []
    for _ in range(samples):
        time.sleep(_SAMPLE_SECONDS)
        readings += monitors.read(Detail.FULL)
    return readings


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.fmean(known), 1) if known else None


def problems(trial: Trial) -> list[str]:
    """What went wrong in a trial. A figure that the telemetry lacks counts as a problem too."""
    found = []
    if trial.taken_bytes is None or trial.returned_bytes is None or trial.left_bytes is None:
        found.append("memory cannot be checked: the telemetry gives no figure")
    else:
        if abs(trial.taken_bytes - trial.asked_bytes) > _MEMORY_TOLERANCE_BYTES:
            taken, asked = format_bytes(trial.taken_bytes), format_bytes(trial.asked_bytes)
            found.append(f"{taken} was taken instead of {asked}")
        if trial.returned_bytes < trial.asked_bytes - _MEMORY_TOLERANCE_BYTES:
            found.append(f"only {format_bytes(trial.returned_bytes)} came back")
        elif trial.engine != "torch" and trial.left_bytes > _MEMORY_TOLERANCE_BYTES:
            found.append(f"{format_bytes(trial.left_bytes)} was left on the card")
    if trial.mean_utilization is None:
        found.append("utilization cannot be checked: the telemetry gives no figure")
    elif abs(trial.mean_utilization - trial.target_utilization) > _UTILIZATION_TOLERANCE:
        found.append(f"utilization was {trial.mean_utilization:g}% instead of {TARGET}%")
    return found
