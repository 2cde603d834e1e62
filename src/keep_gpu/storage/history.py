"""One's own holds and jobs, past and present.

Each is one small JSON file, replaced atomically. Homes are often on NFS and shared between
machines, where a database's locks cannot be trusted.
"""

import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from keep_gpu.errors import KeepGPUError
from keep_gpu.status import name_in
from keep_gpu.storage import spool
from keep_gpu.storage.report import GPUReport, JobReport
from keep_gpu.system import files, processes
from keep_gpu.system.records import Record, read_record
from keep_gpu.system.text import first_line, matcher
from keep_gpu.units import Timestamp, now_text, parse_time

log = logging.getLogger(__name__)

VERSION = 1
KEEP_ENVIRONMENT_SECONDS = 14 * 86400

QUEUED, RUNNING, LOST = "queued", "running", "lost"


@dataclass(frozen=True, kw_only=True)
class HistoryRecord:
    """A hold or a job. `gpus` is keyed by the numbers that it saw, as strings."""

    id: str
    name: str
    kind: Literal["hold", "job"]
    command: str | None = None
    note: str | None = None
    host: str
    queued_at: Timestamp
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None
    outcome: str  # queued, running or lost; else a job's `Outcome`, or a hold's `Cause`
    reason: str | None = None
    exit_code: int | None = None
    log: str | None = None
    gpus: dict[str, GPUReport] = field(default_factory=dict)
    report: JobReport | None = None
    simulated: bool = False
    pid: int | None = None  # None while a job waits in the spool
    # Of a job
    argv: tuple[str, ...] | None = None
    folder: str | None = None
    hold: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # by their Python names
    error: str | None = None  # a failed job's last telling line
    cause: str | None = None  # how it was cancelled; `outcomes` has the values
    changed_files: tuple[str, ...] = ()  # named by its command, and changed while it waited

    @property
    def is_over(self) -> bool:
        return self.outcome not in (QUEUED, RUNNING)

    @property
    def last_heard(self) -> float:
        return parse_time(self.ended_at or self.started_at or self.queued_at) + 1  # it is floored


class Stored(NamedTuple):
    record: HistoryRecord
    is_here: bool  # it is this machine's, whatever that is called now
    is_own: bool  # under sudo, the state folder may be another user's
    scope: str | None  # of its spool
    ended_at: float | None  # to a fraction of a second, if it is over and has said so itself


class DamagedRecordError(KeepGPUError):
    pass


def _folder() -> Path:
    return files.state_folder() / "history"


def ids() -> list[str]:
    """Newest first."""
    try:
        names = os.listdir(_folder())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise KeepGPUError(f"cannot read {_folder()}: {error.strerror}") from None
    return sorted((name[:-5] for name in names if name.endswith(".json")), reverse=True)


def ids_by_name() -> dict[str, list[str]]:
    """Newest first."""
    found: dict[str, list[str]] = {}
    for record_id in ids():
        found.setdefault(name_in(record_id), []).append(record_id)
    return found


def seconds_in(record_id: str) -> float:
    return int(record_id[:20]) / 1e9 if record_id[:20].isdecimal() else 0


def new_id(name: str) -> str:
    """Ids sort in the order of their making, even if the clock is set back, and tell the name."""
    return f"{max(time.time_ns(), _latest_ns() + 1):020d}-{os.urandom(3).hex()}-{name}"


def _latest_ns() -> int:
    with suppress(OSError, ValueError, KeepGPUError):
        return int(os.readlink(files.state_folder() / "latest-id")[:20])
    return 0


def job_log(record_id: str) -> Path:
    return files.state_folder() / "logs" / f"{record_id}.log"


def environment_path(record_id: str) -> Path:
    return files.state_folder() / "environments" / f"{record_id}.json"


def hold_log(name: str) -> Path:
    """One machine's holds of one name append to one log.

    In a shared home, the first machine to start a hold has its logs at the top of the folder.
    """
    folder, host = files.state_folder(), socket.gethostname()
    with suppress(OSError):  # starting the hold then says what is wrong with the folder
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / "first-host").symlink_to(host)  # atomic, on NFS too
        if os.readlink(folder / "first-host") != host:
            folder = files.folder_of_host()
    return folder / f"{name}.log"


