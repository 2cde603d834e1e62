"""When a hold ends by itself: at its expiry, or once it has been idle for too long."""

import time
from collections.abc import Callable

from keep_gpu.hold.events import Event, Expiring, Idle
from keep_gpu.hold.lifecycle import Cause, Ending, Expiry
from keep_gpu.machine.admission import limits
from keep_gpu.settings import HoldSettings
from keep_gpu.units import format_duration


class Timers:
    """The hold's lock guards it."""

    def __init__(self, settings: HoldSettings, publish: Callable[[Event], None]) -> None:
        self.expiry = Expiry(settings.duration)
        self._idle, self._publish = Expiry(settings.idle_timeout), publish

    def start(self) -> None:
        now = time.monotonic()
        self.expiry, self._idle = self.expiry.started(now), self._idle.started(now)

    def extend(self, seconds: float) -> None:
        """Raises `NotPermittedError` beyond the limit, which the admin may have changed since."""
        extended = self.expiry.extended(seconds, time.monotonic())
        # Rounded, so that the clock's fractions cannot carry an exact request over the limit.
        total = round(extended.total_seconds(), 3)
        limits.within(limits.current().duration, total, "a hold")
        self.expiry = extended

    def check(self, used_at: float) -> Ending | None:
        """Publish the warnings that are due. `used_at` is when the owner last used a GPU."""
        now = time.monotonic()
        if self._idle.started_at is not None and used_at > self._idle.started_at:
            self._idle = self._idle.started(used_at)
        if now >= self.expiry.notice_at:
            self.expiry = self.expiry.noticed()
            self._publish(Expiring())
        if now >= self._idle.notice_at:
            self._idle = self._idle.noticed()
            self._publish(Idle(self._idle.seconds_left(now) or 0))
        if now >= self.expiry.deadline:
            return Ending(Cause.EXPIRED, "its time is up")
        if now >= self._idle.deadline:
            return Ending(
                Cause.IDLE, f"it was not used for {format_duration(self._idle.duration or 0)}"
            )
        return None

    def next_check(self) -> float:
        """On the monotonic clock."""
        return min(min(each.notice_at, each.deadline) for each in (self.expiry, self._idle))
