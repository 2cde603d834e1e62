"""The ledger's file: its schema, and how anybody reads it.

It has a rollback journal, as with a write-ahead log a reader would need to write beside it.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.ledger.locations import no_ledger
from keep_gpu.ledger.tally import MEASURES

APPLICATION_ID = int.from_bytes(b"kGPU", "big")
VERSION = 1
SCALE = 1000  # measures are whole milliseconds and millijoules, in half the room of a float

WRITE_SECONDS = 10  # how far the file is behind a writer that runs

MINUTE, HOUR, DAY = 60, 3600, 86400

SCHEMA = f"""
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
    {", ".join(f"{name} INTEGER" for name in MEASURES)},
    PRIMARY KEY (view, bucket, gpu, user, hold)
) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
"""


def check(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a ledger and false for an empty file. Anything else raises `SettingsError`."""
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
    if tables and version != VERSION:
        raise SettingsError(
            f"{path} has schema version {version}, and this keep-gpu knows {VERSION}; upgrade it"
        )
    return bool(tables)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view of a ledger, for a user who may not be allowed to write to it."""
    try:
        if path.is_dir():
            raise SettingsError(f"{path} is a folder; name the ledger's file")
        with ExitStack() as stack:
            connection = _open(path, stack)
            connection.execute("BEGIN")
            if not check(connection, path):
                raise no_ledger(f"in {path} yet")
            yield connection
    except PermissionError as error:
        raise NotPermittedError(f"cannot read the ledger {path}: {error.strerror}") from None
    except (OSError, sqlite3.Error) as error:
        raise KeepGPUError(f"cannot read the ledger {path}: {error}") from None


def _open(path: Path, stack: ExitStack) -> sqlite3.Connection:
    if not path.exists():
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
        if (journal := Path(f"{path.resolve()}-journal")).exists():
            shutil.copyfile(journal, f"{copy}-journal")
        connection = stack.enter_context(closing(sqlite3.connect(shutil.copyfile(path, copy))))
    except sqlite3.DatabaseError:
        pass  # `check` explains
    return connection
