"""Which of a shared home's ledgers a machine records to."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.ledger import database, locations
from keep_gpu.reports import history
from keep_gpu.system import files


def ledger_to_write(asked: Path, gpus: Sequence[GPU]) -> Path:
    """`asked`, unless that is the user's default ledger and belongs to another machine."""
    with suppress(KeepGPUError, OSError):  # opening the ledger then says what is wrong
        if asked == locations.default_ledger(simulated=gpus[0].simulated):
            locations.mark_as_ours(chosen := _choose(asked, {gpu.uuid for gpu in gpus}))
            return chosen
    return asked


def _choose(top: Path, uuids: set[str]) -> Path:
    ledgers = locations.of_all_machines(top)
    # A machine may have been renamed. Pretend GPUs, and AMD's PCI addresses, are alike everywhere.
    are_unique = all(uuid.startswith("GPU-") for uuid in uuids)
    ours = [*filter(locations.is_ours, ledgers)] or [
        each for each in ledgers if are_unique and _uuids_in(each) == uuids
    ]
    if ours:
        return ours[0]
    recorded = _uuids_in(top)
    is_anothers = recorded and recorded.isdisjoint(uuids) and _home_is_shared()
    if not is_anothers and locations.claim(top):
        return top
    return files.folder_of_host() / top.name


def _home_is_shared() -> bool:
    """Otherwise a ledger with other GPUs is this machine's, from before it got new ones."""
    return any(not each.is_here for each in history.find())


def _uuids_in(ledger: Path) -> set[str]:
    with suppress(KeepGPUError), database.reading(ledger) as connection:
        return {uuid for (uuid,) in connection.execute("SELECT uuid FROM gpus")}
    return set()
