"""Signals as messages: a handler only queues one, and the command acts on it when it is ready."""

import math
import signal
import time

from keep_gpu.system.mailbox import Mailbox

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WAKE = 0

# A signal that the kernel gives to another thread, as it may after Ctrl-Z, does not wake this
# one, and its handler runs only once this one is back in Python.
_LONGEST_BLOCK_SECONDS = 0.25

_queue: Mailbox[int] = Mailbox()
_caught: set[int] = set()


def catch(*others: int) -> None:
    """Queue the signals that end a command, and `others`.

    A hang-up that was ignored, as under nohup, stays ignored, also for a job that we start.
    """
    for number in (*ENDING, *others):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: _queue.put(number))
            _caught.add(number)


def wake() -> None:
    """End the current `wait`, from any thread."""
    _queue.put(WAKE)


def wait(timeout: float | None = None) -> int:
    """The next signal, or `WAKE` if woken or out of time."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        left = deadline - time.monotonic()
        if (number := _queue.get(min(left, _LONGEST_BLOCK_SECONDS))) is not None:
            return number
        if left <= _LONGEST_BLOCK_SECONDS:
            return WAKE


def interrupt() -> None:
    """Make those signals raise KeyboardInterrupt instead, at once if one has already come."""
    for number in _caught:
        signal.signal(number, signal.default_int_handler)
    if wait(0):
        raise KeyboardInterrupt


def let_go() -> None:
    """From here on, those signals end the process as they would any other."""
    for number in _caught:
        signal.signal(number, signal.SIG_DFL)
