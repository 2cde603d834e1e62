"""One GPU's thread: orders go in, the one loop carries them out, and status comes out."""

import math
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from keep_gpu.controller import policy
from keep_gpu.controller.observer import Observer, by_user, name_one
from keep_gpu.controller.pacer import Pacer, cycle_seconds
from keep_gpu.controller.policy import Facts, LoanTerms, Plan, Step
from keep_gpu.controller.reservation import Reservation
from keep_gpu.errors import AllocationError, DeviceError, KeepGPUError, NotObtainedError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import GPU, SMALLEST_CONTEXT_BYTES, Backend, Engine
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.options import HoldSettings
from keep_gpu.status import GPUStatus, OtherUser, State
from keep_gpu.system.text import first_line, plural
from keep_gpu.system.threads import Mailbox
from keep_gpu.units import (
    ALL_MARGIN_BYTES,
    GIB,
    Size,
    Timestamp,
    format_bytes,
    format_duration,
    now_text,
)

detect.preload()  # whatever can wait for GPUs imports this module first

# Idle time counts only between looks that are this close, as it is unknown what happened in a gap.
_IDLE_LOOK_SECONDS = 1
_LONGEST_IDLE_GAP_SECONDS = 2
_CHECK_AFTER_SECONDS = (0.5, 1.2)  # by then another container that came with us has its memory
# Per-process figures take a sample or two to appear, and until then any high target is capped.
_CAP_NOTICE_SECONDS = 3


@dataclass(frozen=True)
class Orders:
    number: int  # each has a higher one than the last
    size: Size
    loan: LoanTerms | None = None
    yield_to_owner: bool = False  # whatever the settings say
    stop: str | None = None  # why
    was_vacant: bool = False  # when it was claimed

    @property
    def expects_owner(self) -> bool:
        return self.yield_to_owner or bool(self.loan and not self.loan.borrowers)


def blank_status(gpu: GPU, state: State, reason: str) -> GPUStatus:
    return GPUStatus(
        index=gpu.index, uuid=gpu.uuid, state=state, reason=reason, simulated=gpu.simulated
    )


class Report(NamedTuple):
    """All that a controller tells of its GPU."""

    gpu: GPU
    status: GPUStatus
    obeyed: int = 0  # the number of the last orders that it has carried out
    error: KeepGPUError | None = None
    context_bytes: int | None = 0  # an estimate; 0 while it is closed
    used_by_program: bool | None = None
    closes_context: bool = True
    all_bytes: int | None = None  # what a size of `all` last came to
    why_blind: str | None = None  # to the arrival of the owner's processes
    other_users_process: str | None = None  # one that has come since the hold began
    other_users: tuple[OtherUser, ...] = ()  # the owners of all those
    other_user_has_stayed: bool = False  # for long enough to be worth telling
    has_owners_process: bool = False
    yielded_to: tuple[int | None, ...] = ()  # the pids that the memory is free for; None: hidden
    yielded_bytes: tuple[tuple[int, int], ...] = ()  # what each of those pids uses
    idle_since: Timestamp | None = None  # when it was last seen to lose its owner's work
    unused_seconds: float = 0  # of that time, what was observed. Only where a limit depends on it

    @classmethod
    def first(cls, gpu: GPU) -> "Report":
        return cls(gpu, blank_status(gpu, State.ALLOCATING, "reserving memory"))

    @property
    def without_readings(self) -> tuple[object, ...]:
        """All but the status's reason and utilization, which change often and decide nothing."""
        _gpu, status, *rest = self
        return status.state, status.attempts, *rest


