"""The one view of a GPU: who is on it, and which of its load is anybody's work.

`view` is pure. Admission, yielding, the idle timeout, job reports, the ledger and every face read
its result, and none of them decides again.
"""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from keep_gpu.gpus.base import (
    CONTEXT_BYTES,
    GPU,
    LARGEST_CONTEXT_BYTES,
    SMALLEST_CONTEXT_BYTES,
    GPUProcess,
    Reading,
)
from keep_gpu.status import HeldGPU, HoldStatus, LoanKind, State
from keep_gpu.system import processes
from keep_gpu.system.processes import Identity
from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp, format_bytes, format_duration, parse_time

Activity = Literal["free", "idle", "used", "unknown"]  # idle is held, with nobody's work on it

_WORK_UTILIZATION = 10  # where nothing else tells, this much means that somebody is at work


@dataclass(frozen=True)
class ListedProcess:
    pid: int
    used_bytes: int | None
    user: str | None
    hold: str | None  # the one that lives in it
    uid: int | None = None
    name: str | None = None  # the program's, never its arguments
    is_work: bool = True  # false if it only keeps a hold
    real_utilization: float | None = None  # its part of the GPU's
    job: str | None = None  # the one that started it
    held_bytes: int = 0  # the part of its memory that its holds reserve
    since: Timestamp | None = None


@dataclass(frozen=True, kw_only=True)
class ListedClaim:
    hold: str
    pid: int | None
    uid: int | None
    user: str | None
    held_bytes: int | None  # None: it does not answer
    borrowed: bool  # a job's claim on its lender's GPU
    idle: bool | None  # none of its owner's work is on the GPU
    borrows_from: str | None = None
    promised_bytes: int | None = None
    need_bytes: int | None = None
    since: Timestamp | None = None
    is_job: bool = False
    ends_at: Timestamp | None = None  # at the latest, if that is known


class View(NamedTuple):
    gpu: GPU
    reading: Reading
    taken_at: float
    processes: tuple[ListedProcess, ...] = ()
    claims: tuple[ListedClaim, ...] = ()
    hidden_use: str | None = None  # the signs of somebody whom no list shows
    activity: Activity = "unknown"
    real_utilization: float | None = None  # without the filler
    own_bytes: int = 0  # what the viewer's own process takes, where no list shows it

    @property
    def broken(self) -> str | None:
        return self.gpu.error or (self.reading.error if self.reading.lost else None)

    @property
    def vacant(self) -> bool:
        used = any(each.is_work or each.hold for each in self.processes)
        return not (used or self.claims or self.own_bytes or self.hidden_use or self.broken)

    def describe(self, who: ListedProcess | ListedClaim) -> str:
        hold, used = who.hold, self.used_bytes(who)
        if isinstance(who, ListedClaim):
            hold = who.borrows_from or hold
        whose, pid = f"{who.user}'s " if who.user else "", f"pid {who.pid or '?'}"
        kind = "job" if any(each.is_job and each.hold == hold for each in self.claims) else "hold"
        name = f"{whose}{kind} {hold} ({pid})" if hold else f"{whose}{pid}"
        if who.since is None:
            return f"{name} uses {format_bytes(used)}" if used else f"{name} is there"
        what = f"used {format_bytes(used)}" if used else "been there"
        return f"{name} has {what} for {format_duration(self.taken_at - parse_time(who.since))}"

    def used_bytes(self, who: ListedProcess | ListedClaim) -> int:
        return self.reading.bytes_of(who.pid or 0) or 0


def look(gpu: GPU, reading: Reading, holds: Sequence[HoldStatus], **known: Any) -> View:
    """The view now, with what /proc says of the listed processes."""
    return view(gpu, reading, holds, processes.identify(reading.pids), time.time(), **known)


