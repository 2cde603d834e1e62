"""One GPU's thread: orders go in, the one loop carries them out, and status comes out."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from keep_gpu.control import policy
from keep_gpu.control.observer import Observer
from keep_gpu.control.pacer import Pacer, cycle_seconds
from keep_gpu.control.policy import LoanTerms, Plan, Step
from keep_gpu.control.remarks import Remarks
from keep_gpu.control.reservation import Reservation
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import AllocationError, DeviceError, KeepGPUError
from keep_gpu.settings import HoldSettings
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.system.text import first_line


@dataclass(frozen=True, eq=False)
class Orders:
    loan: LoanTerms | None = None
    yield_to_owner: bool = False  # whatever the settings say
    stop: str | None = None  # why


def blank_status(gpu: GPU, state: State, reason: str) -> GPUStatus:
    return GPUStatus(
        index=gpu.index, uuid=gpu.uuid, state=state, reason=reason, simulated=gpu.simulated
    )


class GPUController:
    """Records are replaced whole and never changed, so any thread may read them without a lock."""

    def __init__(
        self,
        gpu: GPU,
        backend: Backend,
        settings: HoldSettings,
        *,
        dedicated: bool,
        changed: threading.Condition,
        on_change: Callable[["GPUController", GPUStatus], None],
        on_remark: Callable[[str], None],
    ) -> None:
        """`dedicated`: this process runs nothing on the GPU but the hold.

        `changed` is notified of each new state and each order carried out. `on_change` gets the
        status before a new state or a failed attempt. Neither callback may block.
        """
        self.gpu = gpu
        self.status = blank_status(gpu, State.ALLOCATING, "reserving memory")
        self.error: KeepGPUError | None = None
        self.stranger: str | None = None  # another user's process that has come since
        self.visitors: list[int] = []  # the pids that it has yielded to
        self.why_blind: str | None = None  # to the arrival of the owner's processes
        self.used_at = 0.0  # when its owner's work was last on the GPU, or may have been
        self.due = time.monotonic()  # when the thread should next be heard from
        self.reservation = Reservation(backend, gpu, settings)
        self._backend, self._settings, self._dedicated = backend, settings, dedicated
        self._changed, self._on_change = changed, on_change
        self._remarks = Remarks(gpu, settings, dedicated, on_remark)
        self.orders = Orders()
        self._obeyed: Orders | None = None
        self._doorbell: Mailbox[Orders] = Mailbox()
        self._glance_seconds = math.inf

    # For the coordinator

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"keep-gpu-{self.gpu.index}", daemon=True).start()

    def order(self, **changes: Any) -> None:
        """Change some of its `Orders`, and return at once."""
        self.orders = replace(self.orders, **changes)
        self._doorbell.put(self.orders)

    @property
    def up_to_date(self) -> bool:
        """Whether the thread has carried out its latest orders, or has ended."""
        return self._obeyed is self.orders or self.status.state.ended

    # The thread

    def _run(self) -> None:
        """However the loop ends, free first and report last."""
        try:
            self._observer = Observer(self._backend, self.gpu, self._settings, self._dedicated)
            with closing(self._observer):
                self._loop()
            self.reservation.close()
        except Exception as error:
            self._fail(error)
        else:
            self._report_end(State.RELEASED, self.orders.stop or "")

    def _loop(self) -> None:
        observer, reservation = self._observer, self.reservation
        plan, pacer = Plan(), Pacer(self._sleep)
        while not (orders := self.orders).stop:
            if orders.yield_to_owner:
                observer.arrivals.include_owner()
            facts = observer.look(reservation, pacer, orders.loan)
            plan = policy.decide(self._settings, plan, facts, time.monotonic())
            self.stranger, self.why_blind = facts.stranger, observer.arrivals.why_blind
            if self._settings.idle_timeout and (
                orders.loan or observer.owner_may_work(facts, reservation.engine)
            ):
                self.used_at = time.monotonic()
            self.visitors = [] if orders.loan else observer.arrivals.visitors
            if plan.step is Step.STAY or facts.memory.attempts > self.status.attempts:
                self._report_plan(orders, plan, pacer.measured_duty)
            match plan.step:
                case Step.RESERVE:
                    reservation.attempt(facts.reading)
                    self._remarks.on_engine(reservation.engine)
                case Step.FREE:
                    reservation.free()
                case Step.CLOSE:
                    reservation.close()
                case Step.OPEN:
                    reservation.show_presence(facts.reading)
                case Step.GIVE_UP:
                    advice = "ask for less, or try again once there is room"
                    raise AllocationError(f"{plan.reason}; {advice}", facts.memory.shortfall_bytes)
                case Step.STAY:
                    self._remarks.on_plan(plan, facts, observer.arrivals.own)
                    self._pace(pacer, plan)

    def _pace(self, pacer: Pacer, plan: Plan) -> None:
        observer, engine = self._observer, self.reservation.engine
        must_yield = observer.arrivals.matter and self.reservation.memory.held_bytes
        # A batch follows a glance and ends by the next, so that a free need not wait for it.
        self._glance_seconds = observer.glance_seconds if must_yield else math.inf
        sample_seconds = observer.sample_seconds if engine and engine.times_its_batches else None
        cycle = cycle_seconds(plan.duty, sample_seconds, self._glance_seconds)
        longest = policy.WORKING_CHECK_SECONDS if observer.late else plan.pause
        pacer.run(engine, plan.duty, min(plan.pause, longest), cycle)

    def _sleep(self, seconds: float) -> bool:
        """True if new orders, or a change on the GPU, cut the sleep short."""
        self.due = end = time.monotonic() + max(seconds, 0.0)
        if self._glance_seconds == math.inf:
            return self._doorbell.get(seconds) is not None
        for glances_left in range(max(1, math.ceil(seconds / self._glance_seconds)), 0, -1):
            if self._doorbell.get((end - time.monotonic()) / glances_left) is not None:
                return True
            if self._observer.glance() or self._observer.glance_seconds < self._glance_seconds:
                return True
        return False

    def _fail(self, error: Exception) -> None:
        failure = error if isinstance(error, KeepGPUError) else DeviceError(first_line(error))
        if failure is not error:
            failure.__cause__ = error
        reason = str(failure)
        with suppress(Exception):  # the first error is the one to tell
            self.reservation.close()
        if self.reservation.stranded:
            reason += "; its memory may stay taken until this process exits"
        failure.args = (f"{self.gpu}: {reason}",)
        self.error = failure
        self._report_end(State.FAILED, reason)

    def _report_plan(self, obeyed: Orders, plan: Plan, duty: float) -> None:
        memory, engine = self.reservation.memory, self.reservation.engine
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

    def _report_end(self, state: State, reason: str) -> None:
        self._report(
            self.orders,
            state=state,
            reason=reason,
            held_bytes=0,
            own_utilization=0.0,
            other_utilization=None,
        )

    def _report(self, obeyed: Orders, **changes: Any) -> None:
        before, status = self.status, replace(self.status, **changes)
        news = status.state is not before.state or status.attempts > before.attempts
        if not news and obeyed is self._obeyed:
            self.status = status
            return
        with self._changed:  # so that nobody acts on the new status before it has been told
            self.status, self._obeyed = status, obeyed
            if news:
                self._on_change(self, before)
            self._changed.notify_all()
