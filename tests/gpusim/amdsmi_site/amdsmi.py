"""AMD's `amdsmi` package, as far as pyrsmi and keep-gpu call it. README.md has its variants."""

import ctypes
import enum
import json
import os
from ctypes import byref, c_uint32, c_uint64, c_void_p

VARIANT = os.environ["GPUSIM_AMDSMI"]
NOT_AVAILABLE = 0xFFFF
OPENING_BYTES = 2 * 2**20  # of system memory, for a process that has only opened the driver

if VARIANT == "broken":
    print("Unable to find libamd_smi.so")
    raise KeyError("libamd_smi.so")

_library = ctypes.CDLL(os.environ["GPUSIM_LIBRARY"])
_library.gpusim_report.restype = ctypes.c_char_p


class AmdSmiMemoryType(enum.IntEnum):
    VRAM = 0


class AmdSmiLibraryException(Exception):
    pass


def _call(name, *arguments):
    if status := getattr(_library, f"amdsmi_{name}")(*arguments):
        raise AmdSmiLibraryException(status)


def _get(kind, name, handle, *arguments):
    out = kind()
    _call(name, c_void_p(handle), *arguments, byref(out))
    return out


def _or_not_available(value):
    return "N/A" if value == NOT_AVAILABLE else value


def amdsmi_init():
    _call("init", c_uint64(2))


def amdsmi_get_processor_handles():
    count, handles = c_uint32(64), (c_void_p * 64)()
    _call("get_socket_handles", byref(count), handles)
    return handles[: count.value]


def amdsmi_get_gpu_device_bdf(handle):
    bdf = _get(c_uint64, "get_gpu_device_bdf", handle).value
    return f"0000:{bdf >> 8:02x}:00.{bdf & 7}"


def amdsmi_get_gpu_activity(handle):
    return {"gfx_activity": _or_not_available(_get(c_uint32 * 2, "get_gpu_activity", handle)[0])}


def amdsmi_get_gpu_memory_total(handle, kind):
    return _get(c_uint64, "get_gpu_memory_total", handle, kind).value


def amdsmi_get_gpu_memory_usage(handle, kind):
    return _get(c_uint64, "get_gpu_memory_usage", handle, kind).value


def amdsmi_get_power_info(handle):
    current, average = map(_or_not_available, _get(c_uint32 * 6, "get_power_info", handle)[2:4])
    return {"current_socket_power": current, "average_socket_power": average}


def amdsmi_get_gpu_process_list(handle):
    """A process with a context anywhere is listed on every GPU, and so is the caller."""
    gpus = json.loads(_library.gpusim_report(os.environb[b"GPUSIM_STATE"]))["gpus"]
    ours = gpus[amdsmi_get_processor_handles().index(handle)]
    sizes = {each["pid"]: each["bytes"] for each in ours["processes"]}
    pids = {os.getpid()} | {each["pid"] for gpu in gpus for each in gpu["processes"]}
    return [_process(pid, sizes.get(pid, 0)) for pid in sorted(pids)]


def _process(pid, size):
    vram, gtt = (size, OPENING_BYTES) if VARIANT == "vram" else (0, size or OPENING_BYTES)
    usage = {"vram_mem": vram, "gtt_mem": gtt, "cpu_mem": 0}
    return {"pid": pid, "mem": vram + gtt, "memory_usage": usage}
