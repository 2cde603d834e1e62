"""The controllers for one GPU, and the one loop that every held GPU runs."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from keep_gpu.api import Holder, candidates
from keep_gpu.control import policy
from keep_gpu.control.controller import GPUController
from keep_gpu.control.observer import Observer
from keep_gpu.control.pacer import Pacer
from keep_gpu.control.policy import Plan, Step
from keep_gpu.control.remarks import Remarks
from keep_gpu.control.reservation import Reservation
from keep_gpu.devices import detect
from keep_gpu.devices.base import Backend
from keep_gpu.errors import AllocationError, DeviceError, KeepGPUError, SettingsError
from keep_gpu.settings import HoldOptions, HoldSettings, checked, whole_number
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.text import first_line

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)


class BaseGPUController(Holder, ABC):
    """Holds one GPU on a thread of its own. `rank` is its ordinal, as in `cuda:1`."""

    def __init__(self, rank: int = 0, **options: Unpack[HoldOptions]) -> None:
        for name in options.keys() & {"gpu_ids", "count"}:
            raise SettingsError(f"{name} is for GlobalGPUController; name this one's GPU with rank")
        rank = checked("rank", whole_number(0), rank)
        settings = HoldSettings.parse({**options, "gpu_ids": [rank]})
        pretend = settings.simulate
        backend = detect.simulated_backend(pretend) if pretend else self.find_backend()
        super().__init__(settings, backend, candidates(settings, backend), self.run_gpu)

    @staticmethod
    @abstractmethod
    def find_backend() -> Backend:
        """This vendor's GPUs, telemetry and engines."""

    @property
    def rank(self) -> int:
        return self._gpus[0].index

    def status(self) -> GPUStatus:
        """A snapshot of what the GPU is doing, and why."""
        return self._statuses()[0]

    @classmethod
    def run_gpu(cls, settings: HoldSettings, backend: Backend, station: GPUController) -> None:
        """The whole life of one GPU's thread. However it ends, it frees first and reports last."""
        reservation = Reservation(backend, station.gpu, settings)
        try:
            with closing(Observer(backend, station, settings)) as observer:
                cls._loop(settings, station, reservation, observer)
            reservation.close()
        except Exception as error:
            log.debug("%s failed", station.gpu, exc_info=True)
            memory = reservation.memory
            failure = error if isinstance(error, KeepGPUError) else DeviceError(first_line(error))
            reason = str(failure)
            with suppress(Exception):  # the first error is the one to tell
                reservation.close()
            if reservation.stranded:
                reason += "; its memory may stay taken until this process exits"
            failure.args = (f"{station.gpu}: {reason}",)
            station.error = failure
            station.report_end(State.FAILED, reason, memory)
        else:
            station.report_end(State.RELEASED, station.orders.stop or "", reservation.memory)

    @staticmethod
    def _loop(
        settings: HoldSettings, station: GPUController, reservation: Reservation, observer: Observer
    ) -> None:
        plan, pacer, remarks = Plan(), Pacer(station.wait), Remarks(station)
        while not (orders := station.orders).stop:
            facts = observer.look(reservation, pacer, orders.loan)
            plan = policy.decide(settings, plan, facts, time.monotonic())
            if plan.step is Step.STAY or facts.memory.attempts > station.status.attempts:
                station.report_plan(orders, plan, reservation, pacer.measured_duty)
            match plan.step:
                case Step.RESERVE:
                    reservation.attempt(facts.reading)
                case Step.FREE:
                    reservation.free()
                case Step.CLOSE:
                    reservation.close()
                case Step.GIVE_UP:
                    advice = "ask for less, or try again once there is room"
                    raise AllocationError(f"{plan.reason}; {advice}", facts.memory.shortfall_bytes)
                case Step.STAY:
                    station.stranger = facts.stranger
                    remarks.make(plan, facts, observer.arrivals.own)
                    longest = policy.WORKING_CHECK_SECONDS if observer.late else plan.pause
                    pacer.run(reservation.engine, plan.duty, min(plan.pause, longest))


class CudaGPUController(BaseGPUController):
    """Holds one NVIDIA GPU.

    with CudaGPUController(rank=0, vram_to_keep="20GiB"):
        preprocess()
    """

    @staticmethod
    def find_backend() -> Backend:
        return detect.nvidia_backend()


class RocmGPUController(BaseGPUController):
    """Holds one AMD GPU. `iterations` is this vendor's name for `relu_iterations`."""

    def __init__(
        self, rank: int = 0, *, iterations: int | None = None, **options: Unpack[HoldOptions]
    ) -> None:
        if iterations is not None:
            if options.get("relu_iterations") is not None:
                raise SettingsError("give iterations or relu_iterations, not both")
            options["relu_iterations"] = checked("iterations", whole_number(1), iterations)
        super().__init__(rank, **options)

    @staticmethod
    def find_backend() -> Backend:
        return detect.amd_backend()
