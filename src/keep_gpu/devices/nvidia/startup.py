"""How a process that exists only to hold starts the driver, and how it hears of others that do."""

import ctypes
import functools
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

FIRST_FRUGAL_DRIVER = (580, 105, 8)  # older ones boost anyway

# An MPS server serves one user at a time, and a process is its client from `cuInit` until it exits.
# So it waits there, deaf to signals, for other users' programs, and later ones wait for it. A
# process that cannot reach the daemon runs without it.
WITHOUT_MPS = {"CUDA_MPS_PIPE_DIRECTORY": "/dev/null"}

_UVM_DEVICE = b"/dev/nvidia-uvm"
_IN_OPEN = 0x20


def mps_may_run() -> bool:
    """Whether the MPS daemon's folder exists. Without it, `cuInit` has nothing to connect to."""
    return os.path.isdir(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))


def frugal_variables(engine: str) -> dict[str, str]:
    """The driver reads these once, at `cuInit`, and they would slow real work.

    Any context raises the card's clocks, which costs an H100 about 50 W, and each connection costs
    start-up time and memory. A value that the user has set stays.
    """
    names = ["CUDA_DEVICE_MAX_CONNECTIONS"]
    if engine != "torch":  # it counts on steady clocks to time its batches
        names.append("CUDA_DISABLE_PERF_BOOST")
    return {name: "1" for name in names if name not in os.environ}


@contextmanager
def environment(ours: Mapping[str, str]) -> Iterator[None]:
    """Set variables just for `cuInit`. They bypass `os.environ`, so no child inherits them."""
    try:
        for name, value in ours.items():
            os.putenv(name, value)
        yield
    finally:
        for name in ours:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


class StartWatch:
    """Notices any process starting CUDA: each opens nvidia-uvm well before it can allocate."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._last_start = -math.inf
        # Where the device cannot be watched, no start is ever heard of.
        self._events: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        libc.inotify_add_watch(self._events, _UVM_DEVICE, _IN_OPEN)

    def seconds_since_last(self) -> float:
        with suppress(OSError):
            os.read(self._events, 4096)
            self._last_start = time.monotonic()
        return time.monotonic() - self._last_start


start_watch = functools.cache(StartWatch)
