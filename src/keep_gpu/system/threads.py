"""Work on other threads: a mailbox, and work on the side whose failure must change nothing else."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic, TypeVar

from keep_gpu.system.text import first_line

T = TypeVar("T")

log = logging.getLogger(__name__)


@contextmanager
def best_effort(what: str, level: int = logging.WARNING) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.log(level, "%s failed: %s", what, first_line(error), exc_info=level == logging.DEBUG)


def best_effort_in_thread(
    what: str, work: Callable[[], None], level: int = logging.WARNING
) -> threading.Thread:
    """On a thread of its own, so that it cannot even delay the caller."""

    def run() -> None:
        with best_effort(what, level):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one cannot keep the interpreter from exiting."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="keep-gpu-work", daemon=True).start()
    return outcome


class Mailbox(Generic[T]):
    """A queue with one reader, which any thread or signal handler may write to.

    `queue.SimpleQueue` promises that too. But up to Python 3.12, a timeout that runs out at the
    wrong moment makes its `get` block for ever. `queue.Queue` can deadlock inside a signal handler.
    """

    def __init__(self, capacity: int | None = None) -> None:
        """Beyond `capacity` unread items, the oldest are dropped."""
        self._items: deque[T] = deque(maxlen=capacity)
        self._flag = threading.Lock()  # unlocked: something may have come

    def put(self, item: T) -> None:
        try:
            self._items.append(item)
        finally:  # with no Python call on the way, so that Ctrl-C cannot leave the reader asleep
            try:  # noqa: SIM105
                self._flag.release()
            except RuntimeError:
                pass  # it is already unlocked

    def get(self, timeout: float = math.inf) -> T | None:
        """The oldest item, or `None` on a timeout: an exception would cost CPU at every batch."""
        deadline = time.monotonic() + timeout
        while not self._items:
            if timeout <= 0 or not self._flag.acquire(True, min(timeout, threading.TIMEOUT_MAX)):
                return None
            timeout = deadline - time.monotonic()
        return self._items.popleft()
