"""AMD GPUs: counted by torch, which applies ROCm's masks, and matched to SMI by PCI address."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CDLL, byref, c_int, c_uint, c_void_p, create_string_buffer

from keep_gpu.errors import DeviceError, UnavailableError
from keep_gpu.gpus.amd import rocm_masks, smi
from keep_gpu.gpus.base import GPU, Backend, Engine, Reader
from keep_gpu.gpus.torch_engine import TorchEngine
from keep_gpu.gpus.torch_loader import in_users_program, load_torch
from keep_gpu.options import HoldSettings, MaskStyle
from keep_gpu.system import processes, spawn
from keep_gpu.system.text import first_line

MASKS = rocm_masks.MASKS

_DEVICE = "/dev/kfd"


def is_installed() -> bool:
    """Whether this looks like an AMD machine, judged without loading anything."""
    return os.path.exists(_DEVICE) or bool(smi.installed_libraries())


class AmdBackend(Backend):
    vendor = "amd"
    engines = ("torch",)
    device = _DEVICE

    def __init__(self) -> None:
        if not is_installed():
            raise UnavailableError("no AMD driver (there is no /dev/kfd)")
        self._torch = load_torch("ROCm")
        if in_users_program.is_set():
            self.gpus()  # it fails as `start_driver` would
        else:
            self.start_driver()

    def start_driver(self) -> None:
        try:
            self._torch.cuda.init()  # opens no context
        except Exception as error:
            raise UnavailableError(_why_none(first_line(error))) from None

    def gpus(self) -> list[GPU]:
        if not self._torch.cuda.is_initialized():
            if not processes.has_open(os.getpid(), _DEVICE):  # HIP does not tell if it has started
                return _seen_apart(*map(os.environ.get, MASKS)).copy()
            self.start_driver()
        if count := self._torch.cuda.device_count():
            return [self._describe(index) for index in range(count)]
        raise UnavailableError(_why_none("PyTorch counts none"))

    def _describe(self, index: int) -> GPU:
        try:
            card = self._torch.cuda.get_device_properties(index)
            address = _pci_address(index)
        except (RuntimeError, DeviceError) as error:
            return GPU(index, f"unknown-{index}", "unknown", 0, error=first_line(error))
        return GPU(
            index=index,
            uuid=_identify(str(getattr(card, "uuid", "")), address),
            name=card.name,
            total_bytes=card.total_memory,
            pci_address=address,
            integrated=bool(card.is_integrated),
        )

    def reader(self, gpu: GPU) -> Reader:
        return functools.partial(smi.read, gpu)

    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine:
        _relax_capture_mode()
        return TorchEngine(gpu, settings.relu_iterations, _private_stream())

    def mask(self, gpus: Sequence[GPU], style: MaskStyle = "numbers") -> dict[str, str | None]:
        if style == "hip":
            return rocm_masks.hip_alone(gpus)
        return rocm_masks.for_job(gpus, len(self.gpus()), style == "uuid", _rocr_knows)

    def versions(self) -> dict[str, str | None]:
        return {"hip": self._torch.version.hip}


@functools.cache
def _seen_apart(*masks: str | None) -> list[GPU]:
    """The arguments are the cache's key, as a program may set them before it starts the driver."""
    return spawn.call(_visible_gpus)


def _visible_gpus() -> list[GPU]:
    return AmdBackend().gpus()


def _why_none(cause: str) -> str:
    if in_force := rocm_masks.in_force():
        return f"no AMD GPU is visible under {in_force} ({cause})"
    if os.path.exists(_DEVICE) and not os.access(_DEVICE, os.R_OK | os.W_OK):
        return "no permission for /dev/kfd; join the group that owns it (render or video)"
    return f"ROCm finds no AMD GPU ({cause})"


def _rocr_knows(gpu: GPU) -> bool:
    """Whether the GPU's UUID can go in ROCr's mask.

    ROCr refuses a UUID that partitions share, and only SMI sees partitions that a mask hides.
    """
    slot = _slot_of(gpu.pci_address or "")
    on_its_card = [each for each in smi.addresses() if _slot_of(each) == slot]
    return gpu.uuid.startswith("GPU-") and len(on_its_card) == 1


# Calls to the HIP runtime that torch has loaded, for what torch does not expose.

_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1


def _pci_address(index: int) -> str:
    """The address with its PCI function, which tells partitions apart and which torch omits."""
    text = create_string_buffer(32)
    _call_hip("DeviceGetPCIBusId", text, len(text), index)
    return text.value.decode().lower()


def _relax_capture_mode() -> None:
    """Keep this thread's allocations and waits from spoiling another's graph capture."""
    _call_hip("ThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))


@contextmanager
def _private_stream() -> Iterator[int]:
    stream = c_void_p()
    _call_hip("StreamCreateWithFlags", byref(stream), c_uint(_STREAM_NON_BLOCKING))
    try:
        yield stream.value or 0
    finally:
        _call_hip("StreamDestroy", stream)


def _call_hip(name: str, *arguments: object) -> None:
    loaded = CDLL(None)
    if not (
        function := getattr(loaded, f"hip{name}", None) or getattr(loaded, f"cuda{name}", None)
    ):
        # Torch did not load it globally, but the lookup also follows its module's dependencies.
        function = getattr(CDLL(load_torch("ROCm")._C.__file__), f"hip{name}")
    if status := function(*arguments):
        raise DeviceError(f"hip{name} failed with error {status}")


# What an AMD GPU is called in claims, alike under every mask and in every release.

_PCI_DEVICES = "/sys/bus/pci/drivers/amdgpu"


def _identify(torch_uuid: str, pci_address: str) -> str:
    """A card and its first partition go by ROCr's id, and later partitions by their address.

    Partitions may share their card's id, and a mask can hide whether they do.
    """
    if _is_later_partition(pci_address):
        return pci_address
    return _rocr_id(torch_uuid) or f"{_slot_of(pci_address)}.0"


def _slot_of(pci_address: str) -> str:
    """The address without its function. A card's partitions have it in common."""
    return pci_address.partition(".")[0]


def _is_later_partition(pci_address: str) -> bool:
    """Whether this is a partition other than its card's first.

    Its PCI function is its partition number, and sysfs has no device at that address. The function
    alone does not tell, since a whole card can have any.
    """
    return not (pci_address.endswith(".0") or os.path.exists(f"{_PCI_DEVICES}/{pci_address}"))


def _rocr_id(torch_uuid: str) -> str | None:
    """ROCr's id, if the card has one. HIP gives 16 bytes of text, which torch prints in hex."""
    raw = bytes.fromhex(torch_uuid.replace("-", ""))
    if not raw.isascii():
        return f"GPU-{torch_uuid}"
    return f"GPU-{raw.decode()}" if re.fullmatch(rb"(?!0+$)[0-9a-fA-F]{16}", raw) else None
