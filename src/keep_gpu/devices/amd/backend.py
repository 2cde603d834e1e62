"""AMD GPUs: counted by torch, which applies ROCm's masks, and matched to SMI by PCI address."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CDLL, byref, c_int, c_uint, c_void_p
from typing import Any

from keep_gpu.devices.base import GPU, Backend, Engine, Reader
from keep_gpu.devices.pytorch.loader import load_torch
from keep_gpu.errors import DeviceError, UnavailableError
from keep_gpu.settings import HoldSettings
from keep_gpu.system.text import first_line

MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1


def is_installed() -> bool:
    """Whether this looks like an AMD machine, judged without loading anything."""
    root = os.environ.get("ROCM_PATH", "/opt/rocm")
    signs = ("/dev/kfd", f"{root}/lib/libamd_smi.so", f"{root}/lib64/libamd_smi.so")
    return any(map(os.path.exists, signs))


class AmdBackend(Backend):
    vendor = "amd"
    engines = ("torch",)

    def __init__(self) -> None:
        if not is_installed():
            raise UnavailableError("no AMD driver (there is no /dev/kfd)")
        self._torch = load_torch("ROCm")
        try:
            self._torch.cuda.init()  # opens no context
        except Exception as error:
            raise UnavailableError(_why_none(first_line(error))) from None

    def gpus(self) -> list[GPU]:
        if count := self._torch.cuda.device_count():
            return [self._describe(index) for index in range(count)]
        raise UnavailableError(_why_none("PyTorch counts none"))

    def _describe(self, index: int) -> GPU:
        from keep_gpu.devices.amd.smi import pci_address

        try:
            card = self._torch.cuda.get_device_properties(index)
        except RuntimeError as error:
            return GPU(index, f"unknown-{index}", "unknown", 0, error=first_line(error))
        address = None
        if hasattr(card, "pci_bus_id"):
            address = pci_address(card.pci_domain_id, card.pci_bus_id, card.pci_device_id)
        return GPU(
            index=index,
            uuid=_uuid(card) or address or f"unknown-{index}",
            name=card.name,
            total_bytes=card.total_memory,
            pci_address=address,
            integrated=bool(card.is_integrated),
        )

    def reader(self, gpu: GPU) -> Reader:
        from keep_gpu.devices.amd import smi

        return functools.partial(smi.read, gpu)

    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine:
        from keep_gpu.devices.pytorch.engine import TorchEngine

        # Relaxed, this thread's allocations and waits do not spoil another's graph capture.
        _call_runtime("ThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))
        return TorchEngine(gpu, settings.relu_iterations, _private_stream())

    def mask(self, gpus: Sequence[GPU], by_uuid: bool = False) -> dict[str, str | None]:
        # HIP's mask picks from what ROCr's leaves, and CUDA's stands in where it is unset.
        current = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
        entries = list(dict.fromkeys(map(str.strip, current.split(",")))) if current else None
        chosen = ",".join(entries[gpu.index] if entries else str(gpu.index) for gpu in gpus)
        return {"HIP_VISIBLE_DEVICES": chosen, "CUDA_VISIBLE_DEVICES": chosen}

    def versions(self) -> dict[str, str | None]:
        return {"hip": self._torch.version.hip}


def _why_none(cause: str) -> str:
    if masks := [f"{name}={os.environ[name]!r}" for name in MASKS if name in os.environ]:
        return f"no AMD GPU is visible under {' and '.join(masks)} ({cause})"
    if os.path.exists("/dev/kfd") and not os.access("/dev/kfd", os.R_OK | os.W_OK):
        return "no permission for /dev/kfd; join the group that owns it (render or video)"
    return f"ROCm finds no AMD GPU ({cause})"


def _uuid(card: Any) -> str | None:
    """ROCr's id, which HIP hands over as 16 bytes of text. Some cards have none."""
    text = str(getattr(card, "uuid", ""))
    raw = bytes.fromhex(text.replace("-", ""))
    if not raw.isascii():
        return f"GPU-{text}"
    return f"GPU-{raw.decode()}" if re.fullmatch(rb"(?!0+$)[0-9a-fA-F]{16}", raw) else None


@contextmanager
def _private_stream() -> Iterator[int]:
    stream = c_void_p()
    _call_runtime("StreamCreateWithFlags", byref(stream), c_uint(_STREAM_NON_BLOCKING))
    try:
        yield stream.value or 0
    finally:
        _call_runtime("StreamDestroy", stream)


def _call_runtime(name: str, *arguments: object) -> None:
    """Call the GPU runtime that torch has loaded, for what torch does not expose."""
    loaded = CDLL(None)
    if not (
        function := getattr(loaded, f"hip{name}", None) or getattr(loaded, f"cuda{name}", None)
    ):
        # Torch did not load it globally, but the lookup also follows its module's dependencies.
        function = getattr(CDLL(load_torch("ROCm")._C.__file__), f"hip{name}")
    if status := function(*arguments):
        raise DeviceError(f"hip{name} failed with error {status}")
