"""Turn a series of snapshots into time and energy on each account, and who is asleep. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import NamedTuple

from keep_gpu.machine.listing import Asleep, ListedGPU
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.occupancy import ListedClaim, ListedProcess
from keep_gpu.status import HoldStatus
from keep_gpu.system.text import printable
from keep_gpu.units import format_time, parse_time

# What happened between snapshots that are further apart is unknown, as when the machine slept.
LONGEST_STEP_SECONDS = 10

RequestKey = tuple[str, str]  # the user, and the hold's key. That is empty for the user's jobs


class Waiting(NamedTuple):
    requests: dict[RequestKey, HoldStatus]  # for the machine. A user's jobs are one: the first
    on_holds: Counter[tuple[str, str]]  # the jobs in each line, by user and hold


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
    busy: float | None = None  # like `asleep`, a part of `used`, and counted only with it
    waited: float | None = None
    unknown: float | None = None  # it could not be told whether it was used
    energy: float | None = None
    asleep: float | None = None
    waited_on_hold: float | None = None  # None only in rows of version 1, which lack these three
    all_taken: float | None = None

    def add(self, other: "Tally", weight: float = 1) -> None:
        for name in MEASURES:
            if (amount := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount * weight)

    def filled(self) -> "Tally":
        """A finished sum, with the zeros that follow from its other measures."""
        tally = self
        if tally.held is None and (tally.waited or tally.waited_on_hold):  # it only waited
            tally = replace(tally, idle=0, used=0, energy=0)
        if tally.used == 0:
            asleep = None if tally.waited_on_hold is None else 0
            tally = replace(tally, busy=tally.busy or 0, asleep=asleep)
        return tally


MEASURES = tuple(field.name for field in fields(Tally))

Tallies = dict[TallyKey, Tally]


class Interval(NamedTuple):
    """The time from one snapshot to the next, in seconds since the epoch."""

    start: float
    end: float
    tallies: Tallies
    waiting: Mapping[RequestKey, float]  # since when


def step(before: Snapshot, start: float, after: Snapshot, end: float) -> Interval | None:
    """Tally the time between two snapshots. `None` if they are too far apart or out of order.

    The later snapshot stands for the whole step, but energy is charged to the earlier one's users.
    """
    seconds = end - start
    if not 0 < seconds <= LONGEST_STEP_SECONDS:
        return None
    tallies: defaultdict[TallyKey, Tally] = defaultdict(lambda: Tally(waited_on_hold=0))
    tallies[TallyKey(Grouping.MACHINE)].add(_of_machine(after, seconds))
    earlier = {gpu.uuid: gpu for gpu in before.gpus}
    for gpu in after.gpus:
        was = earlier.get(gpu.uuid, gpu)
        energy = _energy(gpu, was.joules if gpu.uuid in earlier else None, seconds)
        sleepers = {user for uuid, user in after.asleep if uuid == gpu.uuid}
        tallies[TallyKey(Grouping.GPU, gpu.uuid)].add(_of_gpu(gpu, seconds, energy, sleepers))
        for user, tally in _of_users(gpu, seconds, sleepers).items():
            tally.energy = None if energy is None else 0
            _add_to_user(tallies, gpu, user, tally)
        if energy:
            # The counter is read only now and then, but always when the users change. So what it
            # has gained, perhaps over many steps, was spent by those who were there before.
            payers = _workers(was) or _holders(was)
            for user in payers:
                _add_to_user(tallies, was, user, Tally(held=0, energy=energy / len(payers)))
    demand = demand_on(after)
    is_contested = len({user for user, _ in demand.requests}) > 1
    for key, request in [] if is_contested else list(demand.requests.items()):
        if _is_behind_own_jobs(request, after.gpus):  # which is no shortage
            demand.on_holds[key[0], demand.requests.pop(key).name] += 1
    _add_waiting(tallies, after, demand, seconds)
    waiting = {
        key: min(start, parse_time(since))
        if (since := hold.growing_since or hold.started_at)
        else start
        for key, hold in demand.requests.items()
    }
    return Interval(start, end, dict(tallies), waiting)


def _is_behind_own_jobs(request: HoldStatus, gpus: Sequence[ListedGPU]) -> bool:
    wanted = wanted_by(request, {gpu.uuid for gpu in gpus})
    there = [gpu for gpu in gpus if gpu.uuid in wanted]
    users = {user for gpu in there for user in _holders(gpu) | _workers(gpu)}
    are_jobs = all(claim.is_job for gpu in there for claim in gpu.claims)
    return request.for_job and are_jobs and users == {request.user}


def _of_machine(machine: Snapshot, seconds: float) -> Tally:
    """A card that cannot be read is nobody's to have, so the others decide."""
    words = {gpu.word for gpu in machine.gpus} - {"failed"}
    all_taken = 0 if "free" in words else seconds
    return Tally(observed=seconds, all_taken=all_taken if words else None)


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


