"""The ledger's file: its schema, and how anybody reads it and adds up its rows.

It has a rollback journal, as with a write-ahead log a reader would need to write beside it.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.ledger.accounts import LONGEST_STEP_SECONDS, MEASURES, Grouping, Tally
from keep_gpu.ledger.locations import no_ledger
from keep_gpu.ledger.period import Period
from keep_gpu.system import files

APPLICATION_ID = int.from_bytes(b"kGPU", "big")
VERSION = 2
SCALE = 1000  # measures are whole milliseconds and millijoules, in half the room of a float

WRITE_SECONDS = 10  # how far the file is behind a writer that runs

MINUTE, HOUR, DAY = 60, 3600, 86400
BUCKET_FROM_AGE = {2 * DAY: HOUR, 35 * DAY: DAY}

_TO_VERSION_1 = f"""
CREATE TABLE gpus (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE,
    number INTEGER NOT NULL,  -- as the writer last counted
    simulated INTEGER NOT NULL
);
CREATE TABLE tallies (
    view INTEGER NOT NULL,
    bucket INTEGER NOT NULL,  -- the start of a minute, an hour or a day, in Unix time
    gpu INTEGER NOT NULL,  -- 0 for none
    user TEXT NOT NULL,
    hold TEXT NOT NULL,
    first INTEGER NOT NULL,  -- the stretch of the bucket in which it was counted
    last INTEGER NOT NULL,
    observed INTEGER, free INTEGER, held INTEGER, idle INTEGER, used INTEGER, busy INTEGER,
    waited INTEGER, unknown INTEGER, energy INTEGER,
    PRIMARY KEY (view, bucket, gpu, user, hold)
) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
"""
_ADDED_MEASURES = ("asleep", "waited_on_hold", "all_taken")
_TO_VERSION_2 = f"""
{"".join(f"ALTER TABLE tallies ADD COLUMN {name} INTEGER;" for name in _ADDED_MEASURES)}
CREATE TABLE waits (  -- each request that has waited for the machine, or still does
    first INTEGER NOT NULL,
    user TEXT NOT NULL,
    request TEXT NOT NULL,
    last INTEGER NOT NULL,
    PRIMARY KEY (first, user, request)
) WITHOUT ROWID;
CREATE TABLE quiet (  -- whose processes ran nothing on a GPU, at the last write
    uuid TEXT NOT NULL,
    user TEXT NOT NULL,
    since REAL NOT NULL,
    seen REAL NOT NULL,
    pids TEXT NOT NULL,
    asleep_until REAL NOT NULL  -- for how long a reader may call them asleep
);
"""
# What lets a reader, who may not change the file, take version 1 for the present one.
_AS_VERSION_2 = f"""
PRAGMA temp_store = MEMORY;
CREATE TEMP VIEW tallies AS
    SELECT *, {", ".join(f"NULL AS {name}" for name in _ADDED_MEASURES)} FROM main.tallies;
