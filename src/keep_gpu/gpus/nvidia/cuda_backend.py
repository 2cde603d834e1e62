"""NVIDIA GPUs: counted by the CUDA driver, which applies the mask and order that torch sees."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from keep_gpu.errors import UnavailableError
from keep_gpu.gpus.base import GPU, Backend, Engine, Reader
from keep_gpu.gpus.monitor import HUNG_SECONDS
from keep_gpu.gpus.nvidia import cuda_driver as cu
from keep_gpu.gpus.nvidia import nvml
from keep_gpu.gpus.torch_loader import in_users_program, load_torch
from keep_gpu.options import HoldSettings, MaskStyle
from keep_gpu.system import spawn
from keep_gpu.system.text import first_line
from keep_gpu.system.threads import best_effort_in_thread

MASK = "CUDA_VISIBLE_DEVICES"

# Statuses from here to there mean a sick GPU or context, which torch would fare no better with.
_DEVICE_FAULTS = range(700, 800)

FIRST_FRUGAL_DRIVER = (580, 105, 8)  # older ones boost anyway

# An MPS server serves one user at a time, and a process is its client from `cuInit` until it exits.
# So it waits there, deaf to signals, for other users' programs, and later ones wait for it. A
# process that cannot reach the daemon runs without it.
WITHOUT_MPS = {"CUDA_MPS_PIPE_DIRECTORY": "/dev/null"}


class NvidiaBackend(Backend):
    vendor = "nvidia"
    engines = ("driver", "torch")
    device = "/dev/nvidia-uvm"

    def __init__(self, dedicated: bool = False, engine: str = "auto") -> None:
        """`dedicated`: this process does no CUDA work but holding, with `engine`."""
        self._looks_apart = False
        if _is_started() or not (dedicated or in_users_program.is_set() or mps_may_run()):
            self.start_driver()
        elif dedicated:
            with environment(holding_variables(engine)):
                self.start_driver()
        else:  # starting the driver here would settle for good the mask, and whether MPS is used
            self._looks_apart = True
            self.gpus()  # it fails as `start_driver` would

    def start_driver(self) -> None:
        with _explained():
            cu.call("cuInit", 0)

    def gpus(self) -> list[GPU]:
        if self._looks_apart and not _is_started():
            return _seen_apart(os.environ.get(MASK), os.environ.get("CUDA_DEVICE_ORDER")).copy()
        with _explained():
            return [_describe(index) for index in range(cu.get("cuDeviceGetCount"))]

    def reader(self, gpu: GPU) -> Reader:
        return nvml.NvmlReader(gpu)

    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine:
        from keep_gpu.gpus.nvidia.driver_engine import DriverEngine
        from keep_gpu.gpus.torch_engine import TorchEngine

        remark = None
        if settings.engine != "torch":
            try:
                return DriverEngine(gpu)
            except cu.DriverError as error:
                if settings.engine == "driver" or error.status in _DEVICE_FAULTS:
                    raise
                remark = (
                    f"using torch, because the driver engine cannot start: {error}; ask for the "
                    "torch engine by name, to be sure of the steady clocks that it needs"
                )
        load_torch("CUDA")
        cu.relax_capture_mode()
        engine = TorchEngine(gpu, settings.relu_iterations, _private_stream())
        engine.remark = remark
        return engine

    def mask(self, gpus: Sequence[GPU], style: MaskStyle = "numbers") -> dict[str, str | None]:
        uuids = [gpu.uuid for gpu in gpus]
        # An MPS daemon that has a mask of its own renumbers the GPUs for its clients.
        numbers = {} if style == "uuid" or mps_may_run() else self._agreed_numbers()
        if not all(uuid in numbers for uuid in uuids):
            return {MASK: ",".join(uuids)}
        return {MASK: ",".join(numbers[uuid] for uuid in uuids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _agreed_numbers(self) -> dict[str, str]:
        """Each GPU's number by UUID, or nothing unless NVML and CUDA in bus order count alike.

        Launchers look a number up in both libraries, and only one of the two counts a GPU that is
        lost, forbidden or split by MIG.
        """
        addresses = [gpu.pci_address or "" for gpu in self._inventory]
        if not all(addresses) or addresses != sorted(addresses):
            return {}
        return {gpu.uuid: str(gpu.index) for gpu in self._inventory}

    @functools.cached_property
    def _inventory(self) -> list[GPU]:
        return _list_machine()

    def hidden_gpus(self) -> list[GPU]:
        visible = {gpu.uuid for gpu in self.gpus()}
        return [gpu for gpu in self._inventory if gpu.uuid not in visible]

    def versions(self) -> dict[str, str | None]:
        major, minor = divmod(cu.get("cuDriverGetVersion"), 1000)
        return {"nvidia_driver": nvml.driver_version(), "cuda_driver": f"{major}.{minor // 10}"}

    def advice(self) -> list[str]:
        driver = nvml.driver_version()
        if driver and tuple(map(int, re.findall(r"\d+", driver))) < FIRST_FRUGAL_DRIVER:
            return [
                f"Driver {driver} raises the clocks for any context, which costs an H100 about "
                "50 W. From 580.105.08 on, a hold can save that."
            ]
        return []


def holding_variables(engine: str) -> dict[str, str]:
    """What this process's environment lacks, for starting the driver only to hold."""
    # In exclusive-process mode an MPS server is the only way onto the card. A context of our own
    # would either be refused, or keep the server off the card.
    avoid_mps = mps_may_run() and not any(gpu.exclusive for gpu in _list_machine())
    return frugal_variables(engine) | (WITHOUT_MPS if avoid_mps else {})


