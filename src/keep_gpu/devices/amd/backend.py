"""AMD GPUs: counted by torch, which applies ROCm's masks, and matched to SMI by PCI address."""

import functools
import os
from collections.abc import Sequence

from keep_gpu.devices.amd import hip, identity, masks, smi, smi_library
from keep_gpu.devices.base import GPU, Backend, Engine, MaskStyle, Reader
from keep_gpu.devices.pytorch.engine import TorchEngine
from keep_gpu.devices.pytorch.loader import in_users_program, load_torch
from keep_gpu.errors import DeviceError, UnavailableError
from keep_gpu.settings import HoldSettings
from keep_gpu.system import detach
from keep_gpu.system.text import first_line

MASKS = masks.MASKS


def is_installed() -> bool:
    """Whether this looks like an AMD machine, judged without loading anything."""
    return os.path.exists("/dev/kfd") or bool(smi_library.installed())


class AmdBackend(Backend):
    vendor = "amd"
    engines = ("torch",)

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
            return _seen_apart(*map(os.environ.get, MASKS)).copy()
        if count := self._torch.cuda.device_count():
            return [self._describe(index) for index in range(count)]
        raise UnavailableError(_why_none("PyTorch counts none"))

    def _describe(self, index: int) -> GPU:
        try:
            card = self._torch.cuda.get_device_properties(index)
            address = hip.pci_address(index)
        except (RuntimeError, DeviceError) as error:
            return GPU(index, f"unknown-{index}", "unknown", 0, error=first_line(error))
        return GPU(
            index=index,
            uuid=identity.identify(str(getattr(card, "uuid", "")), address),
            name=card.name,
            total_bytes=card.total_memory,
            pci_address=address,
            integrated=bool(card.is_integrated),
        )

    def reader(self, gpu: GPU) -> Reader:
        return functools.partial(smi.read, gpu)

    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine:
        hip.relax_capture_mode()
        return TorchEngine(gpu, settings.relu_iterations, hip.private_stream())

    def mask(self, gpus: Sequence[GPU], style: MaskStyle = "numbers") -> dict[str, str | None]:
        if style == "hip":
            return masks.hip_alone(gpus)
        return masks.for_job(gpus, len(self.gpus()), style == "uuid", _rocr_knows)

    def versions(self) -> dict[str, str | None]:
        return {"hip": self._torch.version.hip}


@functools.cache
def _seen_apart(*masks: str | None) -> list[GPU]:
    """The arguments are the cache's key, as a program may set them before it starts the driver."""
    return detach.call(_visible_gpus)


def _visible_gpus() -> list[GPU]:
    return AmdBackend().gpus()


def _why_none(cause: str) -> str:
    if in_force := masks.in_force():
        return f"no AMD GPU is visible under {in_force} ({cause})"
    if os.path.exists("/dev/kfd") and not os.access("/dev/kfd", os.R_OK | os.W_OK):
        return "no permission for /dev/kfd; join the group that owns it (render or video)"
    return f"ROCm finds no AMD GPU ({cause})"


def _rocr_knows(gpu: GPU) -> bool:
    """Whether the GPU's UUID can go in ROCr's mask.

    ROCr refuses a UUID that partitions share, and only SMI sees partitions that a mask hides.
    """
    slot = identity.slot_of(gpu.pci_address or "")
    on_its_card = [each for each in smi.addresses() if identity.slot_of(each) == slot]
    return gpu.uuid.startswith("GPU-") and len(on_its_card) == 1