class GPUController:
    def __init__(
        self,
        gpu: GPU,
        backend: Backend,
        settings: HoldSettings,
        orders: Orders,
        driver: DriverWatch,
        *,
        dedicated: bool,
        on_report: Callable[[Report], None],
        on_remark: Callable[[str], None],
    ) -> None:
        """`dedicated`: this process runs nothing on the GPU but the hold.

        `on_report` gets each report that has news. Neither callback may block.
        """
        self.report = Report.first(gpu)  # replaced whole, so any thread may read it
        self.due = time.monotonic()  # when the thread should next be heard from
        self._gpu, self._backend, self._settings = gpu, backend, settings
        self._dedicated, self._on_report, self._orders = dedicated, on_report, orders
        self._reservation = Reservation(backend, gpu, settings)
        self._remarks = Remarks(gpu, settings, dedicated, on_remark)
        self._driver = driver
        self._wakeups: Mailbox[bool] = Mailbox(1)
        self._glance_seconds = math.inf
        self._idle_since: Timestamp | None = None
        self._times_idleness = bool(settings.idle_timeout or settings.give_way)

    def start(self) -> None:
        name = f"keep-gpu-{self._gpu.index}"
        try:
            threading.Thread(target=self._run, name=name, daemon=True).start()
        except RuntimeError as error:  # the process may have no more threads
            self._fail(error)

    def order(self, orders: Orders) -> None:
        self._orders = orders
        self.wake()

    def wake(self) -> None:
        self._wakeups.put(True)

    # The thread

    def _run(self) -> None:
        """However the loop ends, free first and report last."""
        try:
            self._observer = Observer(
                self._backend, self._gpu, self._settings, self._dedicated, self._driver
            )
            with closing(self._observer):
                self._loop()
            self._reservation.close()
        except Exception as error:
            self._fail(error)
        else:
            self._report_end(State.RELEASED, self._orders.stop or "")

    def _loop(self) -> None:
        observer, reservation = self._observer, self._reservation
        plan, pacer = Plan(), Pacer(self._sleep)
        looked_at, unused_seconds, is_checked = time.monotonic(), 0.0, False
        while not (orders := self._orders).stop:
            observer.arrivals.owner_is_expected = orders.yield_to_owner
            observer.adopts_containers = orders.expects_owner
            reservation.want(orders.size, orders.loan.lent_bytes if orders.loan else 0)
            facts = observer.look(reservation, pacer, plan, orders.loan)
            if orders.was_vacant and facts.memory.ever_held and not is_checked:
                is_checked = True
                self._check_alone(lambda: observer.look(reservation, pacer, Plan(), None))
            gap, looked_at = time.monotonic() - looked_at, time.monotonic()
            plan = policy.decide(self._settings, plan, facts, looked_at)
            at_work = orders.loan and not orders.loan.open_ended
            is_idle = facts.memory.ever_held and not at_work and observer.is_unused
            self._idle_since = (self._idle_since or now_text()) if is_idle else None
            if not (is_idle and self._times_idleness):
                unused_seconds = 0
            elif gap <= _LONGEST_IDLE_GAP_SECONDS and not observer.late:
                unused_seconds += gap
            if plan.step is Step.STAY or facts.memory.attempts > self.report.status.attempts:
                self._report_plan(orders, plan, facts, pacer.measured_duty, unused_seconds)
            match plan.step:
                case Step.RESERVE:
                    in_the_way = None if self._settings.share else facts.other_users_process
                    reservation.attempt(facts.reading, observer.arrivals.borrowed_bytes, in_the_way)
                    self._remarks.on_engine(reservation.engine)
                case Step.FREE:
                    reservation.free()
                case Step.CLOSE:
                    reservation.close()
                case Step.OPEN:
                    reservation.show_presence(facts.reading)
                case Step.BEGIN_LENT:
                    reservation.begin_lent(facts.reading)
                    observer.begin_lent()
                case Step.GIVE_UP:
                    advice = "ask for less, or try again once there is room"
                    raise AllocationError(f"{plan.reason}; {advice}", facts.memory.shortfall_bytes)
                case Step.STAY:
                    own_program = name_one(observer.arrivals.owners_without_a_loan)
                    self._remarks.on_plan(plan, facts, own_program)
                    self._pace(pacer, plan)

    def _check_alone(self, look: Callable[[], Facts]) -> None:
        """Claims end at a network namespace, so another container may have taken the GPU too.

        Only its memory shows that. Each keeps its own for a time of its own, so that one of them
        sees the other, and the other finds it gone. A guest's program could be mistaken for one.
        """
        if self._observer.arrivals.why_blind and self._dedicated and not self._gpu.simulated:
            time.sleep(random.uniform(*_CHECK_AFTER_SECONDS))
            if look().others_present:
                raise NotObtainedError("somebody else has come to it at the same moment")

    def _pace(self, pacer: Pacer, plan: Plan) -> None:
        observer, engine = self._observer, self._reservation.engine
        # A batch follows a glance and ends by the next, so that a free need not wait for it.
        self._glance_seconds = observer.glance_seconds(bool(self._reservation.memory.held_bytes))
        sample_seconds = observer.sample_seconds if engine and engine.times_its_batches else None
        cycle = cycle_seconds(plan.duty, sample_seconds, self._glance_seconds)
        longest = policy.WORKING_CHECK_SECONDS if observer.late else plan.pause
        if self._times_idleness:
            longest = min(longest, _IDLE_LOOK_SECONDS)
        pacer.run(engine, plan.duty, min(plan.pause, longest), cycle)

    def _sleep(self, seconds: float) -> bool:
        """True if new orders, or a change on the GPU, cut the sleep short."""
        self.due = end = time.monotonic() + max(seconds, 0.0)
        if self._glance_seconds == math.inf:
            return self._wakeups.get(seconds) is not None
        for glances_left in range(max(1, math.ceil(seconds / self._glance_seconds)), 0, -1):
            if self._wakeups.get((end - time.monotonic()) / glances_left) is not None:
                return True
            if self._observer.glance():
                return True
        return False

    def _fail(self, error: Exception) -> None:
        failure = error if isinstance(error, KeepGPUError) else DeviceError(first_line(error))
        if failure is not error:
            failure.__cause__ = error
        reason = str(failure)
        with suppress(Exception):  # the first error is the one to tell
            self._reservation.close()
        if self._reservation.stranded:
            reason += "; its memory may stay taken until this process exits"
        failure.args = (f"{self._gpu}: {reason}",)
        self._report_end(State.FAILED, reason, failure)

    def _report_plan(
        self, orders: Orders, plan: Plan, facts: Facts, duty: float, unused_seconds: float
    ) -> None:
        reservation, arrivals = self._reservation, self._observer.arrivals
        memory, engine = reservation.memory, reservation.engine
        status = replace(
            self.report.status,
            state=plan.state,
            reason=plan.reason,
            held_bytes=memory.held_bytes,
            engine=engine.name if engine else self.report.status.engine,
            attempts=memory.attempts,
            shortfall_bytes=memory.shortfall_bytes,
            own_utilization=duty if plan.duty else 0.0,
            other_utilization=plan.other,
        )
        yielded_to: tuple[int | None, ...] = tuple(each.pid for each in arrivals.yielded_to)
        if orders.loan and not memory.wanted_bytes:
            yielded_to = (None,) if orders.loan.for_shell and facts.others_present else ()
        self._publish(
            Report(
                self._gpu,
                status,
                orders.number,
                context_bytes=reservation.open_context_bytes,
                used_by_program=self._observer.used_by_program,
                closes_context=reservation.closes_context,
                all_bytes=reservation.last_all_bytes,
                why_blind=arrivals.why_blind,
                other_users_process=facts.other_users_process,
                other_users=by_user(arrivals.other_users) if facts.other_users_process else (),
                other_user_has_stayed=arrivals.other_user_has_stayed,
                has_owners_process=bool(arrivals.owners),
                yielded_to=yielded_to,
                yielded_bytes=tuple(  # in whole GiB, or each look would be news
                    (each.pid, math.ceil((each.used_bytes or 0) / GIB) * GIB)
                    for each in arrivals.yielded_to
                ),
                idle_since=self._idle_since,
                unused_seconds=math.floor(unused_seconds),  # likewise
            )
        )

    def _report_end(self, state: State, reason: str, error: KeepGPUError | None = None) -> None:
        status = replace(
            self.report.status,
            state=state,
            reason=reason,
            held_bytes=0,
            own_utilization=0.0,
            other_utilization=None,
        )
        self._publish(Report(self._gpu, status, error=error))

    def _publish(self, report: Report) -> None:
        before, self.report = self.report, report
        if report.without_readings != before.without_readings:
            self._on_report(report)


