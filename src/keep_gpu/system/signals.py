"""Signals for a process's main thread, in one of two modes.

Normally a signal that ends a command raises `Interrupted`, so that it breaks any wait. While there
is a hold or a job to end in good order, signals are deferred: they queue up for `wait`.
"""

import functools
import os
import select
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WAKE = 0


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"received {signal.Signals(number).name}")
        self.number = number
        self.exit_code = 128 + number  # as a shell reports it


@functools.cache
def _pipe() -> tuple[int, int]:
    """Python writes each signal's number here, whichever thread the kernel gave it to."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    return reading, writing


def _handle(numbers: Collection[int], handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """A hang-up that was ignored, as under nohup, stays ignored, also for a job that we start."""
    _pipe()
    return {
        number: signal.signal(number, handler)
        for number in numbers
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }


def defer(*others: int) -> dict[int, Any]:
    """Queue the ending signals and `others` from now on. Returns their former handlers."""
    return _handle({*ENDING, *others}, lambda number, frame: None)


@contextmanager
def deferred(*others: int) -> Iterator[None]:
    former = defer(*others)
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


def interrupt() -> None:
    """Make the ending signals raise `Interrupted`, at once if one is already queued."""

    def handler(number: int, frame: object) -> None:
        raise Interrupted(number)

    _handle(ENDING, handler)
    pause(0)


def wake() -> None:
    """End the current `wait`, from any thread."""
    with suppress(BlockingIOError):  # it has plenty to wake up for already
        os.write(_pipe()[1], bytes([WAKE]))


def wait(timeout: float | None = None) -> int | None:
    """The next signal, `WAKE` if woken, or `None` once the time is up."""
    poller = select.poll()
    poller.register(_pipe()[0], select.POLLIN)
    if poller.poll(None if timeout is None else max(0.0, timeout) * 1000):
        return os.read(_pipe()[0], 1)[0]
    return None


def pause(timeout: float | None = None, ending: Collection[int] = ENDING) -> None:
    """Sleep until woken. Raises `Interrupted` for a signal of `ending`, and drops any other."""
    while (number := wait(timeout)) is not None:
        if number in ending:
            raise Interrupted(number)
        timeout = 0


def in_background(
    work: Callable[[], T],
    ending: Collection[int] = ENDING,
    timeout: float | None = None,
    on_wake: Callable[[], None] = lambda: None,
) -> T:
    """Run something that may block where no signal reaches it, as in a driver or an import.

    If a signal comes first, this raises `Interrupted` and leaves the work running. So does the
    timeout, with `TimeoutError`, and whatever `on_wake` raises.
    """
    from keep_gpu.system.threads import in_thread  # not before signals are deferred: it is slow

    deadline = None if timeout is None else time.monotonic() + timeout
    outcome = in_thread(work)
    outcome.add_done_callback(lambda _: wake())
    while not outcome.done():
        on_wake()
        if deadline is not None and time.monotonic() >= deadline:
            raise TimeoutError
        pause(None if deadline is None else deadline - time.monotonic(), ending)
    return outcome.result()
