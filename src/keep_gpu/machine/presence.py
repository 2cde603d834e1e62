"""Tell whether anything of the user's still runs in another container on this machine.

Its pids and sockets mean nothing here, but a lock in the shared state folder does.
"""

import fcntl
import functools
import os
import zlib
from contextlib import suppress
from pathlib import Path

from keep_gpu.machine import spool
from keep_gpu.system import files, processes


def here() -> str:
    return f"{spool.scope()}-{zlib.crc32(str(processes.pid_namespace()).encode()):08x}"


def _folder() -> Path:
    return files.state_folder() / "presence"


def announce() -> None:
    """For as long as this process lives."""
    with suppress(OSError):  # then others cannot tell
        _lock(_folder() / here())


@functools.cache
def _lock(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise


def has_gone(place: str) -> bool:
    """For what `here` gave in another container. False if that cannot be told."""
    with suppress(OSError), (_folder() / place).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def prune(oldest_time: float) -> None:
    for path in _folder().glob("*"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < oldest_time and has_gone(path.name):
                path.unlink()
