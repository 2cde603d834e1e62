"""What /proc says of other processes. Any of them may exit at any moment, or be hidden.

A read can also fail for our own reasons, as at the limit on open files. That says nothing of the
process, so it raises `OSError`, except in the functions that have an answer for "unknown".
"""

import functools
import os
import pwd
import re
import resource
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp, format_time

MARK_VARIABLE = "_KEEP_GPU_JOB"
OUR_NAME = "keep-gpu"

_CONTAINER_PARENTS = ("containerd-shim", "conmon")  # Docker's and Podman's, as `ps` calls them
_RLIMIT_LOCKS = 10  # Python has no name for it
_LEAST_LIMIT = 2**32


@dataclass(frozen=True)
class Process:
    """One process. Its start tells it from a later one with the same pid."""

    pid: int
    start_ticks: int
    parent: int = field(compare=False)
    group: int = field(compare=False)
    zombie: bool = field(compare=False)
    stopped: bool = field(compare=False)  # by a signal or a debugger
    name: str = field(compare=False)

    def has_ended(self) -> bool:
        """False if that cannot be told."""
        try:
            now = find(self.pid)
        except OSError:
            return False
        return now is None or now != self or now.zombie

    def send(self, number: int) -> None:
        """Only ever to a process that we have started."""
        with suppress(OSError):
            if find(self.pid) == self:  # and not a later one with its pid
                os.kill(self.pid, number)


_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID, which reads as empty if the process is gone or hidden."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except _GONE_OR_HIDDEN:
        return b""


def has_variable(pid: int, name: str, value: str) -> bool:
    """As the process was started."""
    return f"{name}={value}".encode(errors="replace") in read(pid, "environ").split(b"\0")


def find(pid: int) -> Process | None:
    head, _, tail = read(pid, "stat").rpartition(b")")  # the name may hold anything
    if not (fields := tail.split()):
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
        name=os.fsdecode(head.partition(b"(")[2]),
    )


def status_field(pid: int, name: str) -> str | None:
    """The first value on a line of /proc/PID/status."""
    _, found, rest = read(pid, "status").partition(f"\n{name}:".encode())
    return rest.split()[0].decode() if found else None


def owner(pid: int) -> int | None:
    """The uid, or `None` if it is unknown, as that of a host's process is in a container."""
    with suppress(OSError):
        if uid := status_field(pid, "Uid"):
            return int(uid)
    return None


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel option
        return [each.pid for each in map(find, all_pids()) if each and each.parent == pid]
    with suppress(*_GONE_OR_HIDDEN):
        tasks = os.listdir(f"/proc/{pid}/task")
        return [int(word) for task in tasks for word in read(pid, f"task/{task}/children").split()]
    return []


def descendants(
    roots: Iterable[int], skip: Callable[[int], bool] = lambda pid: False
) -> list[Process]:
    """Everything below `roots`, zombies included, except the branches that `skip` starts at."""
    found: dict[int, Process] = {}
    parents = list(roots) * 2  # again at the end, for an orphan that has moved up meanwhile
    while parents:
        for pid in children(parents.pop()):
            if pid not in found and not skip(pid) and (process := find(pid)):
                found[pid] = process
                parents.append(pid)
    return list(found.values())


def ancestors(pid: int) -> Iterator[int]:
    while (process := find(pid)) and (pid := process.parent):
        yield pid


class Identity(NamedTuple):
    uid: int
    user: str
    name: str
    started_at: Timestamp
    ancestors: frozenset[int]
    in_container: bool = False  # so a daemon has started it, for nobody knows whom


def identify(pids: Iterable[int]) -> dict[int, Identity]:
    """The owner, name and start of each process. Those that cannot be read are left out."""
    known = {}
    for pid in pids:
        with suppress(OSError):
            if process := find(pid):
                known[pid] = _identify(process)._replace(name=process.name)
    return known


@functools.lru_cache(maxsize=1024)
def _identify(process: Process) -> Identity:
    if (uid := owner(process.pid)) is None:
        raise ProcessLookupError  # which is not cached
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / os.sysconf("SC_CLK_TCK")
    started_at, above = format_time(time.time() - age), frozenset(ancestors(process.pid))
    in_container = any(name(pid) in _CONTAINER_PARENTS for pid in above)
    return Identity(uid, user_name(uid), process.name, started_at, above, in_container)


