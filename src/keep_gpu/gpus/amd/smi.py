"""AMD's telemetry, through pyrsmi and around its traps."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from keep_gpu.gpus.base import GPU, Detail, GPUProcess, Library, Reading
from keep_gpu.gpus.monitor import HUNG_SECONDS
from keep_gpu.system.text import first_line
from keep_gpu.units import MIB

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
        rocml.rocm_lib = rocml.rocm_lib or _open_library()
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
            return users_in(listed, gpu.integrated)
    return None


def _machine_pids() -> tuple[int, ...] | None:
    try:
        return tuple(rocml.smi_get_device_compute_process())
    except AttributeError:  # newer libraries lack the function
        return None


# Find AMD SMI's library. pyrsmi looks only for the bare name, and only in a system ROCm.

_LIBRARY = "libamd_smi.so"


def installed_libraries() -> list[Path]:
    """The copies in ROCm's wheels, and then in the system's ROCm. Nothing is loaded."""
    wheel = importlib.util.find_spec("_rocm_sdk_core")
    roots = list(wheel.submodule_search_locations or ()) if wheel else []
    roots.append(os.environ.get("ROCM_PATH", "/opt/rocm"))
    copies = []
    for root in roots:
        with suppress(OSError):
            copies += sorted(Path(root).glob(f"lib*/{_LIBRARY}*"))
    return copies


def _open_library() -> ctypes.CDLL:
    """The first copy that loads. Raises `OSError` with the first failure if none does."""
    failures = []
    for candidate in _library_candidates():
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            failures.append(error)
    raise failures[0]


def _library_candidates() -> Iterator[str]:
    yield from _mapped_libraries()  # a second copy's symbols would clash with it
    yield from map(str, installed_libraries())
    yield _LIBRARY
    # Distributions keep the bare name for a development package. This search runs programs.
    from ctypes.util import find_library

    if soname := find_library("amd_smi"):
        yield soname


def _mapped_libraries() -> set[str]:
    """The copies that torch or the host program has loaded."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return set()
    return {line[line.index("/") :] for line in lines if f"/{_LIBRARY}" in line}


# Who uses a GPU, from a process list of AMD's `amdsmi` package.

# A process that has only opened the driver is listed on every GPU, with no VRAM and at most a
# little system memory. The bound is a guess, well below what a context takes.
_ONLOOKER_BYTES = 32 * MIB


def users_in(listed: Iterable[Mapping[str, Any]], integrated: bool) -> tuple[GPUProcess, ...]:
    sizes = {each["pid"]: _used_bytes(each, integrated) for each in listed}
    return tuple(GPUProcess(pid, size) for pid, size in sizes.items() if size != 0)


def _used_bytes(process: Mapping[str, Any], integrated: bool) -> int | None:
    usage = process["memory_usage"]
    figures = usage.get("vram_mem"), usage.get("gtt_mem"), process.get("mem")
    vram, gtt, in_all = (each if isinstance(each, int) else None for each in figures)  # or "N/A"
    if vram and not integrated:
        return vram
    # An MI300A has no VRAM to show: its jobs' memory is under `gtt_mem`, or only under `mem`.
    size = max((vram or 0) + (gtt or 0), in_all or 0)
    if vram or size > _ONLOOKER_BYTES:
        return size
    return None if vram is None and in_all is None else 0
