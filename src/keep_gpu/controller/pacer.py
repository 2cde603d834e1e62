"""Spread batches evenly over time, and measure the duty that they add up to."""

import math
import time
from collections import deque
from collections.abc import Callable

from keep_gpu.gpus.base import Engine

# Every known sample period (1/6, 1/5, 1/2 and 1 s) is a whole number of these cycles, so each
# sample sees the same share of batches.
_ANY_CARDS_CYCLE_SECONDS = 1 / 30
_ANY_CARDS_BATCH_SECONDS = 0.02

# Each batch costs a wake-up, so they come as seldom as the card's own period allows.
_LONGEST_CYCLE_SECONDS = 0.105
_LONGEST_BATCH_SECONDS = 0.035  # a free waits for the running one

# A sample covers up to a second, and is replaced up to a second later.
_SAMPLE_REACH_SECONDS = 2.1
_SHORTEST_WINDOW_SECONDS = 0.25


def cycle_seconds(
    duty: float, sample_seconds: float | None, longest_batch: float = math.inf
) -> float:
    """The time from one batch to the next. `duty` is in percent."""
    if sample_seconds is None:
        cycle, longest = _ANY_CARDS_CYCLE_SECONDS, _ANY_CARDS_BATCH_SECONDS
    else:
        # With one batch for each 200 ms sample, an H100 read twice the duty, as if it measured
        # over half of its period. So whole cycles must fit into each half.
        half = sample_seconds / 2
        cycle, longest = half / math.ceil(half / _LONGEST_CYCLE_SECONDS), _LONGEST_BATCH_SECONDS
    return cycle / max(1, math.ceil(duty / 100 * cycle / min(longest, longest_batch)))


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

    def run(self, engine: Engine | None, duty: float, seconds: float, cycle: float) -> None:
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
        # Leaving just as a batch is due costs no wake-up, and measures whole cycles.
        while now < end:
            if now >= self._due:
                ran = engine.work(share * cycle)
                self._window_busy += ran
                # Lateness is made up for, but never with a burst of batches.
                self._due = max(self._due, now - cycle) + ran / share
            if self._wait(self._due - self._clock()):
                break
            now = self._clock()
        if (elapsed := now - self._window_start) >= _SHORTEST_WINDOW_SECONDS:
            self._history.append((now, min(100.0, 100 * self._window_busy / elapsed)))
            self._window_start, self._window_busy = now, 0.0
