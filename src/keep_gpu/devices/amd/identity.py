"""What an AMD GPU is called in claims, alike under every mask and in every release."""

import os
import re

_PCI_DEVICES = "/sys/bus/pci/drivers/amdgpu"


def identify(torch_uuid: str, pci_address: str) -> str:
    """A card and its first partition go by ROCr's id, and later partitions by their address.

    Partitions may share their card's id, and a mask can hide whether they do.
    """
    if _is_later_partition(pci_address):
        return pci_address
    return _rocr_id(torch_uuid) or f"{slot_of(pci_address)}.0"


def slot_of(pci_address: str) -> str:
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