# Writing


def store(record: HistoryRecord, more: Mapping[str, object] = {}) -> None:
    """Raises `OSError`. With the record goes what tells later whether its process has died.

    `more` has the rest of a job's description.
    """
    stored = {
        "version": VERSION,
        "process": record.pid and processes.fingerprint(record.pid),
        "scope": spool.scope(),
        "pid_namespace": processes.pid_namespace(),
        "presence": spool.announce_presence(),
        "uid": os.geteuid(),
        "stored_at": time.time(),
    }
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    text = json.dumps({**stored, **more, **vars(record)}, default=vars) + "\n"
    files.write_atomically(_folder() / f"{record.id}.json", text, 0o600)
    if record.pid is None and not record.is_over:  # after a reboot, nothing else tells of this job
        files.flush_folder(_folder())
    if record.id[:20] > f"{_latest_ns():020d}":
        with suppress(OSError):
            files.point(files.state_folder() / "latest-id", record.id)


def not_started(
    record: HistoryRecord, outcome: Any, exit_code: int, reason: str, cause: str | None
) -> HistoryRecord:
    """The last state of a job that never had a runner."""
    ending = {"outcome": outcome, "exit_code": exit_code, "ended_at": now_text()}
    report = JobReport(
        name=record.name,
        command=record.command,
        queued_at=record.queued_at,
        waited_seconds=max(0.0, round(time.time() - parse_time(record.queued_at))),
        simulated=record.simulated,
        notes=["the job was not started"],
        **ending,
    )
    return replace(record, reason=reason, cause=cause, report=report, **ending)


class HistoryWriter:
    """Keeps this process's record up to date. A disk that is full costs a warning, no more."""

    def __init__(self, record: HistoryRecord, more: Mapping[str, object] = {}) -> None:
        self.record = replace(record, pid=os.getpid())
        self._more, self._lock, self.is_saved = more, threading.Lock(), True

    def update(self, **changes: Any) -> None:
        """Any thread may call it. Once the record is over, it stays as it is."""
        with self._lock:
            if self.record.is_over:
                return
            self.record = replace(self.record, **changes)
            self.save()

    def save(self) -> None:
        try:
            store(self.record, self._more)
            self.is_saved = True
        except (OSError, KeepGPUError) as error:
            if self.is_saved:
                log.warning("%s is missing from the history: %s", self.record.name, error)
            self.is_saved = False
        if self.is_saved and self.record.is_over and not (self.record.argv and self.record.log):
            prune()  # for detached jobs, which come by the thousand, their dispatcher does


def delete(record_id: str) -> None:
    for path in (_folder() / f"{record_id}.json", job_log(record_id), environment_path(record_id)):
        path.unlink(missing_ok=True)


# Reading


def read(record_id: str, as_stored: bool = False, folder: Path | None = None) -> Stored | None:
    """`None` if there is no such record. Raises `DamagedRecordError`.

    Unless `as_stored`, one whose process has died without a word reads as lost.
    """
    try:
        record, stored = read_as(HistoryRecord, record_id, folder)
        boot = str(stored.get("scope") or stored.get("process"))
        this_boot = boot.startswith(processes.boot_id())
        is_here = this_boot or record.host == socket.gethostname()
        unended = is_here and not (record.is_over or as_stored)
        if unended and not (this_boot and _may_live(record, stored)):
            before = stored
            record, stored = read_as(HistoryRecord, record_id)  # it may have moved on meanwhile
            if stored == before:
                reason = "its process was killed, or the machine restarted"
                record = replace(record, outcome=LOST, reason=reason)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DamagedRecordError(
            f"cannot tell whether {name_in(record_id)} runs: {error}"
        ) from None
    ended_at = (stored.get("stored_at") or record.last_heard) if record.ended_at else None
    is_own = stored.get("uid") in (None, os.geteuid())
    return Stored(record, is_here, is_own, stored.get("scope"), ended_at)


