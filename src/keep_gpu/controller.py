"""The controllers for one GPU, and the one loop that every held GPU runs."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from keep_gpu import policy
from keep_gpu.devices import detect
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import AllocationError, DeviceError, KeepGPUError, SettingsError
from keep_gpu.holder import Holder, candidates
from keep_gpu.observer import Observer
from keep_gpu.pacer import Pacer
from keep_gpu.policy import Plan, Step
from keep_gpu.remarks import Remarks
from keep_gpu.reservation import Reservation
from keep_gpu.settings import HoldOptions, HoldSettings, checked, whole_number
from keep_gpu.station import Station
from keep_gpu.status import GPUStatus, State
from keep_gpu.text import first_line

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)


class BaseGPUController(Holder):
    """Holds one GPU on a thread of its own. `rank` is its ordinal, as in `cuda:1`."""

    def __init__(self, rank: int = 0, **options: Unpack[HoldOptions]) -> None:
        rank = checked("rank", whole_number(0), rank)
        settings = HoldSettings.parse({**options, "gpu_ids": [rank]})
        pretend = settings.simulate
        backend = detect.simulated_backend(pretend) if pretend else self.find_backend()
        super().__init__(settings, backend, candidates(settings, backend))

    @classmethod
    def loop_on(
        cls, settings: HoldSettings, backend: Backend, gpu: GPU
    ) -> Callable[[Station], None]:
        """The loop of a controller that serves one GPU of a coordinator's hold."""
        controller = cls.__new__(cls)  # its settings are checked, and its GPU found, already
        Holder.__init__(controller, settings, backend, [gpu])
        return controller._run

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

    def _loop_for(self, gpu: GPU) -> Callable[[Station], None]:
        return self._run

    def _run(self, station: Station) -> None:
        """The thread's whole life. However it ends, it frees first and reports last."""
        reservation = Reservation(self._backend, station.gpu, self.settings)
        try:
            with closing(Observer(self._backend, station, self.settings)) as observer:
                self._loop(station, reservation, observer)
            reservation.close()
        except Exception as error:
            log.debug("%s failed", station.gpu, exc_info=True)
            memory = reservation.memory
            with suppress(Exception):  # the first error is the one to tell
                reservation.close()
            failure = error if isinstance(error, KeepGPUError) else DeviceError(first_line(error))
            reason = str(failure)
            failure.args = (f"{station.gpu}: {reason}",)
            station.error = failure
            station.report_end(State.FAILED, reason, memory)
        else:
            station.report_end(State.RELEASED, station.orders.stop or "", reservation.memory)

    def _loop(self, station: Station, reservation: Reservation, observer: Observer) -> None:
        plan, pacer, remarks = Plan(), Pacer(station.wait), Remarks(station)
        while not (orders := station.orders).stop:
            facts = observer.look(reservation, pacer, orders.loan)
            plan = policy.decide(self.settings, plan, facts, time.monotonic())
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
