"""AMD's telemetry, through pyrsmi and around its traps. Importing this module loads pyrsmi."""

import contextlib
import ctypes
import functools
import logging
import sys
import threading
import time
from typing import Any

from pyrsmi import rocml

from keep_gpu.devices.base import GPU, Detail, GPUProcess, Reading
from keep_gpu.system.text import first_line

_NO_READING = 0xFFFF
_ADDRESS_PATIENCE_SECONDS = 0.5

# pyrsmi declares no argument types, so ctypes would cut the 64-bit handles to 32 bits.
_POINTER = ctypes.c_void_p
_SIGNATURES: dict[str, list[Any]] = {
    "amdsmi_get_processor_handles": [_POINTER, _POINTER, _POINTER],
    "amdsmi_get_gpu_device_bdf": [_POINTER, _POINTER],
    "amdsmi_get_gpu_activity": [_POINTER, _POINTER],
    "amdsmi_get_gpu_memory_total": [_POINTER, ctypes.c_int, _POINTER],
    "amdsmi_get_gpu_memory_usage": [_POINTER, ctypes.c_int, _POINTER],
    "amdsmi_get_power_info": [_POINTER, _POINTER],
}

_starting = threading.Lock()
_addresses: dict[str, int] = {}  # SMI's own index, by PCI address
_unanswered: set[int] = set()  # indices that have not given their address yet
_refused: set[int] = set()
_LOST = Reading(error="the GPU is lost (AMD SMI gets no answer from it)", lost=True)


class _Muted:
    """A stdout that drops what this thread writes, and passes on what the host program does."""

    def __init__(self) -> None:
        self._stdout, self._thread = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stdout.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


@functools.cache
def _start() -> str | None:
    """Start the library once, and say why not if it fails.

    It is never shut down: that would invalidate the host program's handles too.
    """
    # It calls `logging.error` and the like, which would configure the host's root logger.
    rocml.logging = logging.Logger("pyrsmi", level=logging.CRITICAL + 1)
    # It wants a descriptor behind sys.stderr, to blank it for the whole process for a moment.
    rocml._suppress_stderr = contextlib.nullcontext
    with contextlib.suppress(Exception):  # the amdsmi package may serve without this library
        rocml._load_rocm_library()
        for name, types in _SIGNATURES.items():
            if hasattr(rocml.rocm_lib, name):
                getattr(rocml.rocm_lib, name).argtypes = types
    try:
        with contextlib.redirect_stdout(_Muted()):  # amdsmi prints its import errors
            rocml.smi_initialize()
    except Exception as error:
        return f"AMD SMI does not start: {first_line(error)}"
    _learn_addresses()
    return None


def _learn_addresses() -> None:
    """Ask each GPU apart, so that one which hangs does not hide the others."""

    def learn(index: int) -> None:
        if (pci := rocml.smi_get_device_pci_id(index)) >= 0:
            domain = pci >> (32 if _package() else 16)
            _addresses.setdefault(pci_address(domain, pci >> 8 & 0xFF, pci >> 3 & 0x1F), index)
        else:
            _refused.add(index)
        _unanswered.discard(index)

    count = rocml.smi_get_device_count()
    _unanswered.update(range(count))
    threads = [threading.Thread(target=learn, args=(each,), daemon=True) for each in range(count)]
    deadline = time.monotonic() + _ADDRESS_PATIENCE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def _package() -> Any:
    """AMD's own `amdsmi` package, if pyrsmi is going through it."""
    return sys.modules.get("amdsmi") if getattr(rocml, "_using_amdsmi_package", False) else None


def _number(value: object, below: float = float("inf")) -> Any:
    """Without a reading pyrsmi gives -1, 65535 or "N/A"."""
    return value if isinstance(value, int | float) and 0 <= value < below else None


def read(gpu: GPU, detail: Detail) -> Reading:
    with _starting:  # the handle list is written here, and only read afterwards
        if error := _start():
            return Reading(error=error)
    if gpu.pci_address is None:
        return Reading(error="PyTorch before 2.8 gives no PCI address to match AMD SMI's GPUs by")
    index = _addresses.get(gpu.pci_address)
    if index is None:
        if _unanswered:
            return Reading(error="the telemetry does not answer")
        return _LOST if _refused else Reading(error=f"AMD SMI has no GPU at {gpu.pci_address}")
    utilization = _number(rocml.smi_get_device_utilization(index), below=101)
    total = _number(rocml.smi_get_device_memory_total(index))
    used = _number(rocml.smi_get_device_memory_used(index))
    if utilization is None and used is None and rocml.smi_get_device_pci_id(index) < 0:
        return _LOST
    processes = _processes(index)
    watts = (
        rocml.smi_get_device_average_power(index) if detail in (Detail.FULL, Detail.ALL) else None
    )
    return Reading(
        utilization=utilization,
        free_bytes=None if total is None or used is None else total - used,
        processes=processes,
        machine_pids=_machine_pids() if processes is None else None,
        watts=_number(watts, below=_NO_READING),
    )


def _processes(index: int) -> tuple[GPUProcess, ...] | None:
    if amdsmi := _package():
        with contextlib.suppress(Exception):  # its errors and fields differ between releases
            listed = amdsmi.amdsmi_get_gpu_process_list(rocml._get_processor_handle(index))
            sizes = {each["pid"]: _number(each["memory_usage"]["vram_mem"]) for each in listed}
            # A process that has only counted the GPUs is listed on each, with no memory.
            return tuple(GPUProcess(pid, size) for pid, size in sizes.items() if size != 0)
    return None


def _machine_pids() -> tuple[int, ...] | None:
    try:
        return tuple(rocml.smi_get_device_compute_process())
    except AttributeError:  # newer libraries lack the function
        return None
