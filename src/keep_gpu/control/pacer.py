"""Spread batches evenly over time, and measure the duty that they add up to."""

import time
from collections import deque
from collections.abc import Callable

from keep_gpu.devices.base import Engine

# Every known sample period (1/6, 1/5, 1/2 and 1 s) is a whole number of these cycles, so each
# sample sees the same share of batches.
CYCLE_SECONDS = 1 / 30
LONGEST_BATCH_SECONDS = 0.02

# A sample covers up to a second, and is replaced up to a second later.
_SAMPLE_REACH_SECONDS = 2.1
_SHORTEST_WINDOW_SECONDS = 0.25


class Pacer:
    def __init__(
        self, wait: Callable[[float], bool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`wait(seconds)` sleeps, and returns true if it was cut short by new orders."""
        self._wait, self._clock = wait, clock
        self._due = 0.0
        self._duty = 0.0
        self._window_start = self._clock()
        self._window_busy = 0.0
        self._history: deque[tuple[float, float]] = deque()  # each window's end and duty

    @property
    def measured_duty(self) -> float:
        return self._history[-1][1] if self._history and self._duty else 0.0

    def duty_range(self, now: float) -> tuple[float, float]:
        """The least and the most of our own duty that a reading taken now may include."""
        while self._history and self._history[0][0] < now - _SAMPLE_REACH_SECONDS:
            self._history.popleft()
        duties = [self._duty, *(duty for _, duty in self._history)]
        return min(duties), max(duties)

    def run(self, engine: Engine | None, duty: float, seconds: float) -> None:
        """Run batches for `duty` percent of about this long, or until new orders come."""
        now = self._clock()
        if bool(duty) != bool(self._duty):
            self._history.append((now, self._duty))
            self._window_start, self._window_busy, self._due = now, 0.0, now
        self._duty = duty
        if engine is None or not duty:
            self._wait(seconds)
            return
        share, end = duty / 100, now + seconds
        length = share * CYCLE_SECONDS
        if length > LONGEST_BATCH_SECONDS:
            length /= 2
        # Leaving just as a batch is due costs no wake-up, and measures whole cycles.
        while now < end:
            if now >= self._due:
                ran = engine.work(length)
                self._window_busy += ran
                # Lateness is made up for, but never with a burst of batches.
                self._due = max(self._due, now - CYCLE_SECONDS) + ran / share
            if self._wait(self._due - self._clock()):
                break
            now = self._clock()
        if (elapsed := now - self._window_start) >= _SHORTEST_WINDOW_SECONDS:
            self._history.append((now, min(100.0, 100 * self._window_busy / elapsed)))
            self._window_start, self._window_busy = now, 0.0
