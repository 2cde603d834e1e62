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
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from keep_gpu.errors import KeepGPUError
from keep_gpu.reports.report import GPUReport, JobReport
from keep_gpu.system import files, processes
from keep_gpu.system.records import read_record
from keep_gpu.system.text import first_line
from keep_gpu.units import Timestamp, now_text, parse_time

log = logging.getLogger(__name__)

VERSION = 1
KEEP_SECONDS = 90 * 86400
KEEP_RECORDS = 10_000

QUEUED, RUNNING, LOST = "queued", "running", "lost"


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
    pid: int | None = None

    @property
    def is_over(self) -> bool:
        return self.outcome not in (QUEUED, RUNNING)


def _folder() -> Path:
    return files.state_folder() / "history"


def new_id(name: str) -> str:
    """Ids sort by time, and tell the name without their files being opened."""
    return f"{time.time_ns():020d}-{os.urandom(3).hex()}-{name}"


def job_log(record_id: str) -> Path:
    return files.state_folder() / "logs" / f"{record_id}.log"


class HistoryWriter:
    """Keeps one record up to date. A disk that is full or read-only costs a warning, no more."""

    def __init__(self, record_id: str, **known: Any) -> None:
        now, pid = now_text(), os.getpid()
        self._id, self._lock, self._warned = record_id, threading.Lock(), False
        self._record = HistoryRecord(
            host=socket.gethostname(), queued_at=now, outcome=QUEUED, pid=pid, **known
        )

    def update(self, **changes: Any) -> None:
        """Any thread may call it. Once the record is over, it stays as it is."""
        with self._lock:
            if self._record.is_over:
                return
            self._record = record = replace(self._record, **changes)
            try:
                stored = {"version": VERSION, "process": processes.fingerprint(os.getpid())}
                _folder().mkdir(0o700, parents=True, exist_ok=True)
                text = json.dumps(stored | asdict(record)) + "\n"
                files.write_atomically(_folder() / f"{self._id}.json", text, 0o600)
                if record.is_over:
                    _prune()
            except (OSError, KeepGPUError) as error:
                if not self._warned:
                    log.warning("%s is missing from the history: %s", record.name, error)
                self._warned = True


def _ids() -> list[str]:
    """Newest first."""
    try:
        names = os.listdir(_folder())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise KeepGPUError(f"cannot read {_folder()}: {error.strerror}") from None
    return sorted((name[:-5] for name in names if name.endswith(".json")), reverse=True)


def load(record_id: str) -> HistoryRecord | None:
    """`None`, with a warning, for a file that is damaged."""
    return _load_file(f"{_folder()}/{record_id}.json")


def _load_file(path: str) -> HistoryRecord | None:
    try:
        record, process = _read(path)
        if not record.is_over and _has_died(record, process):
            record, _ = _read(path)  # it may have written its end just before it went
            if not record.is_over:
                reason = "its process was killed, or the machine restarted"
                return replace(record, outcome=LOST, reason=reason)
    except FileNotFoundError:  # just pruned
        return None
    except (OSError, ValueError, RecursionError) as error:
        log.warning("skipping %s: %s", path, first_line(error))
        return None
    return record


def _read(path: str) -> tuple[HistoryRecord, object]:
    with open(path, "rb") as file:
        stored = json.load(file)
    return read_record(HistoryRecord, stored), stored.get("process")


def _has_died(record: HistoryRecord, process: object) -> bool:
    """Only the machine that it ran on can tell."""
    here = record.host == socket.gethostname()
    return here and processes.fingerprint(record.pid or 0) != process


def names() -> list[str]:
    """Newest first."""
    return [_name_in(record_id) for record_id in _ids()]


def _name_in(record_id: str) -> str:
    return record_id.split("-", 2)[-1]


def find(name: str | None = None) -> Iterator[tuple[str, HistoryRecord]]:
    """Ids with their records, newest first."""
    folder = _folder()
    for record_id in _ids():
        wanted = name is None or name == _name_in(record_id)
        if wanted and (record := _load_file(f"{folder}/{record_id}.json")):
            yield record_id, record


def records(name: str | None = None, since_seconds: float | None = None) -> list[HistoryRecord]:
    """Newest first. `since_seconds` leaves out those that were over by that long ago."""
    found = [record for _, record in find(name)]
    if since_seconds is None:
        return found
    since = time.time() - since_seconds
    return [each for each in found if not each.is_over or _last_heard(each) >= since]


def _last_heard(record: HistoryRecord) -> float:
    return parse_time(record.ended_at or record.started_at or record.queued_at) + 1  # it is floored


def _prune() -> None:
    oldest_time = time.time() - KEEP_SECONDS
    oldest_id = f"{int(oldest_time * 1e9):020d}"
    for place, record_id in enumerate(_ids()):
        if place < KEEP_RECORDS and record_id >= oldest_id:
            continue
        record = load(record_id)
        if record and record.host == socket.gethostname() and not record.is_over:
            continue
        if record and place < KEEP_RECORDS and _last_heard(record) > oldest_time:
            continue  # it ran for months, and has only lately ended
        (_folder() / f"{record_id}.json").unlink(missing_ok=True)
        job_log(record_id).unlink(missing_ok=True)
        if record and record.kind == "hold":
            _prune_hold_log(_name_in(record_id), oldest_time)


def hold_log(name: str) -> Path:
    """Holds of one name append to one log."""
    return files.state_folder() / f"{name}.log"


def _prune_hold_log(name: str, oldest_time: float) -> None:
    with suppress(FileNotFoundError):
        if hold_log(name).stat().st_mtime < oldest_time and not any(find(name)):
            hold_log(name).unlink()
