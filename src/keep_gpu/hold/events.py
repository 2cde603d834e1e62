"""What happens to a hold, and how its subscribers hear of it without ever holding it up."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.status import GPUStatus, HoldStatus, LoanStatus
from keep_gpu.system.best_effort import best_effort
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.units import Size

_BACKLOG = 1000  # a subscriber that is stuck for days loses the oldest events
_FINISH_SECONDS = 1.5  # a stalled terminal must not keep a process from exiting


class Launched:
    """Always the first event."""


@dataclass(frozen=True)
class Queued:
    """The hold has to wait, or what it waits for has changed."""

    reason: str
    place: int | None = None


@dataclass(frozen=True)
class Obtained:
    gpus: tuple[GPU, ...]
    size: Size
    seconds_left: float | None
    idle_timeout: float | None = None


@dataclass(frozen=True)
class GPUChanged:
    """A new state, or a failed attempt to reserve."""

    gpu: GPU
    before: GPUStatus
    status: GPUStatus
    error: KeepGPUError | None


@dataclass(frozen=True)
class Remark:
    """Something that the owner should know."""

    text: str


@dataclass(frozen=True)
class Lost:
    """Some of the GPUs that were held have failed."""

    uuids: tuple[str, ...]


class Resized:
    """The hold has other GPUs now, or another size."""


class Taken:
    """Another user's process has come to one of the GPUs."""


@dataclass(frozen=True)
class LoanStarted:
    """The borrower has been told that the memory is free."""

    loan: LoanStatus


@dataclass(frozen=True)
class LoanEnded:
    """For each loan that has started, unless the hold stops first."""

    loan: LoanStatus


class Expiring:
    """The time will soon be up."""


@dataclass(frozen=True)
class StopIsDue:
    seconds_left: float
    ending: Ending


@dataclass(frozen=True)
class Idle:
    """It will end unless its owner uses it within this time."""

    seconds_left: float


@dataclass(frozen=True)
class Draining:
    ending: Ending


@dataclass(frozen=True)
class Ended:
    """Always the last event. The memory is free."""

    ending: Ending


Event = (
    Launched
    | Queued
    | Obtained
    | GPUChanged
    | Remark
    | Lost
    | Resized
    | Taken
    | LoanStarted
    | LoanEnded
    | Expiring
    | StopIsDue
    | Idle
    | Draining
    | Ended
)
Subscriber = Callable[[Event, HoldStatus], None]  # gets the hold as it was just after the event
Gate = Callable[[Subscriber], Subscriber]  # goes before the log, the history and --notify


def no_gate(subscriber: Subscriber) -> Subscriber:
    return subscriber


class EventBus:
    """Each subscriber has a thread and a backlog of its own, so a slow one delays only itself."""

    def __init__(self) -> None:
        self._backlogs: dict[threading.Thread, Mailbox[tuple[Event, HoldStatus]]] = {}
        self._timeouts: dict[threading.Thread, float] = {}

    def subscribe(self, subscriber: Subscriber, timeout: float = _FINISH_SECONDS) -> None:
        """`timeout`: how long `join` waits for it."""
        backlog: Mailbox[tuple[Event, HoldStatus]] = Mailbox(_BACKLOG)
        thread = threading.Thread(
            target=_deliver, args=(backlog, subscriber), name="keep-gpu-events", daemon=True
        )
        thread.start()
        self._backlogs[thread], self._timeouts[thread] = backlog, timeout

    def publish(self, event: Event, hold: HoldStatus) -> None:
        for backlog in self._backlogs.values():
            backlog.put((event, hold))

    def join(self) -> None:
        """After `Ended`, wait until the subscribers have dealt with it."""
        began = time.monotonic()
        for thread, timeout in self._timeouts.items():
            thread.join(max(0.0, began + timeout - time.monotonic()))


def _deliver(backlog: Mailbox[tuple[Event, HoldStatus]], subscriber: Subscriber) -> None:
    while item := backlog.get():
        with best_effort("a subscriber to the hold's events"):
            subscriber(*item)
        if isinstance(item[0], Ended):
            return
