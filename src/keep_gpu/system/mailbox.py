"""A queue with one reader, which any thread or signal handler may write to.

`queue.SimpleQueue` promises that too. But up to Python 3.12, a timeout that runs out at the wrong
moment makes its `get` block for ever. `queue.Queue` can deadlock inside a signal handler.
"""

import math
import threading
import time
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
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
