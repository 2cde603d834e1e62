"""Stay with a hold on the main thread, which does nothing slow, so that signals act at once."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from keep_gpu.api import RELEASE_SECONDS
from keep_gpu.errors import ReleaseTimeoutError
from keep_gpu.hold.hold import Hold
from keep_gpu.system import signals

T = TypeVar("T")

_STARTING_RELEASE_SECONDS = 0.5


class SignalledError(Exception):
    def __init__(self, number: int) -> None:
        self.number = number
        super().__init__(f"received {signal.Signals(number).name}")


def pause(seconds: float | None) -> None:
    """Sleep until woken. Raises `SignalledError` for a signal that ends the command."""
    if (number := signals.wait(seconds)) in signals.ENDING:
        raise SignalledError(number)


def in_background(work: Callable[[], T]) -> T:
    """Run something that may sit in a driver or an import, and still hear signals."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)
        signals.wake()

    pause(0)
    threading.Thread(target=run, name="keep-gpu-start", daemon=True).start()
    while not results:
        if errors:
            raise errors[0]
        pause(None)
    return results[0]


def attend(hold: Hold, refresh_seconds: float | None = None) -> Iterator[None]:
    """Yield at each change until the hold ends. Raises its error; a signal releases it first."""
    try:
        while not hold.ended:
            yield
            pause(refresh_seconds)
    except SignalledError as signalled:
        if hold.held:
            hold.release(str(signalled), RELEASE_SECONDS)
        else:
            # A thread may be deep in importing torch. Our exit frees whatever it has by then.
            with suppress(ReleaseTimeoutError):
                hold.release(str(signalled), _STARTING_RELEASE_SECONDS)
        raise
    if hold.error:
        raise hold.error
