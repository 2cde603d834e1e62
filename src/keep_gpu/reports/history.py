"""One's own holds and jobs, past and present.

Each is one small JSON file, replaced atomically. Homes are often on NFS and shared between
machines, where a database's locks cannot be trusted.
"""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import presence, spool
from keep_gpu.reports.report import GPUReport, JobReport
from keep_gpu.system import files, processes
from keep_gpu.system.records import read_record
from keep_gpu.system.text import first_line, matcher
from keep_gpu.units import Timestamp, now_text, parse_time

log = logging.getLogger(__name__)

VERSION = 1
KEEP_SECONDS = 90 * 86400
KEEP_RECORDS = 10_000
KEEP_ENVIRONMENT_SECONDS = 14 * 86400

QUEUED, RUNNING, LOST = "queued", "running", "lost"

_MOST_AGED_OUT = 20  # at one ending, which bounds what a clock that is far ahead can cost


@dataclass(frozen=True, kw_only=True)
class HistoryRecord:
    """A hold or a job. `gpus` is keyed by the numbers that it saw, as strings."""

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
    # Of a job, since 0.2.0
    argv: tuple[str, ...] | None = None
    folder: str | None = None
    hold: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # by their Python names
    error: str | None = None  # a failed job's last telling line
    cause: str | None = None  # how it was cancelled; `outcomes` has the values

    @property
    def is_over(self) -> bool:
        return self.outcome not in (QUEUED, RUNNING)

    @property
    def last_heard(self) -> float:
        return parse_time(self.ended_at or self.started_at or self.queued_at) + 1  # it is floored


class Stored(NamedTuple):
    id: str
    record: HistoryRecord
    is_here: bool  # it is this machine's, whatever that is called now
    is_own: bool  # under sudo, the state folder may be another user's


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


def _seconds_in(record_id: str) -> float:
    return int(record_id[:20]) / 1e9 if record_id[:20].isdecimal() else 0


def new_id(name: str) -> str:
    """Ids sort in the order of their making, even if the clock is set back, and tell the name."""
    latest = 0
    with suppress(KeepGPUError):
        latest = next((int(each[:20]) for each in ids() if each[:20].isdecimal()), 0)
    return f"{max(time.time_ns(), latest + 1):020d}-{os.urandom(3).hex()}-{name}"


def job_log(record_id: str) -> Path:
    return files.state_folder() / "logs" / f"{record_id}.log"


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


def store(record_id: str, record: HistoryRecord) -> None:
    """Raises `OSError`. With the record goes what tells later whether its process has died."""
    stored = {
        "version": VERSION,
        "process": record.pid and processes.fingerprint(record.pid),
        "scope": spool.scope(),
        "pid_namespace": processes.pid_namespace(),
        "presence": presence.here(),
        "uid": os.geteuid(),
    }
    presence.announce()
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    text = json.dumps(stored | asdict(record)) + "\n"
    files.write_atomically(_folder() / f"{record_id}.json", text, 0o600)
    if record.pid is None and not record.is_over:  # after a reboot, nothing else tells of this job
        files.flush_folder(_folder())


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

    def __init__(self, record_id: str, record: HistoryRecord) -> None:
        self.record = replace(record, pid=os.getpid())
        self._id, self._lock, self._warned = record_id, threading.Lock(), False

    def update(self, **changes: Any) -> None:
        """Any thread may call it. Once the record is over, it stays as it is."""
        with self._lock:
            if self.record.is_over:
                return
            self.record = record = replace(self.record, **changes)
            try:
                store(self._id, record)
                if record.is_over:
                    _prune(self._id)
            except (OSError, KeepGPUError) as error:
                if not self._warned:
                    log.warning("%s is missing from the history: %s", record.name, error)
                self._warned = True


def delete(record_id: str) -> None:
    for path in (
        _folder() / f"{record_id}.json",
        job_log(record_id),
        spool.environment_path(record_id),
    ):
        path.unlink(missing_ok=True)


# Reading


