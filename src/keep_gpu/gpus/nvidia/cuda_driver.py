"""The CUDA driver library, through ctypes.

That is deliberate. We need about twenty functions, which every driver from the CUDA 11 era on
has, and a binding of our own cannot clash with the CUDA bindings that the user's torch pins.
Every signature is declared here, and every status is checked.
"""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from keep_gpu.errors import DeviceError

LIBRARY = "libcuda.so.1"

_Device = c_int
_Handle = c_void_p  # a context, module, function, stream or event
_Address = c_uint64

_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(_Device), c_int],
    "cuDeviceGetName": [c_char_p, c_int, _Device],
    "cuDeviceGetUuid": [c_char_p, _Device],
    "cuDeviceGetUuid_v2": [c_char_p, _Device],
    "cuDeviceGetPCIBusId": [c_char_p, c_int, _Device],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, _Device],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), _Device],
    "cuDevicePrimaryCtxRetain": [POINTER(_Handle), _Device],
    "cuDevicePrimaryCtxRelease_v2": [_Device],
    "cuCtxCreate_v2": [POINTER(_Handle), c_uint, _Device],
    "cuCtxDestroy_v2": [_Handle],
    "cuCtxSetLimit": [c_int, c_size_t],
    "cuCtxSetCurrent": [_Handle],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemAlloc_v2": [POINTER(_Address), c_size_t],
    "cuMemFree_v2": [_Address],
    "cuMemcpyHtoD_v2": [_Address, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, _Address, c_size_t],
    "cuModuleLoadData": [POINTER(_Handle), c_char_p],
    "cuModuleGetFunction": [POINTER(_Handle), _Handle, c_char_p],
    "cuModuleUnload": [_Handle],
    # The function; grid x, y, z; block x, y, z; shared bytes; the stream; parameters; extras.
    "cuLaunchKernel": [_Handle, *[c_uint] * 7, _Handle, POINTER(c_void_p), POINTER(c_void_p)],
    "cuStreamCreate": [POINTER(_Handle), c_uint],
    "cuStreamDestroy_v2": [_Handle],
    "cuEventCreate": [POINTER(_Handle), c_uint],
    "cuEventRecord": [_Handle, _Handle],
    "cuEventSynchronize": [_Handle],
    "cuEventDestroy_v2": [_Handle],
}

ATTRIBUTE_INTEGRATED = 18
ATTRIBUTE_COMPUTE_MODE = 20
COMPUTE_MODE_EXCLUSIVE = 3
CAPTURE_MODE_RELAXED = 2
CONTEXT_BLOCKING_SYNC = 4
LIMIT_STACK, LIMIT_PRINTF_FIFO, LIMIT_MALLOC_HEAP = 0, 1, 2
STREAM_NON_BLOCKING = 1
EVENT_BLOCKING_SYNC = 1
EVENT_DISABLE_TIMING = 2


class Status(IntEnum):
    """The statuses that callers tell apart."""

    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    NOT_FOUND = 500
    SYSTEM_DRIVER_MISMATCH = 803
    COMPAT_NOT_SUPPORTED = 804


class DriverError(DeviceError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


@functools.cache
def _function(name: str) -> Any:
    """Bound at first use, so that a driver which lacks one function still serves the others."""
    try:
        function = _library()[name]
    except AttributeError:
        raise DriverError(f"this CUDA driver has no {name}", Status.NOT_FOUND) from None
    function.argtypes, function.restype = _SIGNATURES[name], c_int
    return function


def call(name: str, *arguments: object) -> None:
    """Call a driver function. Raises `DriverError`, or `OSError` if there is no driver."""
    if status := _function(name)(*arguments):
        text = c_char_p()
        unknown = _function("cuGetErrorString")(status, text) or not text.value
        meaning = "unknown error" if unknown else (text.value or b"").decode(errors="replace")
        raise DriverError(f"{meaning} (CUDA error {status} from {name})", status)


def get(name: str, *arguments: object) -> int:
    """Call a function whose first parameter receives a number or a handle, and return that."""
    result = _SIGNATURES[name][0]._type_()
    call(name, result, *arguments)
    return int(result.value)


def relax_capture_mode() -> None:
    """Keep this thread's allocations and waits from spoiling another thread's graph capture."""
    call("cuThreadExchangeStreamCaptureMode", c_int(CAPTURE_MODE_RELAXED))
