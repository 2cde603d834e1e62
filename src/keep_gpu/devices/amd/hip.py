"""Calls to the HIP runtime that torch has loaded, for what torch does not expose."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, byref, c_int, c_uint, c_void_p, create_string_buffer

from keep_gpu.devices.pytorch.loader import load_torch
from keep_gpu.errors import DeviceError

_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1


def pci_address(index: int) -> str:
    """The address with its PCI function, which tells partitions apart and which torch omits."""
    text = create_string_buffer(32)
    _call("DeviceGetPCIBusId", text, len(text), index)
    return text.value.decode().lower()


def relax_capture_mode() -> None:
    """Keep this thread's allocations and waits from spoiling another's graph capture."""
    _call("ThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))


@contextmanager
def private_stream() -> Iterator[int]:
    stream = c_void_p()
    _call("StreamCreateWithFlags", byref(stream), c_uint(_STREAM_NON_BLOCKING))
    try:
        yield stream.value or 0
    finally:
        _call("StreamDestroy", stream)


def _call(name: str, *arguments: object) -> None:
    loaded = CDLL(None)
    if not (
        function := getattr(loaded, f"hip{name}", None) or getattr(loaded, f"cuda{name}", None)
    ):
        # Torch did not load it globally, but the lookup also follows its module's dependencies.
        function = getattr(CDLL(load_torch("ROCm")._C.__file__), f"hip{name}")
    if status := function(*arguments):
        raise DeviceError(f"hip{name} failed with error {status}")
