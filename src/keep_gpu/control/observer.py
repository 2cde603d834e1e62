"""Gather what the policy needs to know about one GPU, and ask the telemetry for no more."""

import os
import time

from keep_gpu import occupancy
from keep_gpu.control.arrivals import Arrivals, name_one
from keep_gpu.control.pacer import Pacer
from keep_gpu.control.policy import Facts, LoanTerms, Memory, Plan, duty_cap
from keep_gpu.control.reservation import Reservation
from keep_gpu.devices.base import GPU, Backend, Detail, Reading
from keep_gpu.devices.monitor import Monitor
from keep_gpu.devices.pytorch.loader import torch_footprint, torch_has_context
from keep_gpu.errors import DeviceError
from keep_gpu.settings import HoldSettings
from keep_gpu.status import HeldGPU, HoldStatus
from keep_gpu.system import processes
from keep_gpu.units import MIB

# How long a slow answer may hold up batches and orders. The first ones load the library.
_TIMEOUT_SECONDS = 0.1
_FIRST_TIMEOUT_SECONDS = 0.5

_PROCESS_LIST_SECONDS = 1.0  # it costs several times as much as the utilization
_SAMPLE_PERIOD_SECONDS = 10  # a card that has not told it by then never will

# A job is listed 80 ms before it allocates, and freeing takes 33 ms. So for a while after any
# process has started CUDA, the glances come quicker. Torch takes 4 s from there to a card.
_GLANCE_SECONDS = 0.035
_ALERT_GLANCE_SECONDS = 0.012
_ALERT_SECONDS = 5

_ENGINE_SCRATCH_BYTES = 2 * MIB  # what the torch engine takes besides the reservation


