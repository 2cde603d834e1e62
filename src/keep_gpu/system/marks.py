"""Mark a job's processes, so that they can be found whatever becomes of their parents.

A mark is inherited in two ways. One is a variable. The other is the limit on file locks, which
Linux has not enforced since 2.4 and shows in /proc. The limit survives
`env -i`, `setsid` and the closing of descriptors.
"""

import os
import re
import resource
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from keep_gpu.system import processes
from keep_gpu.system.processes import Process

VARIABLE = "_KEEP_GPU_JOB"

_RLIMIT_LOCKS = 10  # Python has no name for it
_LEAST_LIMIT = 2**32


def new_mark() -> str:
    return os.urandom(8).hex()


def _as_limit(mark: str) -> int:
    return _LEAST_LIMIT + zlib.crc32(mark.encode(errors="replace"))


@contextmanager
def passed_on(mark: str) -> Iterator[None]:
    """Put the mark in the limit of processes started in this block. The caller sets `VARIABLE`."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    with suppress(ValueError):  # the hard limit is lower, which leaves the variable
        resource.setrlimit(_RLIMIT_LOCKS, (_as_limit(mark), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


def find(mark: str) -> list[Process]:
    """The running processes that carry the mark."""
    entry = f"{VARIABLE}={mark}".encode(errors="replace")
    limit = re.compile(rb"Max file locks +%d " % _as_limit(mark))

    def has_it(pid: int) -> bool:
        in_limits = limit.search(processes.read(pid, "limits")) is not None
        return in_limits or entry in processes.read(pid, "environ").split(b"\0")

    found = map(processes.find, filter(has_it, processes.all_pids()))
    return [process for process in found if process and not process.zombie]


def shed() -> None:
    """Pass on no mark that this process has inherited."""
    os.environ.pop(VARIABLE, None)
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if soft >= _LEAST_LIMIT:
        resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))
