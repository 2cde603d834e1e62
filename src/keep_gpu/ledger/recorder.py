"""Keep the accounts: each sample goes to the ledger, and to the totals that the metrics show."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keep_gpu.errors import KeepGPUError
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.ledger import accounts, database, locations
from keep_gpu.ledger.accounts import Grouping, Interval, Tally
from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Sampler, Snapshot
from keep_gpu.storage import history
from keep_gpu.system import files

# Containers can bring any number of uids, and each would be a label for ever.
MOST_USERS = 500
OTHER_USERS = "(others)"
UNKNOWN_USER = "(unknown)"


@dataclass(frozen=True)
class Sample:
    """One snapshot with the totals so far. It never changes, so any thread may read it."""

    machine: Snapshot
    taken_at: float  # in seconds since the epoch
    totals: Mapping[str, Tally]  # by user, since the recorder started
    ledger_error: str | None


class LedgerRecorder:
    """Samples the machine into the ledger. One thread calls `sample` every second or two."""

    def __init__(
        self, backend: Backend, ledger: Path, clock: Callable[[], float] = time.time
    ) -> None:
        self._clock = clock
        self._ledger = Ledger(ledger, backend.gpus())
        self._sampler = Sampler(backend)
        self.latest = Sample(*self._look(), {}, None)

    def sample(self) -> Sample:
        before, (machine, now) = self.latest, self._look()
        totals = before.totals
        if step := accounts.step(before.machine, before.taken_at, machine, now):
            self._ledger.record(step)
            totals = add_by_user(totals, step)
        if machine.asleep != before.machine.asleep:
            self._ledger.write()  # `status` reads it there
        self.latest = Sample(machine, now, totals, self._ledger.error)
        return self.latest

    def _look(self) -> tuple[Snapshot, float]:
        machine, now = self._sampler.take(), self._clock()
        self._ledger.spells = spells = accounts.follow_spells(
            self._ledger.spells, machine.gpus, now
        )
        return replace(machine, asleep=accounts.asleep_in(spells)), now

    def close(self) -> None:
        self._sampler.close()
        self._ledger.close()


def add_by_user(before: Mapping[str, Tally], step: Interval) -> dict[str, Tally]:
    totals = dict(before)
    for account, amounts in step.tallies.items():
        if account.view is Grouping.USER:
            user = label_of(account.user, totals)
            if totals.get(user) is before.get(user):
                totals[user] = replace(before.get(user) or Tally())
            totals[user].add(amounts)
    return totals


def label_of(user: str | None, totals: Mapping[str, Tally]) -> str:
    user = user or UNKNOWN_USER
    return user if user in totals or len(totals) < MOST_USERS else OTHER_USERS


# Which of a shared home's ledgers a machine records to.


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
