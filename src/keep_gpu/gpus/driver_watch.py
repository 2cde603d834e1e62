"""Tell whether one of this user's programs could come to a GPU at any moment.

A program opens its vendor's device when it starts the driver, well before it can allocate. The
kernel reports that for free, whereas asking the telemetry often enough takes 3% of a core.
"""

import ctypes
import math
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from keep_gpu.system import processes

_IN_OPEN_OR_CLOSE = 0x38
_GATHER_SECONDS = 0.1  # an open is reported before it shows in /proc


class DriverWatch:
    def __init__(self, device: str | None, on_change: Callable[[], None] = lambda: None) -> None:
        """Pretend GPUs have no `device`. `on_change` must not block."""
        # True while that is unknown, which is for good if the device cannot be watched.
        self.program_may_come = device is not None
        self._event_at, self._on_change, self._watch = -math.inf, on_change, -1
        self._closed = threading.Event()
        if device is None:
            return
        self._libc = ctypes.CDLL(None)
        self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watch = self._libc.inotify_add_watch(self._events, device.encode(), _IN_OPEN_OR_CLOSE)
        if self._watch >= 0:
            self._thread = threading.Thread(
                target=self._run, args=(device,), name="keep-gpu-driver-watch", daemon=True
            )
            self._thread.start()
        elif self._events >= 0:
            os.close(self._events)

    @property
    def quiet_seconds(self) -> float:
        """Since any process on the machine last started or left the driver."""
        return time.monotonic() - self._event_at

    def _run(self, device: str) -> None:
        news = select.poll()
        news.register(self._events, select.POLLIN)
        while not self._closed.is_set():
            with suppress(OSError):
                self.program_may_come = any(_uses(pid, device) for pid in processes.all_pids())
            news.poll()
            os.read(self._events, 2**16)
            self.program_may_come, self._event_at = True, time.monotonic()
            self._on_change()
            self._closed.wait(_GATHER_SECONDS)

    def close(self) -> None:
        if self._watch >= 0:
            self._closed.set()
            self._libc.inotify_rm_watch(self._events, self._watch)  # which is an event too
            self._thread.join()
            os.close(self._events)


def _uses(pid: int, device: str) -> bool:
    """Whether it is a program of this user's, and has started the driver."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        if pid != os.getpid() and os.stat(f"/proc/{pid}").st_uid == os.getuid():
            return processes.has_open(pid, device) and processes.name(pid) != processes.OUR_NAME
    return False
