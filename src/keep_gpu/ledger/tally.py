"""Turn a series of snapshots into time and energy on each account. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple

from keep_gpu.machine.listing import ListedGPU
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.occupancy import ListedClaim
from keep_gpu.system.text import printable

# What happened between snapshots that are further apart is unknown, as when the machine slept.
LONGEST_STEP_SECONDS = 10


class Grouping(IntEnum):
    """Each view counts the same time in its own way. The numbers are in ledger files."""

    MACHINE = 0
    GPU = 1
    USER = 2
    HOLD = 3


class TallyKey(NamedTuple):
    """Whom or what a tally is for. A field is empty if it does not apply or is unknown."""

    view: Grouping
    gpu: str = ""  # its UUID
    user: str = ""
    hold: str = ""


@dataclass(slots=True, kw_only=True)
class Tally:
    """Seconds, and joules of energy. A sum is of the known parts, and `None` if there are none."""

    observed: float | None = None
    free: float | None = None
    held: float | None = None
    idle: float | None = None
    used: float | None = None
    busy: float | None = None
    waited: float | None = None
    unknown: float | None = None  # it could not be told whether it was used
    energy: float | None = None

    def add(self, other: "Tally", weight: float = 1) -> None:
        for name in MEASURES:
            if (amount := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount * weight)


MEASURES = tuple(field.name for field in fields(Tally))

Tallies = dict[TallyKey, Tally]


class Interval(NamedTuple):
    """The time from one snapshot to the next, in seconds since the epoch."""

    start: float
    end: float
    tallies: Tallies


def step(before: Snapshot, start: float, after: Snapshot, end: float) -> Interval | None:
    """Tally the time between two snapshots. `None` if they are too far apart or out of order.

    The later snapshot stands for the whole step, but energy is charged to the earlier one's users.
    """
    seconds = end - start
    if not 0 < seconds <= LONGEST_STEP_SECONDS:
        return None
    tallies: defaultdict[TallyKey, Tally] = defaultdict(Tally)
    tallies[TallyKey(Grouping.MACHINE)] = Tally(observed=seconds)
    earlier = {gpu.uuid: gpu for gpu in before.gpus}
    for gpu in after.gpus:
        was = earlier.get(gpu.uuid, gpu)
        energy = _energy(gpu, was.joules if gpu.uuid in earlier else None, seconds)
        tallies[TallyKey(Grouping.GPU, gpu.uuid)] = _of_gpu(gpu, seconds, energy)
        for user, tally in _of_users(gpu, seconds).items():
            tally.energy = None if energy is None else 0
            _add_to_user(tallies, gpu, user, tally)
        if energy:
            # The counter is read only now and then, but always when the users change. So what it
            # has gained, perhaps over many steps, was spent by those who were there before.
            payers = _workers(was) or _holders(was)
            for user in payers:
                _add_to_user(tallies, was, user, Tally(held=0, energy=energy / len(payers)))
    _add_waiting(tallies, after, seconds)
    return Interval(start, end, dict(tallies))


def _add_to_user(
    tallies: defaultdict[TallyKey, Tally], gpu: ListedGPU, user: str, tally: Tally
) -> None:
    tallies[TallyKey(Grouping.USER, gpu.uuid, user)].add(tally)
    names = _holds_of(user, gpu.claims)
    for name in names:
        tallies[TallyKey(Grouping.HOLD, "", user, name)].add(tally, 1 / len(names))


def _energy(gpu: ListedGPU, counter: float | None, seconds: float) -> float | None:
    # The counter starts again when the driver is reloaded.
    if gpu.joules is not None and counter is not None and gpu.joules >= counter:
        return gpu.joules - counter
    return None if gpu.watts is None else gpu.watts * seconds


def _of_gpu(gpu: ListedGPU, seconds: float, energy: float | None) -> Tally:
    held = seconds if gpu.claims else 0
    if gpu.activity == "unknown":
        return Tally(held=held, unknown=seconds, energy=energy)
    idle = _idle_seconds(gpu.claims, seconds)
    return Tally(
        observed=seconds,
        free=seconds if gpu.activity == "free" else 0,
        held=held,
        idle=idle,
        used=seconds if gpu.activity == "used" else 0,
        busy=_busy_seconds([gpu.real_utilization], seconds),
        unknown=seconds if idle is None else 0,
        energy=energy,
    )


def _holders(gpu: ListedGPU) -> set[str]:
    return {claim.user or "" for claim in gpu.claims}


def _workers(gpu: ListedGPU) -> set[str]:
    workers = {process.user or "" for process in gpu.workers}
    return {""} if gpu.activity == "used" and not workers else workers


def _of_users(gpu: ListedGPU, seconds: float) -> dict[str, Tally]:
    workers = _workers(gpu)
    tallies = {}
    for user in _holders(gpu) | workers:
        claims = [claim for claim in gpu.claims if (claim.user or "") == user]
        tally = Tally(held=seconds if claims else 0, idle=_idle_seconds(claims, seconds))
        if user in workers:
            loads = [each.real_utilization for each in gpu.workers if (each.user or "") == user]
            tally.used = seconds
            tally.busy = _busy_seconds(
                loads if len(workers) > 1 else [gpu.real_utilization], seconds
            )
        elif tally.idle is None:
            tally.unknown = seconds
        else:
            tally.used = tally.busy = 0
        tallies[user] = tally
    return tallies


def _idle_seconds(claims: Sequence[ListedClaim], seconds: float) -> float | None:
    verdicts = {claim.idle for claim in claims}
    if not verdicts or False in verdicts:
        return 0
    return None if None in verdicts else seconds


def _busy_seconds(loads: Sequence[float | None], seconds: float) -> float | None:
    known = [load for load in loads if load is not None]
    return seconds * sum(known) / 100 if known else None


def _holds_of(user: str, claims: Sequence[ListedClaim]) -> set[str]:
    """The holds that share a user's time on a GPU. A job's time belongs to its lender."""
    own = [claim for claim in claims if (claim.user or "") == user]
    lenders = {claim.hold for claim in own if not claim.borrowed}
    return lenders or {claim.hold for claim in own} or {""}


def _add_waiting(tallies: defaultdict[TallyKey, Tally], machine: Snapshot, seconds: float) -> None:
    """A request's wait counts once for its user, however many GPUs it could take."""
    present, waited = {gpu.uuid for gpu in machine.gpus}, Tally(waited=seconds)
    simulated = any(gpu.simulated for gpu in machine.gpus)
    wanted: set[str] = set()
    for hold in machine.waiters:
        candidates = {gpu.uuid for gpu in hold.gpus}
        if hold.simulated != simulated or (candidates and not candidates & present):
            continue  # it waits for GPUs that this ledger is not about
        wanted |= candidates & present
        tallies[TallyKey(Grouping.USER, "", hold.user or "")].add(waited)
        tallies[TallyKey(Grouping.HOLD, "", hold.user or "", printable(hold.name, 60))].add(waited)
    for uuid in wanted:
        tallies[TallyKey(Grouping.GPU, uuid)].add(waited)
