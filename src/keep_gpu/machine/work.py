"""Tell people's work on a GPU from what keep-gpu itself puts there. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from keep_gpu.devices.base import GPU
from keep_gpu.machine.admission.occupancy import IN_USE_UTILIZATION, Card
from keep_gpu.status import HeldGPU, HoldStatus, Phase, State
from keep_gpu.units import GIB

_LARGEST_CONTEXT_BYTES = 1.5 * GIB  # what a hold's process may take besides its reservation


class Keeper(NamedTuple):
    """A hold on one of its GPUs."""

    hold: HoldStatus
    gpu: HeldGPU

    @classmethod
    def on(cls, gpu: GPU, hold: HoldStatus) -> "Keeper":
        held = next((each for each in hold.gpus if each.uuid == gpu.uuid), HeldGPU(uuid=gpu.uuid))
        if hold.borrows_from is not None:  # the memory and the batches are its lender's to report
            held = HeldGPU(uuid=gpu.uuid, state=State.YIELDED, held_bytes=0, own_utilization=0)
        return cls(hold, held)

    def weighs(self, used_bytes: int | None) -> bool:
        """Whether a process of this size could be nothing but this hold."""
        if used_bytes is None or self.gpu.held_bytes is None or self.hold.borrows_from is not None:
            return False
        return 0 <= used_bytes - self.gpu.held_bytes <= _LARGEST_CONTEXT_BYTES

    def has_owners_work(self, load: float | None, surplus_bytes: int) -> bool:
        """Whether its process does more than hold, as a program with a controller in it may.

        `load` and `surplus_bytes` are what the process has beyond the batches and the reservation.
        """
        if self.hold.state == "running":
            # A job has a process of its own on the GPU, unless that is a pretend one.
            return self.hold.simulated and self.hold.for_job
        if self.hold.phase is Phase.LENT and self.gpu.state == State.YIELDED:
            return True  # inside `released()`
        if self.gpu.state not in (State.WORKING, State.RESTING):
            return False
        if load and self.gpu.state == State.WORKING and self.gpu.other_utilization is not None:
            load = min(load, self.gpu.other_utilization)  # it allows for a change in its batches
        return (load or 0) >= IN_USE_UTILIZATION or surplus_bytes > _LARGEST_CONTEXT_BYTES


def beyond_batches(utilization: float | None, keepers: Sequence[Keeper]) -> float | None:
    if not utilization:
        return utilization
    for keeper in keepers:
        if keeper.gpu.own_utilization is None:
            return None
        utilization -= max(0.0, keeper.gpu.own_utilization)
    return round(max(0.0, utilization), 1)


def leaves_work_unexplained(card: Card, keepers: Sequence[Keeper], load: float | None) -> bool:
    """For a GPU that lists no process: whether there is more on it than its holds account for."""
    if not keepers:
        return card.unlisted_use is not None
    free_bytes = card.reading.free_bytes
    if free_bytes is not None and not card.gpu.integrated:
        ours = sum((each.gpu.held_bytes or 0) + _LARGEST_CONTEXT_BYTES for each in keepers)
        if card.gpu.total_bytes - free_bytes > ours:
            return True
    return (load or 0) >= IN_USE_UTILIZATION
