"""Who is asleep on a GPU now, as `serve` tells through the ledger. It is quick to load."""

import time
from contextlib import closing, suppress

from keep_gpu.ledger.locations import find_ledger
from keep_gpu.units import Timestamp, format_time

_BUSY_SECONDS = 0.1
_QUERY = "SELECT uuid, user, since FROM quiet WHERE asleep_until > ?"


def recorded(simulated: bool = False) -> dict[tuple[str, str], Timestamp]:
    """For `Snapshot.asleep`. Empty unless a `serve` is writing the ledger that `usage` reads."""
    with suppress(Exception):  # `status` does without it, and `usage` explains what is wrong
        address = f"{find_ledger(simulated).as_uri()}?mode=ro"
        import sqlite3  # many machines have no ledger

        with closing(sqlite3.connect(address, _BUSY_SECONDS, uri=True)) as connection:
            rows = connection.execute(_QUERY, [time.time()]).fetchall()
        return {(uuid, user): format_time(since) for uuid, user, since in rows}
    return {}
