"""What a hold asks of the cluster, and of the controller on each of its GPUs."""

import os
from dataclasses import dataclass, field
from typing import Any

from keep_gpu.parsers import MAX_NAME_BYTES, checked, one_of, whole_number
from keep_gpu.settings import HoldSettings

STRATEGIES = ("pack", "spread", "strict-pack", "strict-spread")

# The keeper sees to the rest, such as waiting and expiring, for the hold as a whole.
_PER_GPU_SETTINGS = (
    "vram_to_keep",
    "interval",
    "busy_threshold",
    "target_utilization",
    "max_allocation_retries",
    "engine",
    "share",
    "settle",
    "yield_to",
)


@dataclass(frozen=True)
class Shape:
    """The bundles of a placement group: those of one CPU first, then one for each GPU."""

    gpus: int
    cpus_per_gpu: int = 1
    cpu_bundles: int = 0
    strategy: str = "pack"

    @classmethod
    def parse(cls, gpus: int, cpus_per_gpu: str, cpu_bundles: str, strategy: str) -> "Shape":
        return cls(
            gpus,
            checked("--cpus-per-gpu", whole_number(0, 1024), cpus_per_gpu),
            checked("--cpu-bundles", whole_number(0, 1024), cpu_bundles),
            checked("--strategy", one_of(*STRATEGIES), strategy.replace("_", "-")),
        )

    @property
    def cpus(self) -> int:
        return self.gpus * self.cpus_per_gpu + self.cpu_bundles

    @property
    def bundles(self) -> list[dict[str, float]]:
        with_gpu = {"GPU": 1.0, "CPU": self.cpus_per_gpu} if self.cpus_per_gpu else {"GPU": 1.0}
        return [{"CPU": 1.0}] * self.cpu_bundles + [with_gpu] * self.gpus

    @property
    def gpu_bundles(self) -> range:
        return range(self.cpu_bundles, self.cpu_bundles + self.gpus)


@dataclass(frozen=True)
class Request:
    name: str
    user: str
    shape: Shape
    settings: HoldSettings
    token: str = field(default_factory=lambda: os.urandom(3).hex())

    def controller_options(self, bundle: int) -> dict[str, Any]:
        """The settings of one bundle's controller.

        Its name and note tell the people on that machine which Ray hold it is part of.
        """
        suffix = f"@ray-{self.token}-{bundle}"
        stem = self.name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore")
        return {setting: getattr(self.settings, setting) for setting in _PER_GPU_SETTINGS} | {
            "name": stem + suffix,
            "note": self.settings.note or f"part of {self.user}'s Ray hold {self.name}",
        }
