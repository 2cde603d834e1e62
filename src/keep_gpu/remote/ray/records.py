"""A hold on Ray as its users see it, and how its state follows from that of its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from keep_gpu.status import State
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes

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
