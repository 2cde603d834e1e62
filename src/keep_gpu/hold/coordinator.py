"""The threads of one hold, one for each GPU, ordered about together."""

import threading
from collections.abc import Callable, Sequence

from keep_gpu.control.controller import GPUController
from keep_gpu.control.policy import Loan
from keep_gpu.errors import KeepGPUError
from keep_gpu.status import State


class Coordinator:
    def __init__(self, changed: threading.Condition) -> None:
        self.stations: list[GPUController] = []
        self._changed = changed

    def start(
        self, stations: Sequence[GPUController], loop: Callable[[GPUController], None]
    ) -> None:
        started = []
        try:
            for station in stations:
                station.start(loop)
                started.append(station)
        finally:
            self.stations = started  # only a thread that has started will ever report

    @property
    def all_started(self) -> bool:
        return all(each.status.state is not State.ALLOCATING for each in self.stations)

    @property
    def error(self) -> KeepGPUError | None:
        """The first failure that has been reported in full."""
        return next((each.error for each in self.failed), None)

    @property
    def failed(self) -> list[GPUController]:
        return [each for each in self.stations if each.status.state is State.FAILED]

    @property
    def active(self) -> list[GPUController]:
        return [each for each in self.stations if not each.status.state.ended]

    def lend(self, loan: Loan | None, timeout: float, uuid: str | None = None) -> bool:
        """Give the memory up, or with `None` try to take it back. True once that is done."""
        stations = [each for each in self.stations if uuid in (None, each.gpu.uuid)]
        with self._changed:
            for station in stations:
                station.lend(loan)
            return self._changed.wait_for(lambda: all(s.up_to_date for s in stations), timeout)

    def stop(self, reason: str) -> None:
        """Return once every thread has freed what it held, however long that takes."""
        with self._changed:
            for station in self.stations:
                station.stop(reason)
            self._changed.wait_for(lambda: not self.active)