def read_as(
    kind: type[Record], record_id: str, folder: Path | None = None
) -> tuple[Record, dict[str, Any]]:
    """A record's file, and all its keys. Raises `FileNotFoundError` or `DamagedRecordError`."""
    path = f"{folder or _folder()}/{record_id}.json"
    try:
        with open(path, "rb") as file:
            stored = json.load(file) | {"id": record_id}
        return read_record(kind, stored), stored
    except FileNotFoundError:
        raise
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise DamagedRecordError(f"cannot read {path}: {first_line(error)}") from None


def _may_live(record: HistoryRecord, stored: dict[str, Any]) -> bool:
    scope, place = str(stored.get("scope")), str(stored.get("presence"))
    if record.pid is None:  # in our own scope, a dispatcher that was killed comes back
        return spool.has(record.id, scope) and (scope == spool.scope() or not spool.has_gone(place))
    if stored.get("pid_namespace") not in (None, processes.pid_namespace()):
        return not spool.has_gone(place)
    return processes.fingerprint(record.pid) == stored.get("process")


def load(record_id: str, as_stored: bool = False) -> HistoryRecord | None:
    """As `read`, but a damaged record is `None`, with a warning."""
    found = next(_each_of([record_id], as_stored), None)
    return found and found.record


def _each_of(record_ids: Sequence[str], as_stored: bool = False) -> Iterator[Stored]:
    folder = _folder()
    for record_id in record_ids:
        try:
            if found := read(record_id, as_stored, folder):
                yield found
        except DamagedRecordError as error:
            log.warning("skipping a record: %s", error)


def ids_named(names: Sequence[str]) -> list[str]:
    """Newest first: all, or those that match one of these names and patterns."""
    matches = matcher(names)
    return [each for each in ids() if not names or matches(name_in(each))]


def find(names: Sequence[str] = ()) -> Iterator[Stored]:
    return _each_of(ids_named(names))


def latest(record_ids: Sequence[str]) -> Stored | None:
    """What a name with these records stands for. Another machine's counts only until it is over.

    Raises if the latest is damaged, since an older one would answer for it wrongly.
    """
    for found in filter(None, map(read, record_ids)):
        if found.is_here or not found.record.is_over:
            return found
    return read(record_ids[0]) if record_ids else None


def records(
    names: Sequence[str] = (), since_seconds: float | None = None
) -> Iterator[HistoryRecord]:
    """Newest first. `since_seconds` leaves out those that were over by that long ago."""
    since = time.time() - (since_seconds or math.inf)
    found = (each.record for each in find(names))
    return (
        each for each in found if not (since_seconds and each.is_over) or each.last_heard >= since
    )


# Removing


def clean(older_than_seconds: float, dry_run: bool) -> list[HistoryRecord]:
    """Remove the records that were over by that long ago, and their logs. Only a user asks this."""
    moment, under_way = time.time() - older_than_seconds, {*spool.ids(*spool.Stage)}
    over = [each for each in ids() if each not in under_way]
    ended = [each.record for each in _each_of(over) if each.is_own and _has_ended_by(each, moment)]
    if not dry_run:
        spool.prune_presence(moment)
        for record in ended:
            delete(record.id)
        # Holds of one name write to one log, which goes with the last of them.
        kept = ids_by_name()
        for record in ended:
            if record.kind == "hold" and record.log and record.name not in kept:
                Path(record.log).unlink(missing_ok=True)
    return ended


def _has_ended_by(found: Stored, moment: float) -> bool:
    return found.record.is_over and found.record.last_heard <= moment + 1


def prune() -> None:
    """Remove old environments, as they may hold secrets, and what a reboot has left behind."""
    moment = time.time() - KEEP_ENVIRONMENT_SECONDS
    with suppress(OSError, KeepGPUError):  # the next ending tries again
        kept = [(path, path.stem) for path in environment_path("*").parent.glob("*.json")]
        kept += [(path, path.name.split(".", 2)[2]) for path in spool.folder().glob("[!.]*.*.*")]
        kept += [(path, os.readlink(path)) for path in spool.name_link("*").parent.glob("*")]
        for path, record_id in kept:
            if seconds_in(record_id) < moment:
                with suppress(DamagedRecordError):  # it may only be unreadable just now
                    if (found := read(record_id)) is None or _has_ended_by(found, moment):
                        path.unlink(missing_ok=True)