def view(
    gpu: GPU,
    reading: Reading,
    holds: Sequence[HoldStatus],
    identities: Mapping[int, Identity],
    now: float,
    *,
    settled: bool = True,
    former_holds: Collection[int] = (),
    idle_contexts: Collection[int] = (),
    own_torch_bytes: int | None = None,
) -> View:
    """`holds` are those that have claimed the GPU.

    Unless `settled`, a process has just come or gone, and utilization may still be its doing.
    `former_holds` are the pids that only kept a hold a moment ago: with the torch engine, an
    exiting process is on the GPU for longer than its claim. `idle_contexts` are the pids of holds
    that have given this GPU back, and cannot close their context. `own_torch_bytes` is set if the
    viewer has a context there, which must not read as somebody else's.
    """
    holds = [_narrowed(hold, gpu) for hold in holds]
    listed, own_bytes = list(reading.processes or ()), 0
    if own_torch_bytes is not None and os.getpid() not in reading.pids:
        own_bytes = own_torch_bytes + CONTEXT_BYTES
        ours = _nearest([each for each in listed if each.pid not in identities], own_bytes)
        listed = [each for each in listed if each is not ours]
    homes, load = _homes(holds, listed, identities), _beyond_filler(reading.utilization, holds)
    found = []
    for each in listed:
        process = _process(each, identities.get(each.pid), holds)
        if inside := homes.get(each.pid):
            share = _beyond_filler((reading.shares or {}).get(each.pid), inside)
            whole = load if settled else None
            process = _with_holds(process, inside, share if len(listed) > 1 else whole)
        elif each.pid in former_holds or (each.pid in idle_contexts and _is_only_a_context(each)):
            process = replace(process, is_work=False)
        found.append(process)
    left_bytes = LARGEST_CONTEXT_BYTES * len({*idle_contexts} - {hold.pid for hold in holds})
    hidden_use = None if listed else _hidden_use(gpu, reading, holds, load, own_bytes + left_bytes)
    workers, error = [each for each in found if each.is_work], gpu.error or reading.error
    activity: Activity = "used" if workers or hidden_use else "idle" if holds else "free"
    if error:
        activity = "unknown"
    elif load is not None and activity != "used" and (holds or not reading.graphics):
        load = 0.0  # what is left is rounding, or the lagging trace of a filler that has stopped
    doubtful = bool(error or hidden_use or reading.is_blind)
    claims = tuple(_claim(hold, workers, doubtful) for hold in holds)
    shared_out = _share_out(load, found, reading)
    return View(gpu, reading, now, shared_out, claims, hidden_use, activity, load, own_bytes)


def _is_only_a_context(process: GPUProcess) -> bool:
    return (process.used_bytes or 0) <= LARGEST_CONTEXT_BYTES


def _narrowed(hold: HoldStatus, gpu: GPU) -> HoldStatus:
    """With this GPU as its only one."""
    held = next((each for each in hold.gpus if each.uuid == gpu.uuid), HeldGPU(uuid=gpu.uuid))
    if hold.borrows_from is not None:  # the memory and the filler are its lender's to report
        held = HeldGPU(state=State.YIELDED, held_bytes=0, own_utilization=0, context_bytes=0)
    return hold if hold.gpus == (held,) else replace(hold, gpus=(held,))


def _homes(
    holds: Sequence[HoldStatus], listed: Sequence[GPUProcess], identified: Collection[int]
) -> dict[int, list[HoldStatus]]:
    """The holds in each process. In a container, where pids differ, its size has to tell."""
    homes: dict[int, list[HoldStatus]] = {}
    for hold in holds:
        held, context = hold.gpus[0].held_bytes, hold.gpus[0].context_bytes
        home = next((each for each in listed if each.pid == hold.pid), None)
        if home is None and held is not None and context != 0:
            likely = [
                each
                for each in listed
                if each.pid not in identified and each.pid not in homes
                if each.used_bytes is None or 0 <= each.used_bytes - held <= LARGEST_CONTEXT_BYTES
            ]
            home = _nearest(likely, held + (context or CONTEXT_BYTES))
        if home:
            homes.setdefault(home.pid, []).append(hold)
    return homes


def _nearest(among: Sequence[GPUProcess], size: int) -> GPUProcess | None:
    return min(among, key=lambda each: abs((each.used_bytes or 0) - size), default=None)


def _process(
    listed: GPUProcess, who: Identity | None, holds: Sequence[HoldStatus]
) -> ListedProcess:
    if who is None:
        return ListedProcess(listed.pid, listed.used_bytes, None, None)
    starters = [hold for hold in holds if hold.pid in who.ancestors]
    if who.in_container and (host := _expecting(holds, who.started_at)):
        who = who._replace(uid=host.uid or 0, user=host.user or who.user)
        starters = [hold for hold in holds if hold.uid == host.uid]
    jobs = (_name(hold) for hold in starters if hold.for_job)
    return ListedProcess(
        *listed, who.user, None, who.uid, who.name, job=next(jobs, None), since=who.started_at
    )


def _expecting(holds: Sequence[HoldStatus], started_at: Timestamp) -> HoldStatus | None:
    """The hold whose owner a container's process is taken to be of, as nothing else tells."""
    older = (hold for hold in holds if (hold.held_since or "") <= started_at)
    return next((hold for hold in older if hold.gpus[0].expects_owner), None)


