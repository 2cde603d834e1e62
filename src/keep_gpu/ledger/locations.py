"""Where the ledger is, and the little that `status` reads from it.

A home may serve several machines. One has the ledger at the top of the state folder, and each of
the others has a folder of its own. A link beside a ledger has its machine's name and latest boot.
"""

import os
import socket
import time
from contextlib import closing, suppress
from pathlib import Path

from keep_gpu.errors import UnavailableError
from keep_gpu.system.files import draft_of, folder_of_host, state_folder
from keep_gpu.system.processes import boot_id
from keep_gpu.units import Timestamp, format_time

SYSTEM_FOLDER = Path("/var/lib/keep-gpu")

_BUSY_SECONDS = 0.1
_QUERY = "SELECT uuid, user, since FROM quiet WHERE asleep_until > ?"


def default_ledger(*, system: bool = False, simulated: bool = False) -> Path:
    """For a user's, `for_this_machine` has the last word."""
    folder = SYSTEM_FOLDER if system else state_folder()
    return folder / ("ledger-simulated.db" if simulated else "ledger.db")


def of_all_machines(top: Path) -> list[Path]:
    return [top, *sorted(top.parent.glob(f"hosts/*/{top.name}"))]


def for_this_machine(top: Path) -> Path:
    """In place of the user's default ledger, if that is another machine's."""
    unclaimed = not os.path.islink(_link(top))  # a ledger that an older release wrote has no link
    fallback = top if unclaimed else folder_of_host() / top.name
    return next(filter(is_ours, of_all_machines(top)), fallback)


def is_ours(ledger: Path) -> bool:
    with suppress(OSError):
        return not {*_this_machine()}.isdisjoint(os.readlink(_link(ledger)).split())
    return False


def claim(ledger: Path) -> bool:
    """False if another machine has. Making a link is atomic, on NFS too."""
    ledger.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        _link(ledger).symlink_to(" ".join(_this_machine()))
    return is_ours(ledger)


def mark_as_ours(ledger: Path) -> None:
    ledger.parent.mkdir(parents=True, exist_ok=True)
    (draft := draft_of(ledger)).symlink_to(" ".join(_this_machine()))
    draft.replace(_link(ledger))


def _link(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}-host")


def _this_machine() -> tuple[str, str]:
    return socket.gethostname(), boot_id()


def find_ledger(simulated: bool = False) -> Path:
    """The system service's, or else the user's own. One of pretend GPUs is the last resort."""
    places = [
        path
        for pretend in ((True,) if simulated else (False, True))
        for path in (
            default_ledger(system=True, simulated=pretend),
            for_this_machine(default_ledger(simulated=pretend)),
        )
    ]
    for path in places:
        if os.path.exists(path):
            return path
    raise no_ledger(f"at {places[0]} or {places[1]}; if it is elsewhere, give --ledger FILE")


def no_ledger(where: str) -> UnavailableError:
    return UnavailableError(
        f"there is no ledger {where}\nStart one with `keep-gpu serve`, or for everybody with "
        "`sudo keep-gpu service install --serve`."
    )


def recorded_asleep(simulated: bool = False) -> dict[tuple[str, str], Timestamp]:
    """For `Snapshot.asleep`. Empty unless a `serve` is writing the ledger that `usage` reads."""
    with suppress(Exception):  # `status` does without it, and `usage` explains what is wrong
        address = f"{find_ledger(simulated).as_uri()}?mode=ro"
        import sqlite3  # many machines have no ledger

        with closing(sqlite3.connect(address, _BUSY_SECONDS, uri=True)) as connection:
            rows = connection.execute(_QUERY, [time.time()]).fetchall()
        return {(uuid, user): format_time(since) for uuid, user, since in rows}
    return {}
