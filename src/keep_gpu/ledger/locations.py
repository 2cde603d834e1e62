"""Where ledgers are kept."""

import os
from pathlib import Path

from keep_gpu.errors import UnavailableError
from keep_gpu.system.files import state_folder

SYSTEM_FOLDER = Path("/var/lib/keep-gpu")


def default_ledger(*, system: bool = False, simulated: bool = False) -> Path:
    folder = SYSTEM_FOLDER if system else state_folder()
    return folder / ("ledger-simulated.db" if simulated else "ledger.db")


def find_ledger(simulated: bool = False) -> Path:
    """The system service's, or else the user's own. One of pretend GPUs is the last resort."""
    places = [
        default_ledger(system=system, simulated=pretend)
        for pretend in ((True,) if simulated else (False, True))
        for system in (True, False)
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