def read(record_id: str, as_stored: bool = False, folder: Path | None = None) -> Stored | None:
    """`None` if there is no such record. Raises `DamagedRecordError`.

    Unless `as_stored`, one whose process has died without a word reads as lost.
    """
    path = f"{folder or _folder()}/{record_id}.json"
    try:
        record, stored = _read_file(path)
        boot = str(stored.get("scope") or stored.get("process"))
        this_boot = boot.startswith(processes.boot_id())
        is_here = this_boot or record.host == socket.gethostname()
        unended = is_here and not (record.is_over or as_stored)
        if unended and not (this_boot and _may_live(record_id, record, stored)):
            before, (record, stored) = stored, _read_file(path)  # it may have moved on meanwhile
            if stored == before:
                reason = "its process was killed, or the machine restarted"
                record = replace(record, outcome=LOST, reason=reason)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedRecordError(f"cannot read {path}: {first_line(error)}") from None
    return Stored(record_id, record, is_here, stored.get("uid") in (None, os.geteuid()))


def _read_file(path: str) -> tuple[HistoryRecord, dict[str, Any]]:
    with open(path, "rb") as file:
        stored = json.load(file)
    return read_record(HistoryRecord, stored), stored


def _may_live(record_id: str, record: HistoryRecord, stored: dict[str, Any]) -> bool:
    scope, place = str(stored.get("scope")), str(stored.get("presence"))
    if record.pid is None:  # in our own scope, a dispatcher that was killed comes back
        return spool.has(record_id, scope) and (
            scope == spool.scope() or not presence.has_gone(place)
        )
    if stored.get("pid_namespace") not in (None, processes.pid_namespace()):
        return not presence.has_gone(place)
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


def find(names: Sequence[str] = ()) -> Iterator[Stored]:
    """Newest first: all, or those that match one of these names and patterns."""
    matches = matcher(names or ["*"])
    return _each_of([each for each in ids() if matches(spool.name_in(each))])


def latest(name: str) -> Stored | None:
    """What a name stands for. Another machine's use of it comes first only until it is over."""
    found = list(find([name]))
    first = (each for each in found if each.is_here or not each.record.is_over)
    return next(first, None) or next(iter(found), None)


def records(names: Sequence[str] = (), since_seconds: float | None = None) -> list[HistoryRecord]:
    """Newest first. `since_seconds` leaves out those that were over by that long ago."""
    found = [each.record for each in find(names)]
    if since_seconds is None:
        return found
    since = time.time() - since_seconds
    return [each for each in found if not each.is_over or each.last_heard >= since]


# Pruning


def _prune(own_id: str) -> None:
    under_way = set(spool.ids(*spool.Stage))
    every = [each for each in ids() if each not in under_way]
    # Our own clock may be far ahead, so age is measured from the record before ours as well.
    previous = next((each for each in every if each < own_id), own_id)
    now, aged_out = min(time.time(), _seconds_in(previous) + 86400), 0
    for place, record_id in reversed(list(enumerate(every))):
        surplus = place >= KEEP_RECORDS
        if not surplus and (
            aged_out >= _MOST_AGED_OUT or _seconds_in(record_id) > now - KEEP_SECONDS
        ):
            break
        if _has_ended_by(
            record_id, time.time() if surplus else now - KEEP_SECONDS, or_elsewhere=True
        ):
            delete(record_id)
            _prune_hold_log(spool.name_in(record_id), now - KEEP_SECONDS)
            aged_out += not surplus
    _prune_spool(now - KEEP_ENVIRONMENT_SECONDS)
    presence.prune(now - KEEP_SECONDS)


def _has_ended_by(record_id: str, moment: float, or_elsewhere: bool = False) -> bool:
    """`or_elsewhere`: another machine's counts as ended, as that machine may never say so."""
    found = next(_each_of([record_id]), None)
    if found is None:
        return True
    ended = found.record.is_over or (or_elsewhere and not found.is_here)
    return ended and found.record.last_heard <= moment + 1


def _prune_hold_log(name: str, oldest_time: float) -> None:
    for folder in (files.state_folder(), *files.state_folder().glob("hosts/*")):
        with suppress(FileNotFoundError):
            if (path := folder / f"{name}.log").stat().st_mtime < oldest_time and not any(
                find([name])
            ):
                path.unlink()


def _prune_spool(oldest_time: float) -> None:
    """Environments, and the entries that a reboot has left behind."""
    environments = spool.environment_path("*")
    kept = [(path, path.stem) for path in environments.parent.glob(environments.name)]
    kept += [(path, path.name.split(".", 2)[2]) for path in spool.folder().glob("[!.]*.*.*")]
    for path, record_id in kept:
        if _seconds_in(record_id) < oldest_time and _has_ended_by(record_id, oldest_time):
            path.unlink(missing_ok=True)
