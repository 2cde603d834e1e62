"""NVIDIA's telemetry, through nvidia-ml-py."""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from keep_gpu.gpus.base import GPU, Detail, GPUProcess, Library, Reading
from keep_gpu.system import processes
from keep_gpu.units import GIB, MIB

pynvml = Library("pynvml")

_MISMATCH = "the NVIDIA driver and its library differ in version; reboot or reload the driver"

_SHORTEST_SAMPLE_SECONDS, _LONGEST_SAMPLE_SECONDS = 0.15, 1.2


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


class NvmlReader:
    def __init__(self, gpu: GPU) -> None:
        self._gpu = gpu
        self._handle: Any = None
        self._last_error: Any = None
        self._lost = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

    def __call__(self, detail: Detail) -> Reading:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):  # as once the host program has shut NVML down
                return self._read(detail)
        try:
            self._handle = self._find()
            return self._read(detail)
        except pynvml.NVMLError as error:
            if error.value in self._lost:
                return Reading(error=f"the GPU is lost (NVML: {error})", lost=True)
            if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
                return Reading(error=f"NVML does not start: {_MISMATCH}")
            return Reading(error=f"NVML failed: {error}")

    def _find(self) -> Any:
        pynvml.nvmlInit()  # reference-counted, so the host program's own use is unaffected
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(self._gpu.uuid)
        except pynvml.NVMLError:
            # The search also fails when another GPU is lost. A MIG instance has no address.
            if self._gpu.pci_address is None:
                raise
            return pynvml.nvmlDeviceGetHandleByPciBusId(self._gpu.pci_address)

    def _read(self, detail: Detail) -> Reading:
        def ask(part: Detail, function: Callable[[Any], Any]) -> Any:
            return self._query(function) if part in detail else None

        rates = ask(Detail.UTILIZATION, pynvml.nvmlDeviceGetUtilizationRates)
        processes = ask(Detail.PROCESSES, pynvml.nvmlDeviceGetComputeRunningProcesses)
        memory = ask(Detail.MEMORY, pynvml.nvmlDeviceGetMemoryInfo)
        if rates is None and processes is None and memory is None:
            if Detail.BASIC not in detail:  # only the other figures tell a refusal from a failure
                return self._read(detail | Detail.BASIC)
            raise self._last_error
        graphics = ask(Detail.GRAPHICS, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
        milliwatts = ask(Detail.POWER, pynvml.nvmlDeviceGetPowerUsage)
        millijoules = ask(Detail.POWER, pynvml.nvmlDeviceGetTotalEnergyConsumption)
        reading = Reading(
            utilization=None if rates is None else rates.gpu,
            free_bytes=None if memory is None else memory.free,
            processes=None if processes is None else _listed(processes),
            shares=self._shares() if Detail.SHARES in detail else None,
            graphics=_listed(graphics or ()),
            watts=None if milliwatts is None else milliwatts / 1000,
            joules=None if millijoules is None else millijoules / 1000,
            sample_seconds=ask(Detail.SAMPLE_PERIOD, _sample_seconds),
        )
        # Recognising desktops and MPS servers reads /proc, so skip it if we are alone on the GPU.
        return self._without_residents(reading) if reading.pids - {os.getpid()} else reading

    def _without_residents(self, reading: Reading) -> Reading:
        """Move desktops and MPS servers to `graphics`, and list a server's clients instead."""
        listed, rendering = reading.processes or (), {each.pid for each in reading.graphics}
        servers = list(filter(_is_mps_server, listed))
        idle = servers + [each for each in listed if _is_desktop(each, each.pid in rendering)]
        clients: tuple[GPUProcess, ...] = ()
        if servers:
            clients = _listed(self._query(pynvml.nvmlDeviceGetMPSComputeRunningProcesses) or ())
        unlisted = [each for each in clients if each.pid not in reading.pids]
        return reading._replace(
            processes=tuple(each for each in (*listed, *unlisted) if each not in idle),
            graphics=(*reading.graphics, *(each for each in idle if each.pid not in rendering)),
            mps_clients=frozenset(each.pid for each in clients),
        )

    def _query(self, function: Callable[[Any], Any]) -> Any:
        try:
            return function(self._handle)
        except pynvml.NVMLError as error:
            if error.value in self._lost:
                raise
            self._last_error = error  # cards refuse one figure in many ways, and give the others
            return None

    def _shares(self) -> dict[int, float] | None:
        since = int((time.time() - _LONGEST_SAMPLE_SECONDS) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        except pynvml.NVMLError as error:
            idle = error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)
            return {} if idle else None
        oldest_first = sorted(samples, key=lambda sample: sample.timeStamp)
        return {each.pid: each.smUtil for each in oldest_first if each.pid and each.smUtil <= 100}


def _listed(processes: Iterable[Any]) -> tuple[GPUProcess, ...]:
    return tuple(GPUProcess(each.pid, each.usedGpuMemory or None) for each in processes)


def _sample_seconds(handle: Any) -> float | None:
    """The spacing of the card's recent samples, if it is one that NVML documents."""
    _, samples = pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
    microseconds = sorted(each.timeStamp for each in samples)
    gaps = sorted((later - earlier) / 1e6 for earlier, later in itertools.pairwise(microseconds))
    median = gaps[len(gaps) // 2] if gaps else 0
    return median if _SHORTEST_SAMPLE_SECONDS <= median <= _LONGEST_SAMPLE_SECONDS else None


def inventory() -> list[GPU]:
    """Every GPU, whatever the mask, numbered by NVML. One that CUDA may not count has an error."""
    try:
        pynvml.nvmlInit()
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def _describe(index: int) -> GPU:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, address = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetPciInfo(handle).busId
        mode = pynvml.nvmlDeviceGetComputeMode(handle)
    except pynvml.NVMLError as error:
        return GPU(index, f"unknown-{index}", "unknown", 0, error=str(error))
    with suppress(pynvml.NVMLError):  # most cards have no such mode
        if pynvml.nvmlDeviceGetMigMode(handle)[0]:
            return GPU(index, uuid, "unknown", 0, error="it is split by MIG")
    exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return GPU(index, uuid, "unknown", 0, address, exclusive=exclusive, shown_as=uuid[:12])


# Desktops and MPS servers, which NVML lists as compute processes although they are not work.

MPS_SERVER = "nvidia-cuda-mps"  # cut to 15 bytes, as /proc gives names

# Desktops and remote-desktop servers open a CUDA context, mostly for the video encoder.
_DESKTOP_NAME = (
    r"Xorg|Xwayland|Xvnc|anydesk|dcvagent|mutter|nautilus|nxnode(\.bin)?|plasmashell|rustdesk"
    r"|sunshine|xrdp|(gnome|gsd|mutter|snapd|xdg-desktop|xrdp)-.*|kwin_.*"
)
_MOST_DESKTOP_BYTES = 2 * GIB
_LEAST_JOB_BYTES = 200 * MIB  # a job's context alone takes more


def _is_mps_server(process: GPUProcess) -> bool:
    return processes.name(process.pid) == MPS_SERVER


def _is_desktop(process: GPUProcess, renders: bool) -> bool:
    """Whether it is part of a desktop. `renders`: it also does graphics, as real work may."""
    if re.fullmatch(_DESKTOP_NAME, processes.name(process.pid) or ""):
        return (process.used_bytes or 0) < _MOST_DESKTOP_BYTES
    return renders and process.used_bytes is not None and process.used_bytes < _LEAST_JOB_BYTES
