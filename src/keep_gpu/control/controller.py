"""Where one GPU's thread meets the rest of its hold: orders go in, and status comes out."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keep_gpu.control.policy import Loan, Memory, Plan
from keep_gpu.control.reservation import Reservation
from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Orders:
    loan: Loan | None = None
    stop: str | None = None  # why


def blank_status(gpu: GPU, state: State, reason: str) -> GPUStatus:
    return GPUStatus(
        index=gpu.index, uuid=gpu.uuid, state=state, reason=reason, simulated=gpu.simulated
    )


class GPUController:
    """Records are replaced whole and never changed, so neither side needs a lock to read them."""

    def __init__(self, gpu: GPU, name: str, dedicated: bool, changed: Callable[[], None]) -> None:
        self.gpu = gpu
        self.hold_name = name
        self.dedicated = dedicated  # this process runs nothing on the GPU but the hold
        self.orders = Orders()
        self.status = blank_status(gpu, State.ALLOCATING, "reserving memory")
        self.error: KeepGPUError | None = None
        self.context_bytes = 0
        self.stranger: str | None = None  # another user's process that has come since
        self.due = time.monotonic()  # when the thread should next be heard from
        self._obeyed: Orders | None = None
        self._changed = changed
        self._bell: Mailbox[Orders] = Mailbox()

    # For the hold

    def start(self, loop: Callable[["GPUController"], None]) -> None:
        name = f"keep-gpu-{self.gpu.index}"
        threading.Thread(target=loop, args=(self,), name=name, daemon=True).start()

    def lend(self, loan: Loan | None) -> None:
        self._order(replace(self.orders, loan=loan))

    def stop(self, reason: str) -> None:
        self._order(Orders(stop=reason))

    def _order(self, orders: Orders) -> None:
        self.orders = orders
        self._bell.put(orders)

    @property
    def up_to_date(self) -> bool:
        """Whether the thread has carried out its latest orders, or has ended."""
        return self._obeyed is self.orders or self.status.state.ended

    # For the thread

    def wait(self, seconds: float) -> bool:
        """Sleep. True if new orders cut the sleep short."""
        seconds = max(seconds, 0.0)
        self.due = time.monotonic() + seconds
        return self._bell.get(seconds) is not None

    def _report(self, obeyed: Orders, **changes: Any) -> None:
        """Publish a status. Each change of state, and each early attempt, is one log line."""
        old, new = self.status, replace(self.status, **changes)
        failed_again = new.attempts > old.attempts and not new.state.ended
        # Taking memory back is tried without end, so only its first failure is news.
        if failed_again and (new.state is State.ALLOCATING or not old.attempts):
            log.warning("%s: %s: %s", self.gpu, new.state, new.reason)
        elif new.state is not old.state:
            # A failure to start is raised to whoever asked for the hold. Later, nobody is asking.
            late_failure = new.state is State.FAILED and old.state is not State.ALLOCATING
            held = f", {format_bytes(new.held_bytes)} held" if new.held_bytes else ""
            level = logging.WARNING if late_failure else logging.INFO
            log.log(level, "%s: %s%s: %s", self.gpu, new.state, held, new.reason)
        news = new.state is not old.state or obeyed is not self._obeyed
        self.status = new
        self._obeyed = obeyed
        if news:
            self._changed()

    def report_plan(
        self, obeyed: Orders, plan: Plan, reservation: Reservation, duty: float
    ) -> None:
        memory, engine = reservation.memory, reservation.engine
        self.context_bytes = reservation.context_bytes
        self._report(
            obeyed,
            state=plan.state,
            reason=plan.reason,
            held_bytes=memory.held_bytes,
            engine=engine.name if engine else self.status.engine,
            attempts=memory.attempts,
            shortfall_bytes=memory.shortfall_bytes,
            own_utilization=duty if plan.duty else 0.0,
            other_utilization=plan.other,
        )

    def report_end(self, state: State, reason: str, memory: Memory) -> None:
        self._report(
            self.orders,
            state=state,
            reason=reason,
            held_bytes=0,
            attempts=memory.attempts,
            shortfall_bytes=memory.shortfall_bytes,
            own_utilization=0.0,
            other_utilization=None,
        )
