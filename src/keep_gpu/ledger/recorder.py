"""Keep the accounts: each sample goes to the ledger, and to the totals that the metrics show."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from keep_gpu.devices.base import Backend
from keep_gpu.ledger import quiet, tally
from keep_gpu.ledger.tally import Grouping, Interval, Tally
from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Sampler, Snapshot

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
        if step := tally.step(before.machine, before.taken_at, machine, now):
            self._ledger.record(step)
            totals = add_by_user(totals, step)
        if machine.asleep != before.machine.asleep:
            self._ledger.write()  # `status` reads it there
        self.latest = Sample(machine, now, totals, self._ledger.error)
        return self.latest

    def _look(self) -> tuple[Snapshot, float]:
        machine, now = self._sampler.take(), self._clock()
        self._ledger.spells = spells = quiet.follow(self._ledger.spells, machine.gpus, now)
        return replace(machine, asleep=quiet.asleep_in(spells)), now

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
