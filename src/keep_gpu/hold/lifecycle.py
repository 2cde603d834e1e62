"""A hold's phases, what moves it between them, and its expiry. Pure: no I/O, threads or clock.

There are two ways to end. `END` is polite: a hold that is lent drains, keeping its claim for the
job, and stops when the last loan is over. `ABORT` stops it at once. The first ending is the one
that is told, and only an expiry can be taken back.
Once a hold is stopping, news from its other threads comes too late to matter.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError
from keep_gpu.status import Cause, Phase, how_it_ended, notice_after
from keep_gpu.system.text import first_line


class Trigger(Enum):
    BLOCKED = auto()  # the GPUs are not to be had yet
    CLAIMED = auto()
    RESERVED = auto()
    LEND = auto()
    ALL_RETURNED = auto()
    END = auto()
    ABORT = auto()
    FREED = auto()
    EXTENDED = auto()  # after its time was up


_STOP = {Trigger.END: Phase.STOPPING, Trigger.ABORT: Phase.STOPPING}

TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    Phase.LOOKING: {Trigger.BLOCKED: Phase.QUEUED, Trigger.CLAIMED: Phase.ALLOCATING, **_STOP},
    Phase.QUEUED: {Trigger.BLOCKED: Phase.QUEUED, Trigger.CLAIMED: Phase.ALLOCATING, **_STOP},
    Phase.ALLOCATING: {Trigger.BLOCKED: Phase.QUEUED, Trigger.RESERVED: Phase.HOLDING, **_STOP},
    Phase.HOLDING: {Trigger.LEND: Phase.LENT, **_STOP},
    Phase.LENT: {
        Trigger.ALL_RETURNED: Phase.HOLDING,
        Trigger.END: Phase.DRAINING,
        Trigger.ABORT: Phase.STOPPING,
    },
    Phase.DRAINING: {
        Trigger.ALL_RETURNED: Phase.STOPPING,
        Trigger.EXTENDED: Phase.LENT,
        Trigger.END: Phase.DRAINING,
        Trigger.ABORT: Phase.STOPPING,
    },
    Phase.STOPPING: dict.fromkeys(Trigger, Phase.STOPPING) | {Trigger.FREED: Phase.ENDED},
    Phase.ENDED: dict.fromkeys(Trigger, Phase.ENDED),
}


@dataclass(frozen=True)
class Ending:
    cause: Cause
    reason: str
    error: KeepGPUError | None = None

    @classmethod
    def of(cls, error: KeepGPUError) -> "Ending":
        cause = Cause.NOT_OBTAINED if isinstance(error, NotObtainedError) else Cause.FAILED
        return cls(cause, first_line(error), error)  # later lines are advice


@dataclass(frozen=True)
class DueStop:
    """From `stop --in`."""

    at: float  # on the monotonic clock
    ending: Ending
    by_admin: bool  # so its owner cannot put it off


@dataclass(frozen=True)
class Lifecycle:
    phase: Phase = Phase.LOOKING
    ending: Ending | None = None
    is_final: bool = False  # something other than its expiry has ended it

    @property
    def can_be_extended(self) -> bool:
        return self.phase is Phase.DRAINING and not self.is_final

    @property
    def is_stopping(self) -> bool:
        return self.phase in (Phase.STOPPING, Phase.ENDED)

    def after(self, trigger: Trigger, ending: Ending | None = None) -> "Lifecycle":
        """Raises `KeyError` for a trigger that cannot occur in this phase."""
        phase = TRANSITIONS[self.phase][trigger]
        if trigger is Trigger.EXTENDED:
            return Lifecycle(phase)
        is_final = self.is_final or (ending is not None and ending.cause is not Cause.EXPIRED)
        return Lifecycle(phase, self.ending or ending, is_final)

    def refusal(self, hold_name: str) -> HoldEndedError | None:
        """The answer to a request for more work or time, once the hold is ending."""
        if self.ending is None:
            return None
        return HoldEndedError(f"{hold_name} {how_it_ended(self.ending.cause, self.ending.reason)}")


@dataclass(frozen=True)
class Expiry:
    """When a hold ends by itself. Times are on a monotonic clock, which nobody can set."""

    duration: float | None  # until the clock starts, which is once the memory is held
    started_at: float | None = None
    deadline: float = math.inf
    notice_at: float = math.inf  # when to warn of the deadline

    def started(self, now: float) -> "Expiry":
        return replace(self, started_at=now)._ending_in(self.duration or math.inf, now)

    def extended(self, seconds: float, now: float) -> "Expiry":
        """A hold without an expiry gets one, this far from now."""
        if self.started_at is None:
            return Expiry((self.duration or 0) + seconds)
        return self._ending_in((self.seconds_left(now) or 0) + seconds, now)

    def capped(self, seconds: float, now: float) -> "Expiry":
        return self._ending_in(seconds, now) if now + seconds < self.deadline else self

    def total_seconds(self) -> float:
        """From when the memory is held to the deadline."""
        if self.started_at is None:
            return self.duration or math.inf
        return self.deadline - self.started_at

    def _ending_in(self, seconds: float, now: float) -> "Expiry":
        return replace(self, deadline=now + seconds, notice_at=now + notice_after(seconds))

    def noticed(self) -> "Expiry":
        return replace(self, notice_at=math.inf)

    def seconds_left(self, now: float) -> float | None:
        return None if self.deadline == math.inf else max(0.0, self.deadline - now)
