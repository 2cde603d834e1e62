"""A hold on Ray as it is asked for, and as its users see it. Pure, and works without Ray."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from keep_gpu.options import MAX_NAME_BYTES, HoldSettings, checked, one_of, whole_number
from keep_gpu.status import State
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes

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


HoldState = Literal["pending", "allocating", "holding", "lent", "degraded", "unresponsive"]

# A GPU has its controller's state, or one of these when there is no word from the controller.
MISSING = "missing"
UNRESPONSIVE = "unresponsive"

_TROUBLE = (State.FAILED, State.RELEASED, UNRESPONSIVE)


@dataclass(frozen=True, kw_only=True)
class RayGPUStatus:
    """One GPU of a hold. Unknown is `None`."""

    bundle: int
    node: str | None = None
    uuid: str | None = None
    state: str
    reason: str
    held_bytes: int | None = 0


@dataclass(frozen=True, kw_only=True)
class RayHoldStatus:
    """A snapshot of a hold. `expires_at` is ISO 8601 in UTC."""

    name: str
    state: HoldState
    reason: str
    user: str | None = None
    note: str | None = None
    expires_at: str | None = None
    gpus: tuple[RayGPUStatus, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One bundle of a lent hold. `options` give a task or actor all of it, and pin it there."""

    bundle: int
    node: str
    gpus: int
    cpus: int
    options: dict[str, Any] = field(repr=False)


def summarize(
    gpus: Sequence[RayGPUStatus], missing: Sequence[str], borrower: str | None
) -> tuple[HoldState, str]:
    """The state and reason of a hold that has been placed. `missing` tells of lost bundles."""
    loan = [f"lent to {borrower}"] if borrower else []
    if troubles := [*missing, *(_account(gpu) for gpu in gpus if gpu.state in _TROUBLE)]:
        return "degraded", "; ".join(troubles + loan)
    if loan:
        return "lent", loan[0]
    if late := [gpu for gpu in gpus if gpu.state == State.ALLOCATING]:
        return "allocating", f"{len(gpus) - len(late)} of {len(gpus)} held; {_account(late[0])}"
    held = format_bytes(sum(gpu.held_bytes or 0 for gpu in gpus))
    nodes = plural(len({gpu.node for gpu in gpus}), "node")
    return "holding", f"{held} on {plural(len(gpus), 'GPU')} of {nodes}"


def _account(gpu: RayGPUStatus) -> str:
    return f"bundle {gpu.bundle} on {gpu.node}: {gpu.reason}"
