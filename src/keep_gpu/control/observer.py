"""Gather what the policy needs to know about one GPU."""

import os
import time

from keep_gpu.control.arrivals import Arrivals
from keep_gpu.control.pacer import Pacer
from keep_gpu.control.policy import Facts, LoanTerms, duty_cap
from keep_gpu.control.reservation import Reservation
from keep_gpu.devices.base import GPU, Backend, Detail, Reading
from keep_gpu.devices.monitor import Monitor
from keep_gpu.settings import HoldSettings

# How long a slow answer may hold up batches and orders. The first ones load the library.
_PATIENCE_SECONDS = 0.1
_FIRST_PATIENCE_SECONDS = 0.5


class Observer:
    def __init__(self, backend: Backend, gpu: GPU, settings: HoldSettings, dedicated: bool) -> None:
        self.arrivals = Arrivals(settings.yield_to)
        self.late = False  # the last reading has not come yet, and the one before stands in
        self._monitor = Monitor(backend, gpu)
        self._reading = Reading(error="the telemetry has not answered yet")
        self._patience = _FIRST_PATIENCE_SECONDS
        # In a guest, the host program's kernels run under our pid, so shares cannot reveal them.
        target = settings.target_utilization
        needs_shares = dedicated and target > duty_cap(settings.busy_threshold, target)
        self._detail = Detail.SHARES if needs_shares else Detail.BASIC
        self._own_share_seen = False
        self._asked_after_holding = False

    def look(self, reservation: Reservation, pacer: Pacer, loan: LoanTerms | None) -> Facts:
        if not self.late:
            self._asked_after_holding = reservation.memory.ever_held
        reading = self._monitor.read(self._detail, self._patience)
        self.late = reading is None
        if reservation.memory.attempts or reservation.memory.ever_held:
            self._patience = _PATIENCE_SECONDS
        if reading is not None:
            self._reading = reading
            if reading.error and reservation.engine:
                reservation.engine.free_bytes()  # raises if it is the GPU itself that is lost
            if self._asked_after_holding:
                self.arrivals.update(reading)
        return Facts(
            memory=reservation.memory,
            reading=self._reading,
            own_duty=pacer.duty_range(time.monotonic()),
            others_share=self._others_share(),
            visitor=self.arrivals.visitor,
            stranger=self.arrivals.stranger,
            loan=loan,
        )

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
