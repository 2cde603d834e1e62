"""The ledger's one writer. Minutes are merged into hours, and hours into days, as they age."""

import fcntl
import logging
import math
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.ledger import database
from keep_gpu.ledger.database import DAY, HOUR, MINUTE, SCALE, WRITE_SECONDS
from keep_gpu.ledger.tally import MEASURES, Interval, Tally, TallyKey

log = logging.getLogger(__name__)

_BUCKET_FROM_AGE = {2 * DAY: HOUR, 35 * DAY: DAY}
_MOST_UNWRITTEN = 5000  # rows; beyond that they are kept by the hour, so that memory lasts
_READER_TIMEOUT_SECONDS = 0.25

# A sum with one unknown side is the other side.
_ADD_TO_ROW = (
    "ON CONFLICT (view, bucket, gpu, user, hold) DO UPDATE SET "
    "first = min(first, excluded.first), last = max(last, excluded.last), "
    + ", ".join(f"{m} = coalesce({m} + excluded.{m}, {m}, excluded.{m})" for m in MEASURES)
)
_INSERT = f"""
    INSERT INTO tallies VALUES (
        ?, ?, coalesce((SELECT id FROM gpus WHERE uuid = ?), 0), ?, ?, ?, ?,
        {", ".join("?" for _ in MEASURES)}
    ) {_ADD_TO_ROW}
"""
_TOO_FINE = "bucket < :before AND bucket % :size != 0"
_MERGE = f"""
    INSERT INTO tallies
    SELECT view, bucket - bucket % :size, gpu, user, hold, first, last, {", ".join(MEASURES)}
    FROM tallies WHERE {_TOO_FINE} {_ADD_TO_ROW}
"""
_NAME_GPU = """
    INSERT INTO gpus (uuid, number, simulated) VALUES (?, ?, ?)
    ON CONFLICT (uuid) DO UPDATE SET number = excluded.number WHERE number != excluded.number
"""


@dataclass(slots=True)
class _Unwritten:
    first: float
    last: float
    tally: Tally


class Ledger:
    """Writes the ledger file. Rows that cannot be written, as to a full disk, wait in memory."""

    def __init__(self, path: Path, gpus: Sequence[GPU]) -> None:
        self.path = path
        self.error: str | None = None  # why the last write failed
        self._gpus = gpus
        self._simulated = any(gpu.simulated for gpu in gpus)
        self._unwritten: dict[tuple[int, TallyKey], _Unwritten] = {}
        self._written_at = self._merged_at = self._now = -math.inf
        try:
            self._lock = _lock(path)
            self._connection = _open(path, self._simulated)
            self._file = path.stat()
        except OSError as error:
            kind = NotPermittedError if isinstance(error, PermissionError) else SettingsError
            raise kind(
                f"cannot write the ledger {path}: {error.strerror}; name another with --ledger"
            ) from None
        except sqlite3.Error as error:
            raise KeepGPUError(f"cannot open the ledger {path}: {error}") from None

    def record(self, step: Interval) -> None:
        size = MINUTE if len(self._unwritten) < _MOST_UNWRITTEN else HOUR
        bucket = int(step.start // size * size)
        for account, tally in step.tallies.items():
            if (row := self._unwritten.get((bucket, account))) is None:
                row = self._unwritten[bucket, account] = _Unwritten(step.start, step.end, Tally())
            row.first, row.last = min(row.first, step.start), max(row.last, step.end)
            row.tally.add(tally)
        self._now = step.end
        if abs(self._now - self._written_at) >= WRITE_SECONDS:  # the clock may be set back
            self.write()

    def write(self) -> None:
        if not self._unwritten:
            return
        self._written_at = self._now
        try:
            if not _is_at(self.path, self._file):
                self._reopen()
            with self._connection:
                self._insert()
            self._unwritten.clear()
            if abs(self._now - self._merged_at) >= DAY:
                self._merged_at = self._now
                with self._connection:
                    self._merge()
        except Exception as error:  # whatever it is, the page and /health must tell of it
            self._connection.rollback()
            if self.error is None:
                log.warning("cannot write the ledger %s, and will retry: %s", self.path, error)
            self.error = str(error)
        else:
            if self.error is not None:
                log.info("the ledger is being written again")
            self.error = None

    def close(self) -> None:
        self.write()
        self._connection.close()
        os.close(self._lock)

    def _reopen(self) -> None:
        """The file has been deleted or replaced, and a connection stays with the old one."""
        if not _is_at(_lock_path(self.path), os.fstat(self._lock)):
            stale, self._lock = self._lock, _lock(self.path)
            os.close(stale)
        connection = _open(self.path, self._simulated)
        self._connection.close()
        self._connection, self._file = connection, self.path.stat()
        log.warning("the ledger %s was deleted or replaced, and has been opened anew", self.path)

    def _insert(self) -> None:
        names = [(gpu.uuid, gpu.index, gpu.simulated) for gpu in self._gpus]
        self._connection.executemany(_NAME_GPU, names)
        rows = (_values(bucket, account, row) for (bucket, account), row in self._unwritten.items())
        self._connection.executemany(_INSERT, rows)

    def _merge(self) -> None:
        for age, size in _BUCKET_FROM_AGE.items():
            limits = {"before": int((self._now - age) // size * size), "size": size}
            self._connection.execute(_MERGE, limits)
            self._connection.execute(f"DELETE FROM tallies WHERE {_TOO_FINE}", limits)


def _values(bucket: int, account: TallyKey, row: _Unwritten) -> tuple[object, ...]:
    amounts = (getattr(row.tally, name) for name in MEASURES)
    scaled = (None if amount is None else round(amount * SCALE) for amount in amounts)
    first = round(row.first)
    last = max(round(row.last), first + 1)
    return (
        account.view.value,
        bucket,
        account.gpu,
        account.user,
        account.hold,
        first,
        last,
        *scaled,
    )


def _is_at(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), file)
    except FileNotFoundError:
        return False


def _lock_path(path: Path) -> Path:
    return Path(f"{path.resolve()}.lock")


def _lock(path: Path) -> int:
    """Take the writer's lock. It is on a private file, since any reader of a file can lock it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise SettingsError(f"{path} is a folder; name the ledger's file")
    descriptor = os.open(_lock_path(path), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UnavailableError(
            f"another `keep-gpu serve` is writing {path}; stop it, or name another with --ledger"
        ) from None
    return descriptor


def _open(path: Path, simulated: bool) -> sqlite3.Connection:
    if not path.exists():
        path.touch()
        path.chmod(0o644)  # whatever the umask, `usage` is for everybody
    path.open("ab").close()  # SQLite would fall back to reading without a word
    connection = sqlite3.connect(path)
    if not database.check(connection, path):
        connection.executescript(f"BEGIN; {database.SCHEMA} COMMIT;")
    if connection.execute("SELECT 1 FROM gpus WHERE simulated != ?", [simulated]).fetchall():
        kind = "real" if simulated else "simulated"
        raise SettingsError(f"{path} is a ledger of {kind} GPUs; name another with --ledger")
    connection.execute(f"PRAGMA busy_timeout = {_READER_TIMEOUT_SECONDS * 1000:.0f}")
    return connection
