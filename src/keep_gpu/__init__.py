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
    from keep_gpu.api.controllers import (
        BaseGPUController,
        CudaGPUController,
        GlobalGPUController,
        RocmGPUController,
    )
    from keep_gpu.api.handles import HoldHandle, attach, history, holds, list_gpus, start
    from keep_gpu.api.jobs import JobHandle, submit
    from keep_gpu.api.notebook import UsedHold, use
    from keep_gpu.jobs.measure import measure
    from keep_gpu.machine.listing import ListedGPU
    from keep_gpu.reports.history import HistoryRecord
    from keep_gpu.reports.report import GPUReport, JobReport
    from keep_gpu.status import GPUStatus, HeldGPU, HoldStatus, Phase, State

__version__ = "0.3.0"

__all__ = [
    "AllocationError",
    "BaseGPUController",
    "CudaGPUController",
    "DeviceError",
    "GPUReport",
    "GPUStatus",
    "GlobalGPUController",
    "HeldGPU",
    "HistoryRecord",
    "HoldEndedError",
    "HoldHandle",
    "HoldStatus",
    "JobHandle",
    "JobReport",
    "KeepGPUError",
    "ListedGPU",
    "NeverFitsError",
    "NotObtainedError",
    "NotPermittedError",
    "Phase",
    "ReleaseTimeoutError",
    "RocmGPUController",
    "SettingsError",
    "State",
    "UnavailableError",
    "UsedHold",
    "attach",
    "history",
    "holds",
    "list_gpus",
    "measure",
    "start",
    "submit",
    "use",
]

# Loaded at first use, so that the command catches signals before it imports anything slow.
_HOMES = {
    "BaseGPUController": "api.controllers",
    "CudaGPUController": "api.controllers",
    "RocmGPUController": "api.controllers",
    "GlobalGPUController": "api.controllers",
    "GPUStatus": "status",
    "State": "status",
    "GPUReport": "reports.report",
    "JobReport": "reports.report",
    "JobHandle": "api.jobs",
    "submit": "api.jobs",
    "measure": "jobs.measure",
    "HoldHandle": "api.handles",
    "attach": "api.handles",
    "history": "api.handles",
    "holds": "api.handles",
    "list_gpus": "api.handles",
    "start": "api.handles",
    "UsedHold": "api.notebook",
    "use": "api.notebook",
    "HistoryRecord": "reports.history",
    "ListedGPU": "machine.listing",
    "HeldGPU": "status",
    "HoldStatus": "status",
    "Phase": "status",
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
