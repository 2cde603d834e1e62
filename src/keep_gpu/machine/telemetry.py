"""Read every GPU again and again, at little cost.

NVML's calls are costly: everything about eight GPUs takes 26 ms of CPU. So each reading has only
processes, memory and utilization, and the rest is read now and then, or when a GPU has changed.
"""

import math
import time
from collections.abc import Collection, Sequence

from keep_gpu.devices.base import GPU, Backend, Detail, Reading
from keep_gpu.devices.monitor import HUNG_SECONDS, Monitor

_FULL_EVERY_SECONDS = 10
_NOTABLE_POINTS = 25  # of utilization, which will have moved the power too


class Feed:
    """One GPU's readings."""

    def __init__(self, backend: Backend, gpu: GPU) -> None:
        self.gpu = gpu
        self.reading = Reading()
        self.settled = True  # the last two readings list the same processes
        self._monitor = Monitor(backend, gpu)
        self._detail = Detail.ALL
        self._full: Reading | None = None
        self._full_due = -math.inf

    def ask(self, shares: bool) -> None:
        self._detail = Detail.FULL if time.monotonic() >= self._full_due else Detail.BASIC
        if shares:
            self._detail |= Detail.SHARES
        self._monitor.ask(self._detail)

    def want_full(self) -> None:
        self._full_due = -math.inf

    def collect(self) -> None:
        reading = self._read(self._detail)
        before, full = self.reading, self._full
        is_full = Detail.FULL in self._detail
        if full is not None and not is_full and not reading.error:
            reading = _completed(reading, full)
            if reading.pids != full.pids:
                # At once, so that no stretch of the energy counter spans a change of users.
                reading, is_full = self._read(Detail.FULL)._replace(shares=reading.shares), True
        if reading.error:
            self.want_full()
        elif full is None or is_full:
            self._full, self._full_due = reading, time.monotonic() + _FULL_EVERY_SECONDS
        elif abs((reading.utilization or 0) - (full.utilization or 0)) >= _NOTABLE_POINTS:
            self.want_full()
        self.reading, self.settled = reading, full is None or reading.pids == before.pids

    def close(self) -> None:
        self._monitor.close()

    def _read(self, detail: Detail) -> Reading:
        return self._monitor.read(detail, HUNG_SECONDS) or Reading()


def _completed(reading: Reading, full: Reading) -> Reading:
    """Fill in a basic reading from the last full one, which alone can recognise a desktop."""
    residents = {each.pid for each in full.graphics} - full.pids
    processes = reading.processes
    if processes:
        processes = tuple(each for each in processes if each.pid not in residents)
    return reading._replace(
        processes=processes, graphics=full.graphics, watts=full.watts, joules=full.joules
    )


def refresh(feeds: Sequence[Feed], with_shares: Collection[str]) -> None:
    """Read all the GPUs in parallel, so that one which hangs delays the others only once."""
    for feed in feeds:
        feed.ask(shares=feed.gpu.uuid in with_shares)
    for feed in feeds:
        feed.collect()