CREATE TEMP TABLE waits (first, last)
"""


def upgrade(connection: sqlite3.Connection, version: int) -> None:
    """Bring an older ledger, or an empty file, to the present version, wholly or not at all."""
    steps = "".join((_TO_VERSION_1, _TO_VERSION_2)[version:])
    connection.executescript(f"BEGIN; {steps} PRAGMA user_version = {VERSION}; COMMIT;")


def check(connection: sqlite3.Connection, path: Path) -> int:
    """A ledger's version, or 0 for an empty file. Anything else raises `SettingsError`."""
    try:
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        raise SettingsError(f"{path} is not a keep-gpu ledger, or is damaged: {error}") from None
    if tables and application != APPLICATION_ID:
        raise SettingsError(f"{path} is a database, but not a keep-gpu ledger")
    if tables and not 1 <= version <= VERSION:
        raise SettingsError(
            f"{path} has schema version {version}, and this keep-gpu knows {VERSION}; upgrade it"
        )
    return int(version) if tables else 0


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view of a ledger, for a user who may not be allowed to write to it."""
    try:
        if path.is_dir():
            raise SettingsError(f"{path} is a folder; name the ledger's file")
        with ExitStack() as stack:
            connection = _open(path, stack)
            connection.execute("BEGIN")
            if not (version := check(connection, path)):
                raise no_ledger(f"in {path} yet")
            if version < VERSION:
                for statement in _AS_VERSION_2.split(";"):  # a script would end the transaction
                    connection.execute(statement)
            yield connection
    except PermissionError as error:
        raise NotPermittedError(f"cannot read the ledger {path}: {error.strerror}") from None
    except (OSError, sqlite3.Error) as error:
        raise KeepGPUError(f"cannot read the ledger {path}: {error}") from None


def _open(path: Path, stack: ExitStack) -> sqlite3.Connection:
    if not files.exists(path):
        raise no_ledger(f"at {path}")
    address = f"{path.absolute().as_uri()}?mode=ro"
    try:
        connection = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
        connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise
        # A writer was killed in a commit. Rolling that back is a write, so it is done on a copy.
        # If it is the permissions instead, the copy fails with an error that says so.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ledger")
        if files.exists(journal := Path(f"{path.resolve()}-journal")):
            shutil.copyfile(journal, f"{copy}-journal")
        connection = stack.enter_context(closing(sqlite3.connect(shutil.copyfile(path, copy))))
    except sqlite3.DatabaseError:
        pass  # `check` explains
    return connection


# Add up the ledger's rows over a period.

# Rows merged into a day are the longest, and their last step may reach into the next.
IN_PERIOD = f"""
    bucket BETWEEN CAST((:since - {HOUR}) / {DAY} AS INTEGER) * {DAY} AND :until
    AND last > :since AND first < :until
"""
# A card with anybody's work on it is used, and not also idle because its holder is.
CARD_IDLE = "min(idle, max(0, observed - used - free))"
# A row that reaches beyond the period counts in proportion. The first case only saves time.
_WEIGHT = f"""
    CASE WHEN first >= :since AND last <= :until THEN {1 / SCALE}
    ELSE (min(last, :until) - max(first, :since)) * 1.0 / (last - first) / {SCALE} END
"""


def grouped(
    connection: sqlite3.Connection,
    view: Grouping,
    period: Period,
    columns: str,
    of_holders: bool = False,
) -> Iterator[tuple[list[Any], Tally]]:
    """The values of `columns` that occur, each with its sums.

    A card's idle time is that with nobody's work on it or, with `of_holders`, none of its holder's.
    """
    of_cards = view is Grouping.GPU and not of_holders
    terms = [CARD_IDLE if of_cards and name == "idle" else name for name in MEASURES]
    query = f"""
        SELECT {", ".join(f"sum({term} * weight)" for term in terms)}, {columns}
        FROM (SELECT *, {_WEIGHT} AS weight FROM tallies WHERE view = {view.value} AND {IN_PERIOD})
        GROUP BY {columns}
    """
    for row in connection.execute(query, period.bounds):
        yield row[len(MEASURES) :], Tally(**dict(zip(MEASURES, row, strict=False)))


def total(connection: sqlite3.Connection, view: Grouping, period: Period) -> Tally:
    return next((tally for _, tally in grouped(connection, view, period, "view")), Tally())


def beginning(connection: sqlite3.Connection) -> float | None:
    query = f"SELECT first FROM tallies WHERE view = {Grouping.MACHINE.value} ORDER BY bucket"
    return next((float(first) for (first,) in connection.execute(f"{query} LIMIT 1")), None)


def is_estimate(connection: sqlite3.Connection, period: Period) -> bool:
    """Whether the period cuts through a row that has been merged into a day."""
    slack = LONGEST_STEP_SECONDS  # by which a row may reach into the next one's time
    query = f"""
        SELECT 1 FROM tallies WHERE view = {Grouping.MACHINE.value} AND {IN_PERIOD}
            AND last - first > {HOUR + slack} AND last > :since + {slack}
            AND (first < :since - {slack} OR last > :until + {slack})
    """
    return bool(connection.execute(query, period.bounds).fetchall())
