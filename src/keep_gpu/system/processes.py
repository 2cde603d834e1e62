"""What /proc says of other processes. Any of them may exit at any moment, or be hidden."""

import functools
import os
import pwd
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Process:
    """One process. Its start tells it from a later one with the same pid."""

    pid: int
    start_ticks: int
    parent: int = field(compare=False)
    group: int = field(compare=False)
    zombie: bool = field(compare=False)
    stopped: bool = field(compare=False)  # by a signal or a debugger

    @property
    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / os.sysconf("SC_CLK_TCK")

    def is_running(self) -> bool:
        now = find(self.pid)
        return now is not None and now == self and not now.zombie


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def find(pid: int) -> Process | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()  # the name before may hold anything
    if not fields:
        return None
    # A main thread that has exited reads as a zombie while other threads still run.
    zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
    return Process(
        pid,
        parent=int(fields[1]),
        group=int(fields[2]),
        start_ticks=int(fields[19]),
        zombie=zombie,
        stopped=fields[0] in b"Tt",
    )


def status_field(pid: int, name: str) -> str | None:
    """The first value on a line of /proc/PID/status."""
    _, found, rest = _read(pid, "status").partition(f"\n{name}:".encode())
    return rest.split()[0].decode() if found else None


def owner(pid: int) -> int | None:
    """The uid, or `None` for a pid that is not ours to see, as a host's is from a container."""
    uid = status_field(pid, "Uid")
    return None if uid is None else int(uid)


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel option
        return [each.pid for each in map(find, _all_pids()) if each and each.parent == pid]
    with suppress(OSError):
        tasks = os.listdir(f"/proc/{pid}/task")
        return [int(word) for task in tasks for word in _read(pid, f"task/{task}/children").split()]
    return []


def descendants(roots: Iterable[int], skip: Collection[int] = ()) -> list[Process]:
    """Everything below `roots`, zombies included, except the branches that start at `skip`."""
    found: dict[int, Process] = {}
    parents = list(roots)
    while parents:
        for pid in children(parents.pop()):
            if pid not in found and pid not in skip and (process := find(pid)):
                found[pid] = process
                parents.append(pid)
    return list(found.values())


def descends_from(pid: int, ancestor: int) -> bool:
    while (process := find(pid)) and process.parent:
        if (pid := process.parent) == ancestor:
            return True
    return False


def started_with(variable: str, value: str) -> list[Process]:
    """The running processes whose environment had this entry at their start."""
    entry = f"{variable}={value}".encode()
    pids = (pid for pid in _all_pids() if entry in _read(pid, "environ").split(b"\0"))
    return [process for process in map(find, pids) if process]


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]