def _of_gpu(gpu: ListedGPU, seconds: float, energy: float | None, sleepers: set[str]) -> Tally:
    held = seconds if gpu.claims else 0
    if gpu.activity == "unknown":
        return Tally(held=held, unknown=seconds, energy=energy)
    idle = _idle_seconds(gpu.claims, seconds)
    tally = Tally(
        observed=seconds,
        free=seconds if gpu.activity == "free" else 0,
        held=held,
        idle=idle,
        used=seconds if gpu.activity == "used" else 0,
        unknown=seconds if idle is None else 0,
        energy=energy,
    )
    if gpu.real_utilization is not None and (tally.used or gpu.real_utilization):
        tally.busy = seconds * gpu.real_utilization / 100
        tally.asleep = seconds if tally.used and _workers(gpu) <= sleepers else 0
    return tally


def _holders(gpu: ListedGPU) -> set[str]:
    return {claim.user or "" for claim in gpu.claims}


def _workers(gpu: ListedGPU) -> set[str]:
    workers = {process.user or "" for process in gpu.workers}
    return {""} if gpu.activity == "used" and not workers else workers


def load_of(user: str, gpu: ListedGPU) -> float | None:
    """The utilization that a user's processes cause."""
    if len(_workers(gpu)) == 1:
        return gpu.real_utilization
    loads = [each.real_utilization for each in gpu.workers if (each.user or "") == user]
    return None if None in loads else sum(filter(None, loads))


def _of_users(gpu: ListedGPU, seconds: float, sleepers: set[str]) -> dict[str, Tally]:
    workers = _workers(gpu)
    tallies = {}
    for user in _holders(gpu) | workers:
        claims = [claim for claim in gpu.claims if (claim.user or "") == user]
        tally = Tally(held=seconds if claims else 0, idle=_idle_seconds(claims, seconds))
        if user in workers:
            tally.used = seconds
            if (load := load_of(user, gpu)) is not None:
                tally.busy = seconds * load / 100
                tally.asleep = seconds if user in sleepers else 0
        elif tally.idle is None:
            tally.unknown = seconds
        else:
            tally.used = 0
        tallies[user] = tally
    return tallies


def _idle_seconds(claims: Sequence[ListedClaim], seconds: float) -> float | None:
    verdicts = {claim.idle for claim in claims}
    if not verdicts or False in verdicts:
        return 0
    return None if None in verdicts else seconds


def _holds_of(user: str, claims: Sequence[ListedClaim]) -> set[str]:
    """The holds that share a user's time on a GPU. A job's time belongs to its lender."""
    own = [claim for claim in claims if (claim.user or "") == user]
    lenders = {claim.hold for claim in own if not claim.borrowed}
    return lenders or {claim.hold for claim in own} or {""}


def _add_waiting(
    tallies: defaultdict[TallyKey, Tally], machine: Snapshot, demand: Waiting, seconds: float
) -> None:
    """A wait counts once for its user, however many GPUs it could take or jobs it stands for."""

    def add(user: str, hold: str, tally: Tally) -> None:
        tallies[TallyKey(Grouping.USER, "", user)].add(tally)
        tallies[TallyKey(Grouping.HOLD, "", user, printable(hold, 60))].add(tally)

    waited, on_hold = Tally(waited=seconds), Tally(waited_on_hold=seconds)
    present, wanted = {gpu.uuid for gpu in machine.gpus}, set[str]()
    for (user, _), request in demand.requests.items():
        add(user, request.name, waited)
        wanted |= wanted_by(request, present)
    for user, hold in demand.on_holds:
        add(user, hold, on_hold)
    for gpu in machine.gpus:
        if gpu.uuid in wanted:
            tallies[TallyKey(Grouping.GPU, gpu.uuid)].add(waited)
        if any((claim.user or "", claim.hold) in demand.on_holds for claim in gpu.claims):
            tallies[TallyKey(Grouping.GPU, gpu.uuid)].add(on_hold)


