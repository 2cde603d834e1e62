"""Keep a job's GPUs held whenever its work is not on them, and never let that cost it memory.

A process is listed on a GPU some 60 ms before it can allocate there, and freeing may take longer.
So the job is paused from the moment that any process shows, until the lender has left.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from keep_gpu.errors import HoldEndedError
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.gpus.monitor import HUNG_SECONDS, Monitor
from keep_gpu.system import processes
from keep_gpu.system.threads import best_effort

# Between two looks at a held GPU, and the most that one may take. They come quicker for a while
# after any process has started the driver, which is when nearly all arrivals happen.
_GLANCE_SECONDS = 0.03
_ALERT_GLANCE_SECONDS = 0.01
_ALERT_SECONDS = 5
_FREED_LOOK_SECONDS = 0.2

Pause = Callable[[], AbstractContextManager[None]]


class Gate:
    def __init__(
        self,
        backend: Backend,
        gpus: Sequence[GPU],
        driver: DriverWatch,
        lender_pid: int,
        vacate: Callable[[GPU], None],
        reoccupy: Callable[[GPU], None],
    ) -> None:
        """For the GPUs that the lender still holds. It frees those that are not empty now."""
        self._lender_pid, self._vacate, self._reoccupy = lender_pid, vacate, reoccupy
        self._driver = driver
        self._monitors = {gpu: Monitor(backend, gpu) for gpu in gpus}
        self._held, self._closed = {*gpus}, threading.Event()
        self._free_those_with_work()

    def watch(self, pause: Pause) -> None:
        """Call this before the job starts. `pause` keeps it still for a block."""
        if self._monitors:
            threading.Thread(target=self._run, args=(pause,), daemon=True).start()

    @property
    def _glance_seconds(self) -> float:
        alert = self._driver.quiet_seconds < _ALERT_SECONDS
        return _ALERT_GLANCE_SECONDS if alert else _GLANCE_SECONDS

    def _run(self, pause: Pause) -> None:
        freed_due = 0.0
        while not self._closed.wait(self._glance_seconds if self._held else _FREED_LOOK_SECONDS):
            # A late answer counts as an arrival, until the next one has come.
            if self._empty_of(self._held, self._glance_seconds) != self._held:
                with pause():
                    self._free_those_with_work()
            elif time.monotonic() >= freed_due:
                freed_due = time.monotonic() + _FREED_LOOK_SECONDS
                for gpu in self._empty_of(self._monitors.keys() - self._held, self._glance_seconds):
                    self._held.add(gpu)
                    with pause(), best_effort(f"holding {gpu} again", logging.DEBUG):
                        self._reoccupy(gpu)

    def _free_those_with_work(self) -> None:
        for gpu in self._held - self._empty_of(self._held, HUNG_SECONDS):
            self._held.remove(gpu)
            with best_effort(f"freeing {gpu} for the job"), suppress(HoldEndedError):
                self._vacate(gpu)

    def _empty_of(self, gpus: set[GPU], timeout: float) -> set[GPU]:
        for gpu in gpus:
            self._monitors[gpu].ask(Detail.PROCESSES)
        return {
            gpu
            for gpu in gpus
            if self._is_empty(self._monitors[gpu].read(Detail.PROCESSES, timeout))
        }

    def _is_empty(self, reading: Reading | None) -> bool:
        """Only a list that has the lender can be trusted to have the job."""
        if reading is None or not reading.bytes_of(self._lender_pid):
            return False
        others = reading.pids - {self._lender_pid}
        return all(processes.name(pid) == processes.OUR_NAME for pid in others)

    def close(self) -> None:
        self._closed.set()
        for monitor in self._monitors.values():
            monitor.close()
