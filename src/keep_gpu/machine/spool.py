"""Where a user's detached jobs wait: one file for each, whose name says how far it has got.

    new  ->  waiting  ->  taken

Each step is a rename, which is atomic on NFS too, and of several processes only one can make it.
Whoever takes a job decides its fate, so it starts at most once. A home may serve several machines,
so names begin with a scope, which a reboot changes: then nothing starts by itself.
"""

import functools
import os
import socket
import zlib
from enum import Enum
from pathlib import Path

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import registration
from keep_gpu.machine.ipc import sockets
from keep_gpu.system import files, processes

_RUNNERS = "runner/"


class Stage(str, Enum):
    NEW = "new"  # written, but not yet accepted by the dispatcher
    WAITING = "waiting"
    TAKEN = "taken"  # started or dropped. It stays until its sweep has ended, for the tally


def folder() -> Path:
    return files.state_folder() / "spool"


def scope() -> str:
    """This boot, and within it one user's processes that see the same sockets and files."""
    return _scope(os.geteuid(), os.environ.get("KEEP_GPU_NAMESPACE", ""))


@functools.cache
def _scope(uid: int, namespace: str) -> str:
    view = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]
    return f"{processes.boot_id()}-{uid}-{zlib.crc32(ascii([*view, namespace]).encode()):08x}"


def path(job_id: str, stage: Stage, in_scope: str | None = None) -> Path:
    return folder() / f"{in_scope or scope()}.{stage.value}.{job_id}"


def environment_path(job_id: str) -> Path:
    return files.state_folder() / "environments" / f"{job_id}.json"


def ids(*stages: Stage) -> list[str]:
    """Oldest first. None if the spool cannot be read, as then nothing can have been submitted."""
    try:
        prefixes = tuple(f"{scope()}.{stage.value}." for stage in stages)
        names = os.listdir(folder())
    except (OSError, KeepGPUError):
        return []
    return sorted(name.split(".", 2)[2] for name in names if name.startswith(prefixes))


def has(job_id: str, in_scope: str) -> bool:
    return any(path(job_id, stage, in_scope).exists() for stage in Stage)  # in the order of moves


def move(job_id: str, source: Stage, target: Stage) -> bool:
    """False if somebody else has moved it first."""
    try:
        path(job_id, source).rename(path(job_id, target))
    except FileNotFoundError:
        return False
    return True


def take(job_id: str) -> bool:
    return move(job_id, Stage.WAITING, Stage.TAKEN)


def withdraw_elsewhere(job_id: str) -> None:
    """A job that reads as lost, so that no dispatcher of its scope can start it after all."""
    for entry in folder().glob(f"*.{Stage.WAITING.value}.{mark_of(job_id)}-*"):
        entry.unlink(missing_ok=True)


def name_in(job_id: str) -> str:
    return job_id.split("-", 2)[-1]


def mark_of(job_id: str) -> str:
    """The part of an id before the name, which is unique and short."""
    return job_id.removesuffix(f"-{name_in(job_id)}")


def check_name_is_free(name: str) -> None:
    """A waiting job has no socket under its name, so `registration` cannot see it."""
    if name in map(name_in, ids(Stage.WAITING)):
        raise registration.name_is_taken(name)


def become_runner(job_id: str) -> socket.socket:
    """For as long as it is open, this process is the job's one runner. Raises `OSError`."""
    return sockets.listen(f"{_RUNNERS}{mark_of(job_id)}")


def marks_with_runners() -> set[str]:
    return {name.removeprefix(_RUNNERS) for name in sockets.listening(_RUNNERS)}
