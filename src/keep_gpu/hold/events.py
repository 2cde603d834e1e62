"""What happens to a hold, and how its subscribers hear of it without ever holding it up."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from keep_gpu.errors import KeepGPUError
from keep_gpu.status import HoldStatus
from keep_gpu.storage import history
from keep_gpu.storage.report import GPUReport
from keep_gpu.system.notify import Listener
from keep_gpu.system.threads import Mailbox, best_effort
from keep_gpu.units import now_text

log = logging.getLogger(__name__)

_BACKLOG = 1000  # a subscriber that is stuck for days loses the oldest events
_FINISH_SECONDS = 1.5  # a stalled terminal must not keep a process from exiting

# `--notify` hears of these, under the same names. `gave_up` is the end of one that got no GPUs.
Notified = Literal[
    "obtained", "lost", "taken", "wanted", "resized", "expiring", "idle", "gave_up", "ended"
]
Kind = Notified | Literal["queued", "gpu", "remark", "lent", "returned", "draining"]


class Event(NamedTuple):
    kind: Kind
    text: str
    level: int = logging.INFO  # in the log. A steady hold is quiet
    uuids: tuple[str, ...] = ()  # the GPUs concerned; none: all
    error: KeepGPUError | None = None

    @property
    def is_last(self) -> bool:
        """Then the memory is free."""
        return self.kind in ("gave_up", "ended")


Subscriber = Callable[[Event, HoldStatus], None]  # gets the hold as it was just after the event


def remark(text: str) -> Event:
    """Something that the owner should know."""
    return Event("remark", text, logging.WARNING)


class EventBus:
    """Each subscriber has a thread and a backlog of its own, so a slow one delays only itself."""

    def __init__(self) -> None:
        self._backlogs: dict[threading.Thread, Mailbox[tuple[Event, HoldStatus]]] = {}
        self._timeouts: dict[threading.Thread, float] = {}

    def subscribe(
        self, subscriber: Subscriber, timeout: float = _FINISH_SECONDS, withheld: bool = False
    ) -> None:
        """`timeout`: how long `join` waits for it. If it is `withheld`, its events wait."""
        backlog: Mailbox[tuple[Event, HoldStatus]] = Mailbox(_BACKLOG)
        thread = threading.Thread(
            target=_deliver, args=(backlog, subscriber), name="keep-gpu-events", daemon=True
        )
        self._backlogs[thread], self._timeouts[thread] = backlog, timeout
        if not withheld:
            thread.start()

    def release_withheld(self) -> None:
        for thread in self._backlogs:
            if thread.ident is None:
                thread.start()

    def publish(self, event: Event, hold: HoldStatus) -> None:
        for backlog in self._backlogs.values():
            backlog.put((event, hold))

    def join(self) -> None:
        """After the last event, wait until the subscribers have dealt with it."""
        began = time.monotonic()
        for thread, timeout in self._timeouts.items():
            if thread.is_alive():
                thread.join(max(0.0, began + timeout - time.monotonic()))


def _deliver(backlog: Mailbox[tuple[Event, HoldStatus]], subscriber: Subscriber) -> None:
    while item := backlog.get():
        with best_effort("a subscriber to the hold's events"):
            subscriber(*item)
        if item[0].is_last:
            return


# Subscribers


def to_log(event: Event, hold: HoldStatus) -> None:
    is_traced = event.error is not None and log.isEnabledFor(logging.DEBUG)
    log.log(event.level, "%s", event.text, exc_info=event.error if is_traced else None)


def to_log_briefly(event: Event, hold: HoldStatus) -> None:
    """For a hold that is only the means to something else: just waits and warnings."""
    is_routine = event.level < logging.WARNING and event.kind != "queued"
    to_log(event._replace(level=logging.DEBUG) if is_routine else event, hold)


def to_command(command: str, event: Event, hold: HoldStatus) -> None:
    """For `--notify`."""
    if event.kind in get_args(Notified):
        gpus = tuple(gpu for gpu in hold.gpus if gpu.uuid in event.uuids or not event.uuids)
        details = asdict(replace(hold, gpus=gpus, cause=hold.cause if event.is_last else None))
        del details["state"]  # the event says what has become of the hold
        Listener(command).send(event.kind, details | {"message": event.text})


class Recording:
    """Keeps the hold's record in the history."""

    def __init__(self, log: Path | None = None) -> None:
        self._log = log
        self._writer: history.HistoryWriter | None = None

    def __call__(self, event: Event, hold: HoldStatus) -> None:
        if event.kind == "queued" and not self._writer:
            self._update(hold)
        elif event.kind in ("obtained", "resized"):
            gpus = dict(self._writer.record.gpus) if self._writer else {}  # also those given back
            for gpu in hold.gpus:
                earlier = gpus.get(str(gpu.index), GPUReport())
                most = max(earlier.keeper_bytes, gpu.held_bytes or 0)
                gpus[str(gpu.index)] = GPUReport(uuid=gpu.uuid, keeper_bytes=most)
            self._update(hold, outcome=history.RUNNING, started_at=hold.held_since, gpus=gpus)
        # One that is refused at once leaves no record, or a retry loop would fill the history.
        elif event.is_last and (self._writer or not event.error):
            code = event.error.exit_code if event.error else 0
            self._update(
                hold, outcome=hold.cause, reason=hold.reason, exit_code=code, ended_at=now_text()
            )

    def _update(self, hold: HoldStatus, **changes: Any) -> None:
        if self._writer is None:
            record = history.HistoryRecord(
                id=str(hold.id),
                name=hold.name,
                kind="hold",
                note=hold.note,
                host=socket.gethostname(),
                queued_at=hold.started_at or now_text(),
                outcome=history.QUEUED,
                simulated=hold.simulated,
                log=str(self._log) if self._log else None,
            )
            self._writer = history.HistoryWriter(record)
        self._writer.update(**changes)
