"""What happens to a hold, and how its subscribers hear of it without ever holding it up."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.status import GPUStatus, HoldStatus
from keep_gpu.system.best_effort import best_effort
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.units import Size

_BACKLOG = 1000  # a subscriber that is stuck for days loses the oldest events


class Launched:
    """Always the first event."""


@dataclass(frozen=True)
class Queued:
    """The hold has to wait, or what it waits for has changed."""

    reason: str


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


class Expiring:
    """The time will soon be up."""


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
    Launched | Queued | Obtained | GPUChanged | Remark | Lost | Expiring | Idle | Draining | Ended
)
Subscriber = Callable[[Event, HoldStatus], None]  # gets the hold as it was just after the event


class EventBus:
    """Each subscriber has a thread and a backlog of its own, so a slow one delays only itself."""

    def __init__(self) -> None:
        self._backlogs: dict[threading.Thread, Mailbox[tuple[Event, HoldStatus]]] = {}

    def subscribe(self, subscriber: Subscriber) -> None:
        backlog: Mailbox[tuple[Event, HoldStatus]] = Mailbox(_BACKLOG)
        thread = threading.Thread(
            target=_deliver, args=(backlog, subscriber), name="keep-gpu-events", daemon=True
        )
        thread.start()
        self._backlogs[thread] = backlog

    def publish(self, event: Event, hold: HoldStatus) -> None:
        for backlog in self._backlogs.values():
            backlog.put((event, hold))

    def join(self, timeout: float) -> None:
        """After `Ended`, give the subscribers this long to hear of it."""
        deadline = time.monotonic() + timeout
        for thread in self._backlogs:
            thread.join(max(0.0, deadline - time.monotonic()))


def _deliver(backlog: Mailbox[tuple[Event, HoldStatus]], subscriber: Subscriber) -> None:
    while item := backlog.get():
        with best_effort("a subscriber to the hold's events"):
            subscriber(*item)
        if isinstance(item[0], Ended):
            return