@functools.cache
def _seen_apart(mask: str | None, order: str | None) -> list[GPU]:
    """The arguments are the cache's key, as a program may set them before it starts the driver."""
    return spawn.call(_visible_gpus, WITHOUT_MPS)


def _visible_gpus() -> list[GPU]:
    return NvidiaBackend().gpus()


def _list_machine() -> list[GPU]:
    found: list[GPU] = []
    listing = best_effort_in_thread("listing the GPUs", lambda: found.extend(nvml.inventory()))
    listing.join(HUNG_SECONDS)
    return found.copy()


def _is_started() -> bool:
    with _explained():
        try:
            cu.get("cuDeviceGetCount")
        except cu.DriverError:
            return False
    return True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"no NVIDIA driver ({first_line(error)})") from None
    except cu.DriverError as error:
        raise UnavailableError(_why_not_started(error)) from None


@contextmanager
def _private_stream() -> Iterator[int]:
    stream = cu.get("cuStreamCreate", cu.STREAM_NON_BLOCKING)
    try:
        yield stream
    finally:
        cu.call("cuStreamDestroy_v2", stream)


def _why_not_started(error: cu.DriverError) -> str:
    if error.status == cu.Status.NO_DEVICE:
        if MASK in os.environ:
            return f"{MASK}={os.environ[MASK]!r} leaves no NVIDIA GPU visible"
        return "the NVIDIA driver finds no GPU"
    if error.status in (cu.Status.SYSTEM_DRIVER_MISMATCH, cu.Status.COMPAT_NOT_SUPPORTED):
        return f"the NVIDIA driver and its library differ in version: {error}"
    if error.status == cu.Status.NOT_INITIALIZED:
        return f"CUDA does not start, as in a child forked after its parent used it: {error}"
    return f"the NVIDIA driver does not start: {error}"


def _describe(index: int) -> GPU:
    try:
        device = cu.get("cuDeviceGet", index)
        uuid = _uuid(device)
        mode = cu.get("cuDeviceGetAttribute", cu.ATTRIBUTE_COMPUTE_MODE, device)
        return GPU(
            index=index,
            uuid=uuid,
            name=_text("cuDeviceGetName", device),
            total_bytes=cu.get("cuDeviceTotalMem_v2", device),
            pci_address=None if uuid.startswith("MIG") else _text("cuDeviceGetPCIBusId", device),
            integrated=bool(cu.get("cuDeviceGetAttribute", cu.ATTRIBUTE_INTEGRATED, device)),
            exclusive=mode == cu.COMPUTE_MODE_EXCLUSIVE,
        )
    except cu.DriverError as error:
        return GPU(index, f"unknown-{index}", "unknown", 0, error=str(error))


def _text(function: str, device: int) -> str:
    buffer = ctypes.create_string_buffer(256)
    cu.call(function, buffer, len(buffer), device)
    return buffer.value.decode(errors="replace")


def _uuid(device: int) -> str:
    card, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    cu.call("cuDeviceGetUuid", card, device)
    try:
        cu.call("cuDeviceGetUuid_v2", instance, device)  # differs only under MIG
    except cu.DriverError:  # before CUDA 11.4
        instance = card
    digits = instance.raw.hex()
    groups = (digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])
    return "-".join(("GPU" if instance.raw == card.raw else "MIG", *groups))


def mps_may_run() -> bool:
    """Whether the MPS daemon's folder exists. Without it, `cuInit` has nothing to connect to."""
    return os.path.isdir(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))


def frugal_variables(engine: str) -> dict[str, str]:
    """The driver reads these once, at `cuInit`, and they would slow real work.

    Any context raises the card's clocks, which costs an H100 about 50 W, and each connection costs
    start-up time and memory. A value that the user has set stays.
    """
    names = ["CUDA_DEVICE_MAX_CONNECTIONS"]
    if engine != "torch":  # it counts on steady clocks to time its batches
        names.append("CUDA_DISABLE_PERF_BOOST")
    return {name: "1" for name in names if name not in os.environ}


@contextmanager
def environment(ours: Mapping[str, str]) -> Iterator[None]:
    """Set variables just for `cuInit`. They bypass `os.environ`, so no child inherits them."""
    try:
        for name, value in ours.items():
            os.putenv(name, value)
        yield
    finally:
        for name in ours:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
