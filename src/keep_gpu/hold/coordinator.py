"""The controllers of one hold, one for each GPU. Nothing else starts, orders or reads them."""

import time
from collections.abc import Callable

from keep_gpu.controller.controller import GPUController, Orders, Report
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.hold.events import Event, remark
from keep_gpu.options import HoldSettings


class Coordinator:
    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        dedicated: bool,
        tell: Callable[[Report | Event], None],
    ) -> None:
        self._settings, self._backend, self._dedicated = settings, backend, dedicated
        self._tell = tell
        self._controllers: dict[GPU, GPUController] = {}

    def wake_all(self) -> None:
        for controller in list(self._controllers.values()):
            controller.wake()

    def order(self, gpu: GPU, orders: Orders, driver: DriverWatch) -> None:
        """Returns at once. The first order for a GPU starts its controller."""
        if orders.number > 1:
            self._controllers[gpu].order(orders)
            return
        self._controllers[gpu] = controller = GPUController(
            gpu,
            self._backend,
            self._settings,
            orders,
            driver,
            dedicated=self._dedicated,
            on_report=self._tell,
            on_remark=lambda text: self._tell(remark(text)),
        )
        controller.start()

    def latest(self, told: Report) -> Report:
        """A controller tells only news. This also has its present reason and utilization."""
        controller = self._controllers.get(told.gpu)
        report = controller.report if controller else told
        return told if report.status.state.ended else report  # an end counts once it is in the book

    def is_stuck(self, gpu: GPU, seconds: float) -> bool:
        """Whether its controller should have been heard from this long ago."""
        controller = self._controllers.get(gpu)
        return controller is not None and controller.due < time.monotonic() - seconds