def demand_on(machine: Snapshot) -> Waiting:
    present = {gpu.uuid for gpu in machine.gpus}
    simulated = any(gpu.simulated for gpu in machine.gpus)
    demand = Waiting({}, Counter())
    for hold in machine.holds:
        if not hold.is_waiting or hold.simulated != simulated:
            continue
        if hold.gpus and present.isdisjoint(gpu.uuid for gpu in hold.gpus):
            continue  # it waits for GPUs that this ledger is not about
        if hold.borrows_from:
            demand.on_holds[hold.user or "", hold.borrows_from] += 1
            continue
        key = hold.user or "", "" if hold.for_job else printable(hold.key, 200)
        first = demand.requests.setdefault(key, hold)
        if (hold.queue_position or math.inf) < (first.queue_position or math.inf):
            demand.requests[key] = hold
    for hold in machine.holds:  # it also counts the jobs that only their owner can list
        if (line := (hold.user or "", hold.name)) in demand.on_holds and not hold.is_ending:
            demand.on_holds[line] = max(demand.on_holds[line], hold.waiting_jobs)
    return demand


def wanted_by(request: HoldStatus, present: set[str]) -> set[str]:
    """The UUIDs that it could take. A hold that grows lists those that it has."""
    listed = {gpu.uuid for gpu in request.gpus}
    return present - listed if request.growing_since else present & listed


# Follow whose processes have run nothing on a GPU, and since when. Pure.

ASLEEP_AFTER_SECONDS = 300
_LONGEST_ABSENCE_SECONDS = 3600  # enough for an upgrade of `serve`. More is too long to vouch for
_FILLER_ERROR_POINTS = 5  # what may be left of a hold's batches once they are taken out


class Spell(NamedTuple):
    """A stretch in which one user's processes have run nothing on one GPU."""

    since: float
    seen: float  # when that was last known
    pids: frozenset[int]
    in_doubt: bool = False  # the card has been busy since, and it is not known with whose work

    @property
    def is_asleep(self) -> bool:
        return not self.in_doubt and self.seen - self.since >= ASLEEP_AFTER_SECONDS


Spells = Mapping[tuple[str, str], Spell]  # by UUID and user


def follow_spells(before: Spells, gpus: Sequence[ListedGPU], now: float) -> Spells:
    spells = {}
    for gpu in gpus:
        is_still = _is_still(gpu)
        for user in {each.user or "" for each in gpu.workers}:
            own = [each for each in gpu.workers if (each.user or "") == user]
            load, spell = 0 if is_still else load_of(user, gpu), before.get((gpu.uuid, user))
            if spell and not _is_of(spell, own, now):
                spell = None
            if load == 0 and any(each.used_bytes != 0 for each in own):
                # Only a neighbour who is now seen at work explains the load that left a doubt.
                since = spell.since if spell and not (spell.in_doubt and is_still) else now
                spells[gpu.uuid, user] = Spell(since, now, frozenset(each.pid for each in own))
            elif load is None and spell and now - spell.seen <= LONGEST_STEP_SECONDS:
                # On a shared card, the load is split by process only from the next sample on.
                spells[gpu.uuid, user] = spell._replace(in_doubt=True)
    return spells


def _is_still(gpu: ListedGPU) -> bool:
    load = gpu.real_utilization
    return load is not None and (
        load == 0 or load < min(_FILLER_ERROR_POINTS, gpu.utilization or 0)
    )


def _is_of(spell: Spell, processes: Sequence[ListedProcess], now: float) -> bool:
    """Whether it still tells of these processes. A pid may have gone to a younger one."""
    began = format_time(spell.since + 1)  # a process's start is known only to the second
    return 0 <= now - spell.seen <= _LONGEST_ABSENCE_SECONDS and all(
        each.pid in spell.pids and (each.since or began) <= began for each in processes
    )


def asleep_in(spells: Spells) -> Asleep:
    return {key: format_time(spell.since) for key, spell in spells.items() if spell.is_asleep}
