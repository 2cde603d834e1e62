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
    from keep_gpu.api.handles import (
        HoldHandle,
        JobHandle,
        attach,
        history,
        holds,
        list_gpus,
        start,
        submit,
    )
    from keep_gpu.api.measuring import measure
    from keep_gpu.api.notebook import UsedHold, use
    from keep_gpu.machine.listing import ListedGPU
    from keep_gpu.status import GPUStatus, HeldGPU, HoldStatus, Phase, State
    from keep_gpu.storage.history import HistoryRecord
    from keep_gpu.storage.report import GPUReport, JobReport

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
    name: module
    for module, names in {
        "api.controllers": (
            "BaseGPUController CudaGPUController GlobalGPUController RocmGPUController"
        ),
        "api.handles": "HoldHandle JobHandle attach history holds list_gpus start submit",
        "api.measuring": "measure",
        "api.notebook": "UsedHold use",
        "machine.listing": "ListedGPU",
        "status": "GPUStatus HeldGPU HoldStatus Phase State",
        "storage.history": "HistoryRecord",
        "storage.report": "GPUReport JobReport",
    }.items()
    for name in names.split()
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