def _with_holds(
    process: ListedProcess, holds: Sequence[HoldStatus], load: float | None
) -> ListedProcess:
    first, held_bytes = holds[0], sum(hold.gpus[0].held_bytes or 0 for hold in holds)
    surplus = (process.used_bytes or 0) - held_bytes
    return replace(
        process,
        user=first.user,
        uid=first.uid,
        hold=_name(first),
        held_bytes=held_bytes,
        since=first.held_since,  # its process is older than that, by its time in the queue
        is_work=all(_program_works(hold, load, surplus) for hold in holds),
    )


def _program_works(hold: HoldStatus, load: float | None, surplus_bytes: int) -> bool:
    """Whether a hold's process does more than hold, as a program with a controller in it may.

    `load` and `surplus_bytes` are what the process has beyond the filler and the reservation.
    """
    held = hold.gpus[0]
    if hold.for_job:  # a job has a process of its own on the GPU, unless that is a pretend one
        return hold.simulated and hold.is_lent
    if any(loan.kind is LoanKind.BLOCK for loan in hold.loans):
        return True
    if held.used_by_program is not None:
        return held.used_by_program
    at_work = _is_work(load, [hold]) or surplus_bytes > LARGEST_CONTEXT_BYTES
    return at_work and bool(held.held_bytes)


def _beyond_filler(utilization: float | None, holds: Sequence[HoldStatus]) -> float | None:
    fillers = [hold.gpus[0].own_utilization for hold in holds]
    if not utilization or None in fillers:
        return None if utilization else utilization
    return round(max(0.0, utilization - sum(max(0.0, each or 0) for each in fillers)), 1)


def _is_work(load: float | None, holds: Sequence[HoldStatus]) -> bool:
    """A hold's own estimate of other work allows for a change in its filler, so it can say no."""
    working = [hold.gpus[0] for hold in holds if hold.gpus[0].state == State.WORKING]
    estimates = [each.other_utilization for each in working if each.other_utilization is not None]
    return min([load or 0, *estimates]) >= _WORK_UTILIZATION


def _hidden_use(
    gpu: GPU, reading: Reading, holds: Sequence[HoldStatus], load: float | None, known_bytes: int
) -> str | None:
    """For a GPU that lists no process: more than its holds account for. Graphics do not count."""
    if any(each.used_bytes is None for each in reading.graphics):
        return None
    parts, memory_is_empty = [hold.gpus[0] for hold in holds], False
    if reading.free_bytes is not None and not gpu.integrated:
        explained = known_bytes + sum(each.used_bytes or 0 for each in reading.graphics)
        for held in parts:
            context = LARGEST_CONTEXT_BYTES if held.context_bytes is None else held.context_bytes
            explained += (held.held_bytes or 0) + context
        if (used := gpu.total_bytes - reading.free_bytes - explained) >= SMALLEST_CONTEXT_BYTES:
            return f"{format_bytes(used)} is in use by processes that cannot be seen"
        # A guest's program may work in no more memory than its hold accounts for.
        guests = [each for each in parts if each.held_bytes and each.used_by_program is not False]
        memory_is_empty = not guests
    # Utilization lags by a second or two, so an empty list and empty memory outweigh it.
    has_list = reading.processes is not None or reading.machine_pids == () or known_bytes > 0
    if not reading.graphics and not (has_list and memory_is_empty) and _is_work(load, holds):
        return f"it is {load:.0f}% busy with processes that cannot be seen"
    return None


def _share_out(
    load: float | None, found: Sequence[ListedProcess], reading: Reading
) -> tuple[ListedProcess, ...]:
    """Give each process its part of the work. Among several, that needs the driver's figures."""
    shares = {each.pid: (reading.shares or {}).get(each.pid, 0) for each in found if each.is_work}
    total = sum(shares.values())

    def part(process: ListedProcess) -> float | None:
        if not process.is_work:
            return 0.0
        if not load or len(shares) == 1:
            return load
        return round(load * shares[process.pid] / total, 1) if total else None

    return tuple(replace(process, real_utilization=part(process)) for process in found)


def _claim(hold: HoldStatus, workers: Sequence[ListedProcess], doubtful: bool) -> ListedClaim:
    held, owners = hold.gpus[0], {process.uid for process in workers}
    idle = None if doubtful or None in owners else True
    if held.used_by_program or (hold.uid is not None and hold.uid in owners):
        idle = False
    return ListedClaim(
        hold=_name(hold),
        pid=hold.pid,
        uid=hold.uid,
        user=hold.user,
        held_bytes=held.held_bytes,
        borrowed=hold.borrows_from is not None,
        idle=idle,
        borrows_from=hold.borrows_from and printable(hold.borrows_from, 60),
        promised_bytes=held.promised_bytes,
        need_bytes=hold.need_bytes,
        since=hold.held_since,
        is_job=hold.for_job,
        ends_at=hold.latest_end,
    )


def _name(hold: HoldStatus) -> str:
    return printable(hold.name, 60)
