"""One GPU as every face shows it: who is on it, and which of its load is anybody's real work."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from keep_gpu.devices.base import GPU, Reading
from keep_gpu.machine.admission.occupancy import Card, Occupant, Rules, assess, survey
from keep_gpu.machine.work import Keeper, beyond_batches, leaves_work_unexplained
from keep_gpu.status import HoldStatus
from keep_gpu.system.processes import name as program_name
from keep_gpu.system.text import printable

Activity = Literal["free", "idle", "used", "unknown"]


@dataclass(frozen=True)
class ListedProcess:
    pid: int
    used_bytes: int | None
    user: str | None
    hold: str | None
    uid: int | None = None
    name: str | None = None  # the program's, never its arguments
    is_work: bool = True  # false if it only keeps a hold
    real_utilization: float | None = None  # its part of the GPU's


@dataclass(frozen=True, kw_only=True)
class ListedClaim:
    hold: str
    pid: int | None
    uid: int | None
    user: str | None
    held_bytes: int | None
    borrowed: bool  # a job's claim on its lender's GPU
    idle: bool | None  # none of its owner's work is on the GPU


@dataclass(frozen=True, kw_only=True)
class ListedGPU:
    index: int
    uuid: str
    name: str
    total_bytes: int | None
    free_bytes: int | None
    utilization: float | None
    processes: list[ListedProcess] | None
    error: str | None
    free: bool
    reason: str
    simulated: bool
    activity: Activity = "unknown"  # idle is held, with nobody's work on it
    real_utilization: float | None = None  # without keep-gpu's batches
    watts: float | None = None
    joules: float | None = None  # a counter, since the driver was loaded
    claims: tuple[ListedClaim, ...] = ()

    @property
    def workers(self) -> list[ListedProcess]:
        return [process for process in self.processes or () if process.is_work]


def describe(
    gpu: GPU,
    reading: Reading,
    claimants: Sequence[HoldStatus],
    settled: bool = True,
    recent_keepers: Collection[int] = (),
) -> ListedGPU:
    """Unless `settled`, a process has just come or gone, and utilization may still be its doing.

    `recent_keepers` are the pids that only kept a hold a moment ago. With the torch engine, an
    exiting process is on the GPU for longer than its claim, and so is the trace of its batches.
    """
    card = survey(gpu, reading, claimants)
    keepers = [Keeper.on(gpu, hold) for hold in claimants]
    load = beyond_batches(reading.utilization, keepers)
    processes = _processes(card, keepers, load if settled else None, recent_keepers)
    workers = [process for process in processes if process.is_work]
    unlisted = not processes and leaves_work_unexplained(card, keepers, load)
    error = gpu.error or reading.error
    activity = _activity(error, used=bool(workers) or unlisted, held=bool(keepers))
    if load is not None and (activity == "idle" or (activity == "free" and not reading.graphics)):
        load = 0.0  # what is left is rounding, or the lagging trace of batches that have stopped
    obstacle = assess(card, Rules(uid=os.getuid(), pid=os.getpid())).obstacle
    doubtful = bool(error) or unlisted
    return ListedGPU(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        total_bytes=gpu.total_bytes or None,
        free_bytes=reading.free_bytes,
        utilization=reading.utilization,
        processes=None if reading.processes is None else _divide(load, processes, reading),
        error=error,
        free=obstacle is None,
        reason=obstacle.text if obstacle else "no compute process and no hold",
        simulated=gpu.simulated,
        activity=activity,
        real_utilization=load,
        watts=reading.watts,
        joules=reading.joules,
        claims=tuple(_claim(keeper, workers, doubtful) for keeper in keepers),
    )


def _activity(error: str | None, *, used: bool, held: bool) -> Activity:
    if error:
        return "unknown"
    if used:
        return "used"
    return "idle" if held else "free"


def _processes(
    card: Card, keepers: Sequence[Keeper], load: float | None, recent_keepers: Collection[int]
) -> list[ListedProcess]:
    keepers_of = _match(card.processes, keepers)
    listed = []
    for process in card.processes:
        pid, own = process.pid or 0, keepers_of.get(process.pid, [])
        name = program_name(pid) if process.uid is not None else None
        if not own:
            owner, is_work = process, pid not in recent_keepers
        else:
            hold = own[0].hold
            owner = Occupant(pid, hold.uid, hold.user, hold=printable(hold.name, 60))
            its_load = load
            if len(card.processes) > 1:
                its_load = beyond_batches((card.reading.shares or {}).get(pid), own)
            surplus = (process.used_bytes or 0) - sum(each.gpu.held_bytes or 0 for each in own)
            is_work = all(keeper.has_owners_work(its_load, surplus) for keeper in own)
        listed.append(
            ListedProcess(pid, process.used_bytes, owner.user, owner.hold, owner.uid, name, is_work)
        )
    return listed


def _match(
    processes: Sequence[Occupant], keepers: Sequence[Keeper]
) -> dict[int | None, list[Keeper]]:
    """The holds in each process. In a container, where pids differ, its size has to tell."""
    matched: dict[int | None, list[Keeper]] = {}
    listed = {process.pid for process in processes}
    foreign = [process for process in processes if process.uid is None]
    for keeper in keepers:
        if keeper.hold.pid in listed:
            matched.setdefault(keeper.hold.pid, []).append(keeper)
        elif likely := next((each for each in foreign if keeper.weighs(each.used_bytes)), None):
            foreign.remove(likely)
            matched[likely.pid] = [keeper]
    return matched


def _divide(
    load: float | None, processes: list[ListedProcess], reading: Reading
) -> list[ListedProcess]:
    """Share the real work out. Among several processes, that needs the driver's figures."""
    shares = {
        each.pid: (reading.shares or {}).get(each.pid, 0) for each in processes if each.is_work
    }
    total = sum(shares.values())

    def part(process: ListedProcess) -> float | None:
        if not process.is_work:
            return 0.0
        if not load or len(shares) == 1:
            return load
        return round(load * shares[process.pid] / total, 1) if total else None

    return [replace(process, real_utilization=part(process)) for process in processes]


def _claim(keeper: Keeper, workers: Sequence[ListedProcess], doubtful: bool) -> ListedClaim:
    hold, owners = keeper.hold, {process.uid for process in workers}
    idle: bool | None = True
    if hold.uid is not None and hold.uid in owners:
        idle = False
    elif doubtful or None in owners:
        idle = None
    return ListedClaim(
        hold=printable(hold.name, 60),
        pid=hold.pid,
        uid=hold.uid,
        user=hold.user,
        held_bytes=keeper.gpu.held_bytes,
        borrowed=hold.borrows_from is not None,
        idle=idle,
    )
