"""The ledger's one writer. Minutes are merged into hours, and hours into days, as they age."""

import fcntl
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.gpus.base import GPU
from keep_gpu.ledger import database
from keep_gpu.ledger.accounts import MEASURES, Interval, RequestKey, Spell, Spells, Tally, TallyKey
from keep_gpu.ledger.database import BUCKET_FROM_AGE, DAY, HOUR, MINUTE, SCALE, WRITE_SECONDS
from keep_gpu.system import files
from keep_gpu.system.files import draft_of
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

_MOST_UNWRITTEN = 5000  # rows; beyond that they are kept by the hour, so that memory lasts
_READER_TIMEOUT_SECONDS = 0.25
_FRESH_SECONDS = 2 * WRITE_SECONDS  # how long readers go on believing a writer that was killed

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
_NOTE_WAIT = "INSERT OR REPLACE INTO waits VALUES (?, ?, ?, ?)"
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
        self.spells: Spells = {}  # for the next write. At first, those that the last writer left
        self._gpus = gpus
        self._simulated = any(gpu.simulated for gpu in gpus)
        self._unwritten: dict[tuple[int, TallyKey], _Unwritten] = {}
        self._waiting: dict[RequestKey, tuple[int, int]] = {}  # since and until when
        self._unwritten_waits: dict[tuple[int, str, str], int] = {}  # until when
        self._written_at = self._merged_at = self._now = 0.0
        self._closing = False
        try:
            self._lock = _lock(path)
            self._change(self._resume, insist=True)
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
        # A sweep is one wait, which began with a job that may have been served since.
        earlier, self._waiting = self._waiting, {}
        for key, since in step.waiting.items():
            first, last = earlier.get(key, (0, 0))
            first = first if round(since) <= last else round(since)
            self._waiting[key] = first, round(step.end)
            self._unwritten_waits[(first, *key)] = round(step.end)
        self._now = step.end
        if abs(self._now - self._written_at) >= WRITE_SECONDS:  # the clock may be set back
            self.write()

    def write(self) -> None:
        self._written_at = self._now
        try:
            if not _is_at(self._lock, _lock_path(self.path)):  # it has been deleted
                stale, self._lock = self._lock, _lock(self.path)
                os.close(stale)
            if self.error is None and not (files.exists(self.path) and self.path.stat().st_size):
                log.warning("the ledger %s was deleted or emptied, and starts anew", self.path)
            self._change(self._insert, insist=self._closing or self.error is not None)
            self._unwritten.clear()
            self._unwritten_waits.clear()
            if abs(self._now - self._merged_at) >= DAY:
                self._merged_at = self._now
                self._change(self._merge, insist=True)
        except Exception as error:  # whatever it is, the page and /health must tell of it
            if self.error is None:
                log.warning("cannot write the ledger %s, and will retry: %s", self.path, error)
            self.error = str(error)
        else:
            if self.error is not None:
                log.info("the ledger is being written again")
            self.error = None

    def close(self) -> None:
        """Raises `KeepGPUError` if figures are lost."""
        self._closing = True
        self.write()
        os.close(self._lock)
        if self._unwritten:
            lost = self._now - min(row.first for row in self._unwritten.values())
            raise KeepGPUError(
                f"cannot write the ledger {self.path}: {self.error}; "
                f"the figures of the last {format_duration(lost)} are lost"
            )

    def _change(self, work: Callable[[sqlite3.Connection], None], insist: bool) -> None:
        """One transaction. Any reader can block that for ever, but not a copy taking its place."""
        try:
            _transact(self.path, self._simulated, work)
        except sqlite3.OperationalError as error:
            file = self.path.resolve()
            # With a journal, it is another program that writes, and a copy would be torn.
            if not insist or "locked" not in str(error) or files.exists(Path(f"{file}-journal")):
                raise
            draft = draft_of(file)
            try:
                shutil.copy(file, draft)
                with suppress(OSError):
                    shutil.chown(draft, file.stat().st_uid, file.stat().st_gid)
                _transact(draft, self._simulated, work)
                with draft.open("rb") as copy:
                    os.fsync(copy.fileno())
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)

    def _resume(self, connection: sqlite3.Connection) -> None:
        waits = "SELECT * FROM waits WHERE last = (SELECT max(last) FROM waits)"
        self._waiting = {
            (user, request): (first, last)
            for first, user, request, last in connection.execute(waits)
        }
        rows = connection.execute("SELECT uuid, user, since, seen, pids FROM quiet")
        self.spells = {
            (uuid, user): Spell(since, seen, frozenset(map(int, pids.split())))
            for uuid, user, since, seen, pids in rows
        }

    def _insert(self, connection: sqlite3.Connection) -> None:
        names = [(gpu.uuid, gpu.index, gpu.simulated) for gpu in self._gpus]
        connection.executemany(_NAME_GPU, names)
        rows = (_values(bucket, account, row) for (bucket, account), row in self._unwritten.items())
        connection.executemany(_INSERT, rows)
        connection.executemany(
            _NOTE_WAIT, ((*key, last) for key, last in self._unwritten_waits.items())
        )
        connection.execute("DELETE FROM quiet")
        for key, spell in self.spells.items():
            until = spell.seen + _FRESH_SECONDS if spell.is_asleep and not self._closing else 0
            values = *key, spell.since, spell.seen, " ".join(map(str, spell.pids)), until
            connection.execute("INSERT INTO quiet VALUES (?, ?, ?, ?, ?, ?)", values)

    def _merge(self, connection: sqlite3.Connection) -> None:
        for age, size in BUCKET_FROM_AGE.items():
            limits = {"before": int((self._now - age) // size * size), "size": size}
            connection.execute(_MERGE, limits)
            connection.execute(f"DELETE FROM tallies WHERE {_TOO_FINE}", limits)


def _values(bucket: int, account: TallyKey, row: _Unwritten) -> tuple[object, ...]:
    amounts = (getattr(row.tally, name) for name in MEASURES)
    scaled = (None if amount is None else round(amount * SCALE) for amount in amounts)
    first = round(row.first)
    last = max(round(row.last), first + 1)
    view, *whose = account
    return view.value, bucket, *whose, first, last, *scaled


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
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


def _transact(path: Path, simulated: bool, work: Callable[[sqlite3.Connection], None]) -> None:
    """On a connection of its own, as the file may have been emptied or replaced since the last."""
    if not files.exists(path):
        path.touch()
        path.chmod(0o644)  # whatever the umask, `usage` is for everybody
    path.open("ab").close()  # SQLite would fall back to reading without a word
    with closing(sqlite3.connect(path, timeout=_READER_TIMEOUT_SECONDS)) as connection:
        version = database.check(connection, path)
        other_kind = "SELECT 1 FROM gpus WHERE simulated != ?"
        if version and connection.execute(other_kind, [simulated]).fetchall():
            kind = "real" if simulated else "simulated"
            raise SettingsError(f"{path} is a ledger of {kind} GPUs; name another with --ledger")
        if version < database.VERSION:
            database.upgrade(connection, version)
        with connection:
            work(connection)
