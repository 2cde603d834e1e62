"""Where a user's detached jobs wait: one small file for each, whose name says how far it has got.

    waiting  ->  taken  ->  ended

A job that is taken but cannot be started just now goes back to waiting.

Each step is a rename, which is atomic on NFS too, and of several processes only one can make it.
Whoever takes a job decides its fate, so it starts at most once. A home may serve several machines,
so names begin with a scope, which a reboot changes: then nothing starts by itself.
"""

import fcntl
import functools
import json
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from keep_gpu.errors import KeepGPUError
from keep_gpu.status import name_in
from keep_gpu.system import files, processes
from keep_gpu.system.records import read_record

VERSION = 2
MOST_WAITING = 10_000


class Stage(str, Enum):
    WAITING = "waiting"
    TAKEN = "taken"  # started or dropped
    CANCELLED = "cancelled"  # while its record could not be written, as on a full disk
    ENDED = "ended"  # and its end has been told. It stays for the tally of its sweep


@dataclass(frozen=True)
class Entry:
    """A job's place. The job itself is stored with its record."""

    id: str
    line: str = ""  # jobs in one line start in order. A hold's is named by its id
    hold_id: str | None = None
    wait_seconds: float | None = None
    give_up_at: float | None = None  # on the monotonic clock, which lasts as long as the scope
    login: str = ""  # of its submission
    requeue: bool = False  # it has asked to outlive even a stop of its hold
    stage: Stage = Stage.WAITING


def folder() -> Path:
    return files.state_folder() / "spool"


def scope() -> str:
    """This boot, and within it one user's processes that share sockets, files and this format."""
    return _scope(os.geteuid(), os.environ.get("KEEP_GPU_NAMESPACE", ""))


@functools.cache
def _scope(uid: int, namespace: str) -> str:
    view = [*(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")), namespace, VERSION]
    view.append(processes.container_start())
    return f"{processes.boot_id()}-{uid}-{zlib.crc32(ascii(view).encode()):08x}"


def path(job_id: str, stage: Stage, in_scope: str | None = None) -> Path:
    return folder() / f"{in_scope or scope()}.{stage.value}.{job_id}"


def ids(*stages: Stage) -> list[str]:
    """Oldest first. None if the spool cannot be read, as then nothing can have been submitted."""
    try:
        prefixes = tuple(f"{scope()}.{stage.value}." for stage in stages)
        names = os.listdir(folder())
    except (OSError, KeepGPUError):
        return []
    return sorted(name.split(".", 2)[2] for name in names if name.startswith(prefixes))


def entries() -> list[Entry]:
    """Oldest first. Raises `OSError`."""
    prefix = f"{scope()}."
    while True:
        try:
            with os.scandir(folder()) as listing:
                ours = [file for file in listing if file.name.startswith(prefix) and file.is_file()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        with suppress(FileNotFoundError):  # one has moved meanwhile
            found = [_read(file.path, file.inode()) for file in ours]
            return sorted(found, key=lambda entry: entry.id)


@functools.lru_cache(maxsize=2 * MOST_WAITING)
def _read(file: str, inode: int) -> Entry:
    """An entry is never changed in place, so its name and inode stand for its content."""
    _, stage, job_id = os.path.basename(file).split(".", 2)
    place = {"id": job_id, "stage": stage}
    with suppress(ValueError, TypeError), open(file, "rb") as stream:
        return read_record(Entry, json.load(stream) | place)
    return read_record(Entry, place)  # it is damaged, and its job only waits in another line


def write(entry: Entry) -> None:
    """Not flushed to the disk, as an entry means nothing after a reboot."""
    stored = {key: value for key, value in vars(entry).items() if key not in ("id", "stage")}
    folder().mkdir(0o700, parents=True, exist_ok=True)
    text = json.dumps({"version": VERSION} | stored)
    files.write_atomically(path(entry.id, entry.stage), text, 0o600, flush=False)


def read(job_id: str) -> Entry:
    """Of a job that waits. Raises `OSError`."""
    file = path(job_id, Stage.WAITING)
    return _read(str(file), file.stat().st_ino)


def is_waiting(job_id: str) -> bool:
    return files.exists(path(job_id, Stage.WAITING))


def is_readable() -> bool:
    return os.access(folder(), os.R_OK | os.X_OK)


def name_link(name: str) -> Path:
    """It has the id of the last job of that name, which spares a listing of ten thousand."""
    return files.state_folder() / "names" / f"{scope()}.{name}"


def waiting_named(name: str) -> str | None:
    """The id of the job of this name that waits, if any can be seen."""
    with suppress(OSError, ValueError, KeepGPUError):
        job_id = os.readlink(name_link(name))
        return job_id if is_waiting(job_id) else None
    return None


def remove(job_id: str, stage: Stage) -> None:
    path(job_id, stage).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        if os.readlink(link := name_link(name_in(job_id))) == job_id:
            link.unlink()


def of_other_scopes() -> list[str]:
    """The ids of the jobs that wait or run for another machine, container or boot."""
    parts = (file.name.split(".", 2) for file in folder().glob("[!.]*.*.*"))
    return [job_id for where, stage, job_id in parts if where != scope() and stage != Stage.ENDED]


def has(job_id: str, in_scope: str | None = None) -> bool:
    stages = (*Stage, Stage.WAITING)  # in the order of moves
    return any(files.exists(path(job_id, stage, in_scope)) for stage in stages)


def move(job_id: str, source: Stage, target: Stage) -> bool:
    """False if somebody else has moved it first. Of two who make the same move, one must wait."""
    if not files.exists(file := path(job_id, source)):
        return False
    with suppress(FileNotFoundError):
        files.rename(file, path(job_id, target))
        return True
    return False


def take(job_id: str) -> bool:
    """Only within `spool_access.moving`."""
    return move(job_id, Stage.WAITING, Stage.TAKEN)


# Presence: whether anything of the user's still runs in another container on this machine. Its
# pids and sockets mean nothing here, but a lock in the shared state folder does.


def _presence_folder() -> Path:
    return files.state_folder() / "presence"


def announce_presence() -> str:
    """For as long as this process lives. Returns what others can give to `has_gone`."""
    place = f"{scope()}-{zlib.crc32(processes.pid_namespace().encode()):08x}"
    with suppress(OSError):  # then others cannot tell
        _lock(_presence_folder() / place)
    return place


@functools.cache
def _lock(file: Path) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise


def has_gone(place: str) -> bool:
    """False if that cannot be told."""
    with suppress(OSError), (_presence_folder() / place).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def prune_presence(oldest_time: float) -> None:
    for file in _presence_folder().glob("*"):
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < oldest_time and has_gone(file.name):
                file.unlink()
