"""AMD's telemetry, through pyrsmi and around its traps."""

import contextlib
import ctypes
import functools
import importlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from keep_gpu.devices.amd import processes, smi_library
from keep_gpu.devices.base import GPU, Detail, GPUProcess, Library, Reading
from keep_gpu.devices.monitor import HUNG_SECONDS
from keep_gpu.system.text import first_line

rocml = Library("pyrsmi.rocml")

_NO_READING = 0xFFFF
_ADDRESS_TIMEOUT_SECONDS = 0.5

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
_NO_ANSWER = "the telemetry does not answer"
_LOST = Reading(error="the GPU is lost (AMD SMI gets no answer from it)", lost=True)


class _Muted:
    """A stdout that drops what this thread writes, and passes on what the host program does."""

    def __init__(self) -> None:
        self._stdout, self._thread = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stdout.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


def _why_not_started() -> str | None:
    """Why the library cannot be used, if it cannot."""
    # The handle list is written under this lock, and only read afterwards.
    if not _starting.acquire(timeout=HUNG_SECONDS):
        return _NO_ANSWER
    try:
        return _start()
    finally:
        _starting.release()


@functools.cache
def _start() -> str | None:
    """Start the library once, and say why not if it fails.

    It is never shut down: that would invalidate the host program's handles too.
    """
    from pyrsmi import rocml  # the module itself, to set its attributes

    # It calls `logging.error` and the like, which would configure the host's root logger.
    rocml.logging = logging.Logger("pyrsmi", level=logging.CRITICAL + 1)
    # It wants a descriptor behind sys.stderr, to blank it for the whole process for a moment.
    rocml._suppress_stderr = contextlib.nullcontext
    try:
        with contextlib.redirect_stdout(_Muted()), _without_a_broken_package():
            _load_library(rocml)
            rocml.smi_initialize()
    except Exception as error:
        return f"AMD SMI does not start: {first_line(error)}"
    _learn_addresses()
    return None


@contextlib.contextmanager
def _without_a_broken_package() -> Iterator[None]:
    """Let pyrsmi go on to the library, which it does only after an `ImportError`.

    An `amdsmi` package that misses its library, or has another version, prints and raises others.
    """
    modules: dict[str, Any] = sys.modules
    with contextlib.ExitStack() as undo:
        try:
            importlib.import_module("amdsmi")
        except Exception:
            if "amdsmi" not in modules:
                modules["amdsmi"] = None  # which makes importing it an ImportError
                undo.callback(modules.pop, "amdsmi")
        yield


def _load_library(rocml: Any) -> None:
    try:
        rocml.rocm_lib = rocml.rocm_lib or smi_library.load()
    except OSError:
        if sys.modules["amdsmi"] is None:
            raise
        return  # the package serves without it
    for name, types in _SIGNATURES.items():
        if hasattr(rocml.rocm_lib, name):
            getattr(rocml.rocm_lib, name).argtypes = types


def _learn_addresses() -> None:
    """Ask each GPU apart, so that one which hangs does not hide the others."""

    def learn(index: int) -> None:
        if (pci := rocml.smi_get_device_pci_id(index)) >= 0:
            _addresses.setdefault(_pci_address(pci), index)
        else:
            _refused.add(index)
        _unanswered.discard(index)

    count = rocml.smi_get_device_count()
    _unanswered.update(range(count))
    threads = [threading.Thread(target=learn, args=(each,), daemon=True) for each in range(count)]
    deadline = time.monotonic() + _ADDRESS_TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _pci_address(pci_id: int) -> str:
    domain = pci_id >> (32 if _package() else 16)
    bus, device, function = pci_id >> 8 & 0xFF, pci_id >> 3 & 0x1F, pci_id & 0x7
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def _package() -> Any:
    """AMD's own `amdsmi` package, if pyrsmi is going through it."""
    return sys.modules.get("amdsmi") if getattr(rocml, "_using_amdsmi_package", False) else None


def _number(value: object, below: float = float("inf")) -> Any:
    """Without a reading pyrsmi gives -1, 65535 or "N/A"."""
    return value if isinstance(value, int | float) and 0 <= value < below else None


def addresses() -> list[str]:
    """The PCI address of every GPU on the machine, whatever the masks. Empty if unknown."""
    return [] if _why_not_started() or _unanswered or _refused else list(_addresses)


def read(gpu: GPU, detail: Detail) -> Reading:
    if gpu.pci_address is None:
        return Reading(error=gpu.error)
    if error := _why_not_started():
        return Reading(error=error)
    index = _addresses.get(gpu.pci_address)
    if index is None:
        if _unanswered:
            return Reading(error=_NO_ANSWER)
        return _LOST if _refused else Reading(error=f"AMD SMI has no GPU at {gpu.pci_address}")
    utilization = _number(rocml.smi_get_device_utilization(index), below=101)
    total = _number(rocml.smi_get_device_memory_total(index))
    used = _number(rocml.smi_get_device_memory_used(index))
    if utilization is None and used is None and rocml.smi_get_device_pci_id(index) < 0:
        return _LOST
    listed = _processes(gpu, index)
    return Reading(
        utilization=utilization,
        free_bytes=None if total is None or used is None else _free_bytes(gpu, total, used),
        processes=listed,
        machine_pids=_machine_pids() if listed is None else None,
        watts=_watts(index) if detail in (Detail.FULL, Detail.ALL) else None,
    )


def _free_bytes(gpu: GPU, total: int, used: int) -> int:
    # An MI300X's partition, which has half of the card at most, is given the card's total.
    is_the_cards = total > 1.5 * gpu.total_bytes
    return max(0, (gpu.total_bytes if is_the_cards else total) - used)


def _watts(index: int) -> float | None:
    """The current or else the average power. pyrsmi would report "no reading" as a figure."""
    with contextlib.suppress(Exception):  # the package's errors differ between releases
        figures = _current_and_average_power(rocml._get_processor_handle(index))
        return next((float(each) for each in figures if _number(each, below=_NO_READING)), None)
    return None


def _current_and_average_power(handle: Any) -> list[Any]:
    if amdsmi := _package():
        record = amdsmi.amdsmi_get_power_info(handle)
        return [record.get("current_socket_power"), record.get("average_socket_power")]
    words = (ctypes.c_uint32 * 128)()  # more than any release's record
    if rocml.rocm_lib.amdsmi_get_power_info(handle, words):
        return []
    # ROCm 6.4, the first with this function, put 64 bits before the two figures. In an older
    # record, what pyrsmi reads in their place are voltages.
    since_6_4 = hasattr(rocml.rocm_lib, "amdsmi_get_gpu_enumeration_info")
    return words[2:4] if since_6_4 else words[0:2]


def _processes(gpu: GPU, index: int) -> tuple[GPUProcess, ...] | None:
    if amdsmi := _package():
        with contextlib.suppress(Exception):  # its errors and fields differ between releases
            listed = amdsmi.amdsmi_get_gpu_process_list(rocml._get_processor_handle(index))
            return processes.users(listed, gpu.integrated)
    return None


def _machine_pids() -> tuple[int, ...] | None:
    try:
        return tuple(rocml.smi_get_device_compute_process())
    except AttributeError:  # newer libraries lack the function
        return None