class Observer:
    def __init__(self, backend: Backend, gpu: GPU, settings: HoldSettings, dedicated: bool) -> None:
        self.arrivals = Arrivals(settings.yield_to)
        self.late = False  # the last reading has not come yet, and the one before stands in
        self.sample_seconds: float | None = None
        self.used_by_program: bool | None = None
        self._view: occupancy.View | None = None  # as of the last list of processes
        self._identities: dict[int, processes.Identity] = {}
        self._backend, self._monitor = backend, Monitor(backend, gpu)
        self._reading = Reading(error="the telemetry has not answered yet")
        self._gpu, self._dedicated = gpu, dedicated
        self._timeout = _FIRST_TIMEOUT_SECONDS
        # In a guest, the host program's kernels run under our pid, so shares cannot reveal them.
        target = settings.target_utilization
        self._needs_shares = dedicated and target > duty_cap(settings.busy_threshold, target)
        self._own_share_seen = False
        self._asked = Detail.BASIC
        self._asked_after_holding = False
        self._began = self._list_due = time.monotonic()

    def look(
        self, reservation: Reservation, pacer: Pacer, plan: Plan, loan: LoanTerms | None
    ) -> Facts:
        """`plan` is the one that has been followed since the last look."""
        memory = reservation.memory
        if not self.late:
            self._asked, self._asked_after_holding = self._needed(memory), memory.ever_held
        reading = self._monitor.read(self._asked, self._timeout)
        self.late = reading is None
        if memory.attempts or memory.ever_held:
            self._timeout = _TIMEOUT_SECONDS
        if reading is not None:
            if reading.error and reservation.engine:
                reservation.engine.free_bytes()  # raises if it is the GPU itself that is lost
            elif reading.lost and memory.ever_held:  # our context has closed for a job
                raise DeviceError(reading.error)
            self._take_in(reading, reservation, plan)
        if loan or self.arrivals.has_borrowers:
            self.arrivals.set_borrowers(loan.borrowers if loan else frozenset(), self._identities)
        return Facts(
            memory=memory,
            reading=self._reading,
            own_duty=pacer.duty_range(time.monotonic()),
            others_share=self._others_share(),
            yielded_to=name_one(self.arrivals.yielded_to),
            other_users_process=name_one(self.arrivals.other_users),
            others_present=self._others_present(),
            loan=loan,
        )

    def _needed(self, memory: Memory) -> Detail:
        now = time.monotonic()
        detail = Detail.UTILIZATION
        if not memory.held_bytes or self._reading.utilization is None or not self._reading.pids:
            detail, self._list_due = Detail.BASIC, now
        elif now >= self._list_due:
            detail, self._list_due = detail | Detail.PROCESSES, now + _PROCESS_LIST_SECONDS
            if self.sample_seconds is None and now - self._began < _SAMPLE_PERIOD_SECONDS:
                detail |= Detail.SAMPLE_PERIOD
        return detail | Detail.SHARES if self._needs_shares else detail

    def _take_in(self, reading: Reading, reservation: Reservation, plan: Plan) -> None:
        self.sample_seconds = reading.sample_seconds or self.sample_seconds
        if Detail.PROCESSES not in self._asked and reading.processes is None and not reading.error:
            self._reading = reading._replace(processes=self._reading.processes)
            return
        self._reading, self.used_by_program = reading, self._is_used_by_program(reservation)
        held = HeldGPU(
            uuid=self._gpu.uuid,
            state=plan.state,
            held_bytes=reservation.memory.held_bytes,
            own_utilization=plan.duty,
            other_utilization=plan.other,
            context_bytes=reservation.open_context_bytes,
            used_by_program=self.used_by_program,
        )
        ours = HoldStatus(name="ours", pid=os.getpid(), uid=os.getuid(), gpus=(held,))
        # A process that is still listed is the same one, even if /proc cannot be read just now.
        known = {pid: who for pid, who in self._identities.items() if pid in reading.pids}
        self._identities = known | processes.identify(reading.pids - known.keys())
        self._view = occupancy.view(self._gpu, reading, [ours], self._identities, time.time())
        if self._asked_after_holding:
            self.arrivals.update(self._view)

    def _is_used_by_program(self, reservation: Reservation) -> bool | None:
        """By the program that a controller is a guest in. Only its torch can be asked."""
        if self._dedicated:
            return False
        if not (reservation.engine and reservation.engine.name == "torch"):
            return torch_has_context(self._gpu) or None
        # Our engine may have opened the context, so only more memory than ours tells.
        surplus = (torch_footprint(self._gpu) or 0) - reservation.memory.held_bytes
        return surplus > _ENGINE_SCRATCH_BYTES or None

    @property
    def glance_seconds(self) -> float:
        """The longest time between two glances, for a hold that must yield in time."""
        alert = self._backend.seconds_since_a_process_started() < _ALERT_SECONDS
        return _ALERT_GLANCE_SECONDS if alert else _GLANCE_SECONDS

    def glance(self) -> bool:
        """Check only who is on the GPU. True if it is time for a proper look."""
        if self.late:
            return False
        reading = self._monitor.read(Detail.PROCESSES, self._timeout)
        if reading is not None and reading.pids == self._reading.pids:
            return False
        self._list_due = 0
        return True

    @property
    def is_unused(self) -> bool:
        """True only if the GPU was last seen to have none of its owner's work."""
        return self._view is not None and self._view.claims[0].idle is True

    def _others_present(self) -> bool | None:
        if self.late or (view := self._view) is None:
            return None
        if view.hidden_use or any(each.hold is None for each in view.processes):
            return True
        return None if view.reading.is_blind else False

    def _others_share(self) -> float | None:
        """Trusted only once we have seen our own pid in the figures, which proves both right."""
        shares = self._reading.shares
        if shares is None:
            return None
        self._own_share_seen |= os.getpid() in shares
        others = sum(share for pid, share in shares.items() if pid != os.getpid())
        return min(others, 100) if self._own_share_seen else None

    def close(self) -> None:
        self._monitor.close()