class Remarks:
    """Things that a hold's owner should hear of one GPU, once."""

    def __init__(
        self, gpu: GPU, settings: HoldSettings, dedicated: bool, say: Callable[[str], None]
    ) -> None:
        self._gpu, self._settings, self._dedicated, self._say = gpu, settings, dedicated, say
        self._cap_seconds = _CAP_NOTICE_SECONDS if dedicated else 0  # a guest's cap never lifts
        self._made: set[str] = set()
        self._uncapped_at = time.monotonic()

    def on_engine(self, engine: Engine | None) -> None:
        if engine and engine.remark:
            self._once("engine", engine.remark)

    def on_plan(self, plan: Plan, facts: Facts, own_job: str | None) -> None:
        if not plan.capped:
            self._uncapped_at = time.monotonic()
        elif time.monotonic() - self._uncapped_at > self._cap_seconds:
            self._once(
                "cap",
                f"{self._gpu}: the target is not met: {plan.reason}; a lower busy threshold "
                "raises the cap",
            )
        if plan.state is State.ALLOCATING and facts.memory.attempts:
            self._once("retries", self._retries())
        if os.getpid() in facts.reading.mps_clients:
            self._once(
                "mps",
                f"{self._gpu}: this hold is a client of an MPS server, which serves one user at a "
                "time, so other users' programs may stall until it ends",
            )
        left_bytes = self._gpu.total_bytes - facts.memory.held_bytes
        if left_bytes < ALL_MARGIN_BYTES + SMALLEST_CONTEXT_BYTES and not self._gpu.simulated:
            self._once(
                "full",
                f"{self._gpu}: this size leaves a program no room to start, unless it is a job; "
                "hold less, or 'all'",
            )
        if own_job and facts.memory.held_bytes:
            name, held = self._settings.name, format_bytes(facts.memory.held_bytes)
            self._once(
                "job",
                f"{self._gpu}: {own_job} has arrived, and {held} is still held; free it with "
                f"`keep-gpu stop {name}`, work in it with `keep-gpu shell {name}`, or lend it to a "
                f"job with `keep-gpu run --hold {name} -- COMMAND`",
            )

    def _retries(self) -> str:
        settings = self._settings
        times, gap = settings.max_allocation_retries, settings.interval
        options = (
            "--interval or --max-retries"
            if self._dedicated
            else "interval or max_allocation_retries"
        )
        return (
            f"it will try {plural(times, 'more time')}, {format_duration(gap)} apart, so for up to "
            f"{format_duration(times * gap)}; a lower {options} shortens that"
        )

    def _once(self, topic: str, remark: str) -> None:
        if topic not in self._made:
            self._made.add(topic)
            self._say(remark)
