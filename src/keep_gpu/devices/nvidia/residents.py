"""Desktops and MPS servers, which NVML lists as compute processes although they are not work."""

import re

from keep_gpu.devices.base import GPUProcess
from keep_gpu.system import processes
from keep_gpu.units import GIB, MIB

MPS_SERVER = "nvidia-cuda-mps"  # cut to 15 bytes, as /proc gives names

# Desktops and remote-desktop servers open a CUDA context, mostly for the video encoder.
_DESKTOP_NAME = (
    r"Xorg|Xwayland|Xvnc|anydesk|dcvagent|mutter|nautilus|nxnode(\.bin)?|plasmashell|rustdesk"
    r"|sunshine|xrdp|(gnome|gsd|mutter|snapd|xdg-desktop|xrdp)-.*|kwin_.*"
)
_MOST_DESKTOP_BYTES = 2 * GIB
_LEAST_JOB_BYTES = 200 * MIB  # a job's context alone takes more


def is_mps_server(process: GPUProcess) -> bool:
    return processes.name(process.pid) == MPS_SERVER


def is_desktop(process: GPUProcess, renders: bool) -> bool:
    """Whether it is part of a desktop. `renders`: it also does graphics, as real work may."""
    if re.fullmatch(_DESKTOP_NAME, processes.name(process.pid) or ""):
        return (process.used_bytes or 0) < _MOST_DESKTOP_BYTES
    return renders and process.used_bytes is not None and process.used_bytes < _LEAST_JOB_BYTES