def name(pid: int) -> str | None:
    """What `ps` calls it, which the kernel cuts to 15 bytes. `None` if it is unknown."""
    with suppress(OSError):
        return os.fsdecode(read(pid, "comm")).removesuffix("\n") or None
    return None


def take_our_name() -> None:
    """Be listed as keep-gpu, and not as Python. Holds also know each other by that."""
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(OUR_NAME)


def has_open(pid: int, path: str) -> bool:
    with suppress(*_GONE_OR_HIDDEN):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == path:
                    return True
    return False


def describe(found: Collection[Process]) -> str:
    """The oldest few, by name and pid."""
    oldest = sorted(found, key=lambda each: (each.start_ticks, each.pid))[:3]
    text = ", ".join(
        f"{printable(name(each.pid) or each.name)} (pid {each.pid})" for each in oldest
    )
    return f"{text} and {len(found) - 3} more" if len(found) > 3 else text


def fingerprint(pid: int) -> str | None:
    """Text that no other process of this machine has, even after a reboot. `None` if it is gone."""
    process = find(pid)
    if process is None or process.zombie:
        return None
    return f"{boot_id()}/{pid}/{process.start_ticks}"


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip()


def machine_id() -> str:
    """Of those that run now. Containers show their host's boot, but each has sockets of its own."""
    return f"{boot_id()}/{os.readlink('/proc/self/ns/net')}"


def container_start() -> int | None:
    """Tells a container from an ended one, whose namespaces' numbers it may have got."""
    with suppress(PermissionError):
        return init.start_ticks if (init := find(1)) else None
    return None


def resource_limits() -> dict[str, tuple[int, int]]:
    """Soft and hard. No limit is -1, whatever this Python calls it."""
    names = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = {name: resource.getrlimit(getattr(resource, name)) for name in names}
    return {name: (_signed(soft), _signed(hard)) for name, (soft, hard) in limits.items()}


def _signed(limit: int) -> int:
    return limit if 0 <= limit < 2**63 else -1


def pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def login() -> str:
    """Differs between two processes if a child of one could not be given what the other has."""
    # Each ssh login has a session's scope of its own, which limits nothing.
    cgroups = re.sub(rb"/session-\w+\.scope", b"", read(os.getpid(), "cgroup"))
    ceilings = [hard for _, hard in resource_limits().values()]
    facts = os.getgid(), sorted(os.getgroups()), cgroups, ceilings, os.nice(0)
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def environment_with(changes: Mapping[str, str | None]) -> dict[str, str]:
    """Our environment with these changes, for a child. `None` unsets a variable."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


# A job's processes are marked, so that they can be found whatever becomes of their parents. A mark
# is inherited in two ways. One is a variable. The other is the limit on file locks, which Linux has
# not enforced since 2.4 and shows in /proc. It survives `env -i`, `setsid` and closed descriptors.


def new_mark() -> str:
    return os.urandom(8).hex()


def _as_limit(mark: str) -> int:
    return _LEAST_LIMIT + zlib.crc32(mark.encode(errors="replace"))


@contextmanager
def mark_passed_on(mark: str) -> Iterator[None]:
    """Mark the processes that this block starts by their limit. The caller sets the variable."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    with suppress(ValueError):  # the hard limit is lower, which leaves the variable
        resource.setrlimit(_RLIMIT_LOCKS, (_as_limit(mark), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


def marked(mark: str) -> list[Process]:
    """The running processes that carry the mark."""
    limit = re.compile(rb"Max file locks +%d " % _as_limit(mark))

    def has_it(pid: int) -> bool:
        in_limits = limit.search(read(pid, "limits")) is not None
        return in_limits or has_variable(pid, MARK_VARIABLE, mark)

    found = map(find, filter(has_it, all_pids()))
    return [process for process in found if process and not process.zombie]


def shed_mark() -> None:
    """Pass on no mark that this process has inherited."""
    os.environ.pop(MARK_VARIABLE, None)
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if soft >= _LEAST_LIMIT:
        resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))
