"""A background hold that lives only as long as its starter, until that confirms it.

Until then it logs, notifies and records nothing. The pipe to its stdin decides: a byte confirms,
and the end of the pipe, however the starter has gone, ends the hold.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from keep_gpu.errors import KeepGPUError
from keep_gpu.hold.background import Started, tell_parent_all
from keep_gpu.hold.events import Event, Subscriber
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.machine.registration import new_name
from keep_gpu.reports.history import hold_log
from keep_gpu.settings import HoldSettings
from keep_gpu.status import Cause, HoldStatus
from keep_gpu.system import console, detach
from keep_gpu.system.best_effort import in_thread

if TYPE_CHECKING:
    from keep_gpu.hold.hold import Hold


@dataclass(frozen=True)
class Confirmed:
    status: HoldStatus


@dataclass(frozen=True)
class Stopped:
    """On purpose, unlike any other end."""

    words: str


News = Started | Confirmed | Stopped | str | KeepGPUError  # text is a warning


class ProvisionalHold:
    """The starter's side. `tell` gets each piece of news, on another thread."""

    def __init__(self, settings: HoldSettings, tell: Callable[[News], None]) -> None:
        name = settings.name or new_name()
        task = replace(settings, name=name)
        self._child = detach.Child(f"{__name__}:be_it", name, task, hold_log(name), stay=True)
        self._relaying = in_thread(lambda: self._relay(tell))

    def _relay(self, tell: Callable[[News], None]) -> None:
        news: News = ""
        while not isinstance(news, Confirmed | Stopped | KeepGPUError):
            try:
                news = self._child.receive()
            except KeepGPUError as death:
                news = death
            tell(news)

    def confirm(self) -> None:
        """Returns once `tell` has had `Confirmed`, or the reason why the hold has ended."""
        self._child.tell(b"y")
        self._relaying.result()

    def close(self) -> None:
        """Unless it is confirmed, its GPUs are free when this returns."""
        self._child.hang_up()
        self._relaying.result()


def be_it(settings: HoldSettings, parent: detach.Parent) -> None:
    from keep_gpu.hold.foreground import hold_until_it_ends  # the starter has no use for it

    path, decided, confirmed = hold_log(str(settings.name)), threading.Event(), threading.Event()

    def once_confirmed(subscriber: Subscriber) -> Subscriber:
        def hear(event: Event, status: HoldStatus) -> None:
            decided.wait()  # later events stay in this subscriber's backlog meanwhile
            if confirmed.is_set():
                subscriber(event, status)

        return hear

    def tell(event: Event, status: HoldStatus) -> None:
        if event.is_last:
            decided.set()
        if event.is_last and status.cause == Cause.STOPPED:
            parent.send(Stopped(status.ending_words))
        tell_parent_all(parent, path, event, status)

    def await_decision(hold: "Hold") -> None:
        if not sys.stdin.buffer.read(1):
            hold.end(Ending(Cause.RELEASED, "it was not confirmed"), drain=False)
        elif not hold.ending:
            confirmed.set()
            decided.set()
            parent.send(Confirmed(hold.snapshot()))

    try:
        hold_until_it_ends(settings, [tell], await_decision, log_file=path, gate=once_confirmed)
    except Exception as error:
        parent.send(console.as_our_error(error))
        if confirmed.is_set():
            raise
    finally:
        with suppress(OSError):
            if not (confirmed.is_set() or path.stat().st_size):
                path.unlink()
