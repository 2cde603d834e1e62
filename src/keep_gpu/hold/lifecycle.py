"""When a hold ends by itself. The clock starts once the memory is held."""

import math
import time

_LONGEST_NOTICE_SECONDS = 300


class Expiry:
    def __init__(self, duration: float | None) -> None:
        self._duration = duration
        self._deadline: float | None = None  # monotonic, so that setting the clock changes nothing
        self._running = False
        self._notice_due = False
        self.timestamp: float | None = None

    def start(self) -> None:
        self._running = True
        if self._duration is not None:
            self._set(self._duration)

    def extend(self, seconds: float) -> None:
        """Add to the time left. A hold without an expiry gets one, this far from now."""
        if self._running:
            self._set((self.seconds_left or 0) + seconds)
        else:
            self._duration = (self._duration or 0) + seconds

    def _set(self, seconds: float) -> None:
        self._notice_seconds = min(_LONGEST_NOTICE_SECONDS, seconds / 2)
        self._deadline, self.timestamp = time.monotonic() + seconds, time.time() + seconds
        self._notice_due = True

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def seconds_to_next_event(self) -> float:
        left = self.seconds_left
        return (
            math.inf if left is None else max(0.0, left - self._notice_seconds * self._notice_due)
        )

    def take_notice(self) -> bool:
        """True once for each expiry, shortly before it."""
        due = self._notice_due and not self.seconds_to_next_event()
        self._notice_due &= not due
        return due
