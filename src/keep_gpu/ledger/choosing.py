"""Which of a shared home's ledgers a machine records to."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from keep_gpu.devices.base import GPU
from keep_gpu.errors import KeepGPUError
from keep_gpu.ledger import database
from keep_gpu.ledger.locations import default_ledger, for_this_machine, host_link
from keep_gpu.system import files


def ledger_to_write(asked: Path, gpus: Sequence[GPU]) -> Path:
    """A ledger that has this machine's GPUs stays its own, whatever the machine is called now."""
    simulated = gpus[0].simulated
    with suppress(KeepGPUError, OSError):  # opening the ledger then says what is wrong
        if asked != default_ledger(simulated=simulated):
            return asked
        recorded = set() if simulated else _uuids_in(asked)  # pretend GPUs are alike everywhere
        link, is_ours = host_link(asked), not recorded.isdisjoint(gpu.uuid for gpu in gpus)
        own = files.folder_of_host() / asked.name
        if own.exists() or (recorded and not is_ours and not link.is_symlink()):
            return own
        asked.parent.mkdir(parents=True, exist_ok=True)
        if is_ours:
            link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(socket.gethostname())  # atomic, on NFS too
        return for_this_machine(asked)
    return asked


def _uuids_in(ledger: Path) -> set[str]:
    with suppress(KeepGPUError), database.reading(ledger) as connection:
        return {uuid for (uuid,) in connection.execute("SELECT uuid FROM gpus")}
    return set()
