"""Hold GPUs politely on shared machines, and hand them to your job."""

from importlib import import_module
from typing import TYPE_CHECKING

from keep_gpu.errors import (
    AllocationError,
    DeviceError,
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    ReleaseTimeoutError,
    SettingsError,
    UnavailableError,
)

if TYPE_CHECKING:
    from keep_gpu.api import (
        BaseGPUController,
        CudaGPUController,
        GlobalGPUController,
        RocmGPUController,
    )
    from keep_gpu.jobs.measure import measure
    from keep_gpu.jobs.report import GPUReport, JobReport
    from keep_gpu.status import GPUStatus, State

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "BaseGPUController",
    "CudaGPUController",
    "DeviceError",
    "GPUReport",
    "GPUStatus",
    "GlobalGPUController",
    "HoldEndedError",
    "JobReport",
    "KeepGPUError",
    "NeverFitsError",
    "NotObtainedError",
    "NotPermittedError",
    "ReleaseTimeoutError",
    "RocmGPUController",
    "SettingsError",
    "State",
    "UnavailableError",
    "measure",
]

# Loaded at first use, so that the command catches signals before it imports anything slow.
_HOMES = {
    "BaseGPUController": "api",
    "CudaGPUController": "api",
    "RocmGPUController": "api",
    "GlobalGPUController": "api",
    "GPUStatus": "status",
    "State": "status",
    "GPUReport": "jobs.report",
    "JobReport": "jobs.report",
    "measure": "jobs.measure",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ray":
            return import_module("keep_gpu.ray")
        if name in _HOMES:
            return getattr(import_module(f"keep_gpu.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'keep_gpu' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
