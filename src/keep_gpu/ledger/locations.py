"""Where ledgers are kept.

A home may serve several machines. The ledger at the top of its state folder belongs to the one
that a link beside it names, and each of the others has a folder of its own.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import UnavailableError
from keep_gpu.system.files import folder_of_host, state_folder

SYSTEM_FOLDER = Path("/var/lib/keep-gpu")


def default_ledger(*, system: bool = False, simulated: bool = False) -> Path:
    """For a user's, `for_this_machine` has the last word."""
    folder = SYSTEM_FOLDER if system else state_folder()
    return folder / ("ledger-simulated.db" if simulated else "ledger.db")


def host_link(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}-host")


def for_this_machine(ledger: Path) -> Path:
    """In place of the user's default ledger, if that is another machine's."""
    own = folder_of_host() / ledger.name
    with suppress(OSError):
        return ledger if os.readlink(host_link(ledger)) == socket.gethostname() else own
    return own if os.path.exists(own) else ledger  # older releases make no link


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
