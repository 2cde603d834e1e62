"""The records that faces draw: a GPU, a row for each hold, job or process on it, and who waits.

Pure.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from keep_gpu.machine.choice import LONGEST_KEEP_SECONDS, Obstacle, Rules, assess
from keep_gpu.occupancy import Activity, ListedClaim, ListedProcess, View
from keep_gpu.status import OTHER_VERSION, UNRESPONSIVE, HeldGPU, HoldStatus, Phase, State
from keep_gpu.units import Timestamp, format_time, parse_time

# Each GPU has exactly one. `kept` is for somebody in the queue.
GPUWord = Literal["free", "kept", "held, idle", "in use", "failed"]
Asleep = Mapping[tuple[str, str], Timestamp]  # since when, by UUID and user
# What ends a hold or a job at its `ends_at`. With `jobs`, it ends sooner if they do.
EndsBy = Literal["expiry", "idle", "timeout", "jobs", "no end"]

MOST_LISTED = 30  # of one line. The others are only counted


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
    activity: Activity = "unknown"
    real_utilization: float | None = None  # without the filler
    watts: float | None = None
    joules: float | None = None  # a counter, since the driver was loaded
    claims: tuple[ListedClaim, ...] = ()
    word: GPUWord = "free"  # only `kept` is taken as it is given

    def __post_init__(self) -> None:
        word = "kept" if self.word == "kept" else _GPU_WORDS[self.activity]
        object.__setattr__(self, "word", "in use" if word == "free" and not self.free else word)

    @property
    def workers(self) -> list[ListedProcess]:
        return [process for process in self.processes or () if process.is_work]

    @property
    def used_bytes(self) -> int | None:
        if self.total_bytes is None or self.free_bytes is None:
            return None
        return max(0, self.total_bytes - self.free_bytes)


_GPU_WORDS: dict[Activity, GPUWord] = {
    "free": "free",
    "idle": "held, idle",
    "used": "in use",
    "unknown": "failed",
}


def listed(view: View, viewer: Rules, kept_for: str | None = None) -> ListedGPU:
    """`kept_for` is the first waiter who wants this GPU, if any."""
    gpu, reading, obstacle = view.gpu, view.reading, assess(view, viewer).obstacle
    is_kept = kept_for is not None and obstacle is None
    if is_kept:
        obstacle = Obstacle(f"kept for {kept_for}, which waits in the queue")
    return ListedGPU(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        total_bytes=gpu.total_bytes or None,
        free_bytes=reading.free_bytes,
        utilization=reading.utilization,
        processes=None if reading.processes is None else list(view.processes),
        error=gpu.error or reading.error,
        free=obstacle is None,
        reason=obstacle.text if obstacle else "no compute process and no hold",
        simulated=gpu.simulated,
        activity=view.activity,
        real_utilization=view.real_utilization,
        watts=reading.watts,
        joules=reading.joules,
        claims=view.claims,
        word="kept" if is_kept else "free",
    )


@dataclass(frozen=True, kw_only=True)
class Row:
    """Somebody on one GPU. A job's processes are told by its row."""

    kind: Literal["hold", "job", "process"]
    uuid: str | None  # None for a hold that names no GPU
    index: int | None
    word: str  # for its state
    name: str | None
    user: str | None
    uid: int | None
    pid: int | None
    memory_bytes: int | None  # what a hold reserves, or a process uses
    phase: Phase | None = None
    note: str | None = None
    command: str | None = None
    expires_at: Timestamp | None = None
    borrows_from: str | None = None
    simulated: bool = False
    jobs: tuple["Row", ...] = ()  # those that have borrowed this GPU from it
    key: str | None = None  # of a hold or job: this use of its name
    ends_at: Timestamp | None = None
    ends_by: EndsBy | None = None  # None: it cannot be told
    asleep_since: Timestamp | None = None  # its user's processes have run nothing here since
    idle_since: Timestamp | None = None
    reason: str | None = None  # for a word that tells of trouble, or a stop that is due
    waiting_jobs: int = 0
    need_bytes: int | None = None  # of a job that takes only a part


def end_of(hold: HoldStatus) -> tuple[Timestamp | None, EndsBy | None]:
    """The first end that is known."""
    if hold.phase is None:
        return None, None
    if hold.for_job:
        return hold.timeout_at, "timeout" if hold.timeout_at else "no end"
    if hold.phase is Phase.DRAINING:
        return None, "jobs"
    if hold.ends_when_done:
        return hold.expires_at if hold.waiting_jobs else None, "jobs"  # one that runs outlasts it
    if hold.idle_at and hold.idle_at < (hold.expires_at or "~"):  # which sorts after any time
        return hold.idle_at, "idle"
    if hold.expires_at:
        return hold.expires_at, "expiry"
    return None, "no end"


def word_for(hold: HoldStatus, held: HeldGPU, idle: bool | None = None) -> str:
    """A GPU's state as a person would put it. `idle` is its claim's, if the GPU was read."""
    if held.state not in (State.WORKING, State.RESTING, State.YIELDED):
        return str(held.state)
    if held.other_users:
        return "taken" if held.taken else "shared"
    if idle is False and not hold.for_job:
        return "in use"
    if held.state != State.YIELDED:
        return "held, idle" if idle and not hold.for_job else "held"
    if held.attempts and not held.held_bytes:
        return "taking back"
    return "running" if hold.for_job else "lent"


def rows_of(
    gpus: Sequence[ListedGPU], holds: Sequence[HoldStatus], asleep: Asleep
) -> tuple[Row, ...]:
    """Holds and jobs come oldest first, and after them each GPU's processes, largest first."""
    idle = {(gpu.uuid, claim.pid): claim.idle for gpu in gpus for claim in gpu.claims}
    rows = [
        _if_asleep(_hold_row(hold, held, idle.get((held.uuid, hold.pid))), asleep)
        for hold in holds
        if hold.phase not in (Phase.LOOKING, Phase.QUEUED)
        for held in hold.gpus or [HeldGPU(state=_word_without_gpus(hold))]
        if held.state != State.RELEASED
    ]
    by_name = {(row.uuid, row.uid, row.name): row for row in rows}
    for job in rows:
        key = (job.uuid, job.uid, job.borrows_from)
        if lender := by_name.get(key):
            # Only the hold watches for other users.
            shared = replace(job, word=lender.word, reason=lender.reason)
            shown = shared if lender.word == "shared" else job
            by_name[key] = replace(lender, jobs=(*lender.jobs, shown))
            by_name.pop((job.uuid, job.uid, job.name), None)
    return (
        *by_name.values(),
        *(
            _if_asleep(_process_row(gpu, process), asleep)
            for gpu in gpus
            for process in sorted(gpu.workers, key=lambda each: -(each.used_bytes or 0))
            if not (process.job or process.hold)
        ),
    )


def _if_asleep(row: Row, asleep: Asleep) -> Row:
    since = asleep.get((row.uuid or "", row.user or ""))
    at_work = row.word in ("in use", "running")
    return replace(row, word="asleep", asleep_since=since) if since and at_work else row


def _hold_row(hold: HoldStatus, held: HeldGPU, idle: bool | None) -> Row:
    ends_at, ends_by = end_of(hold)
    due_stop = f"will be {hold.due_stop}" if hold.due_stop else None
    in_trouble = held.state in (State.FAILED, UNRESPONSIVE) or held.attempts or not hold.phase
    here = (loan.command for loan in hold.loans if held.uuid in loan.uuids)
    return Row(
        kind="job" if hold.for_job else "hold",
        uuid=held.uuid if hold.gpus else None,
        index=held.index,
        word=word_for(hold, held, idle),
        name=hold.name,
        user=hold.user,
        uid=hold.uid,
        pid=hold.pid,
        memory_bytes=held.held_bytes,
        phase=hold.phase,
        note=hold.note,
        command=hold.command if hold.for_job else next(filter(None, here), None),
        expires_at=hold.expires_at,
        borrows_from=hold.borrows_from,
        simulated=hold.simulated,
        key=hold.key,
        ends_at=ends_at,
        ends_by=ends_by,
        reason=held.taken_notice or (held.reason if in_trouble else due_stop),
        waiting_jobs=0 if hold.is_ending else hold.waiting_jobs,
        need_bytes=hold.need_bytes,
        idle_since=held.idle_since,
    )


def _process_row(gpu: ListedGPU, process: ListedProcess) -> Row:
    return Row(
        kind="process",
        uuid=gpu.uuid,
        index=gpu.index,
        word="in use",
        name=process.name,
        user=process.user,
        uid=process.uid,
        pid=process.pid,
        memory_bytes=process.used_bytes,
        simulated=gpu.simulated,
    )


def _ends_with_its_jobs(hold: HoldStatus) -> bool:
    closing = hold.phase is Phase.DRAINING or (hold.ends_when_done and not hold.waiting_jobs)
    return closing and not hold.for_job


def free_at(gpu: ListedGPU, holds: Sequence[HoldStatus], now: float) -> float:
    """By when all that is on this GPU is known to have ended. Infinite if that cannot be told."""
    if gpu.word in ("free", "kept"):
        return now
    if gpu.word == "failed" or not gpu.claims or any(not each.job for each in gpu.workers):
        return math.inf
    claimants = {(claim.pid, claim.hold) for claim in gpu.claims}
    ends = [
        hold.latest_end
        for hold in holds
        if (hold.pid, hold.name) in claimants and not _ends_with_its_jobs(hold)
    ]
    return max((parse_time(end) if end else math.inf for end in ends), default=math.inf)


@dataclass(frozen=True, kw_only=True)
class Waiter:
    key: str
    name: str
    user: str | None
    uid: int | None
    is_job: bool
    place: int  # in its line
    asked: str  # in words; empty if it does not say
    since: Timestamp | None
    served_by: Timestamp | None  # at the latest, unless somebody extends. None: it cannot be told
    reason: str | None
    note: str | None
    command: str | None
    simulated: bool


@dataclass(frozen=True, kw_only=True)
class Line:
    """The machine's queue, or the jobs that wait for one hold."""

    hold: str | None
    user: str | None  # the hold's
    uid: int | None
    length: int
    requests: int  # as the ledger counts them: all of one user's jobs are one
    job_owners: tuple[str, ...]
    reason: str | None  # why the first of a hold's jobs waits
    waiters: tuple[Waiter, ...]  # in order


def lines_of(
    holds: Sequence[HoldStatus], free_at: Mapping[str, float], now: float
) -> tuple[Line, ...]:
    """The machine's first. `free_at` has, by UUID, when each GPU is known to be free."""
    waiting: dict[tuple[str, int], list[HoldStatus]] = {}
    for hold in sorted(holds, key=lambda each: each.queue_position or math.inf):
        if hold.is_waiting:
            line = (hold.borrows_from, hold.uid or 0) if hold.borrows_from else ("", 0)
            waiting.setdefault(line, []).append(hold)
    lines = []
    for (name, uid), waiters in sorted(waiting.items()):
        lender = next((each for each in holds if (each.name, each.uid) == (name, uid)), None)
        if name:
            times = _turns(waiters, _lendable_at(lender, holds, now), now)
        else:
            holders = {hold.uid for hold in holds if hold.phase is not Phase.QUEUED}
            times = _turns(waiters, free_at, now, holders)
        closes_at = parse_time(lender.expires_at) if lender and lender.expires_at else math.inf
        listed = enumerate(zip(waiters[:MOST_LISTED], times, strict=False), 1)
        owners = tuple(dict.fromkeys(each.user or "?" for each in waiters if each.for_job))
        lines.append(
            Line(
                hold=name or None,
                user=waiters[0].user if name else None,
                uid=uid if name else None,
                length=len(waiters) + _unlisted(waiters, lender),
                requests=len(owners) + sum(not each.for_job for each in waiters),
                job_owners=owners,
                reason=lender.why_jobs_wait if lender else None,
                waiters=tuple(
                    _waiter(hold, place, at if at < closes_at else None, len(free_at))
                    for place, (hold, at) in listed
                ),
            )
        )
    return tuple(lines)


def _unlisted(waiters: Sequence[HoldStatus], lender: HoldStatus | None) -> int:
    """Only its owner can list a sweep. Others hear its length from its hold, or its first job."""
    if lender:
        return 0 if lender.is_ending else max(0, lender.waiting_jobs - len(waiters))
    behind = Counter[int | None]()
    for job in (each for each in waiters if each.for_job):
        behind[job.uid] += job.waiting_jobs if job.pid else -1
    return (+behind).total()


def _lendable_at(
    lender: HoldStatus | None, holds: Sequence[HoldStatus], now: float
) -> dict[str, float]:
    if lender is None or not lender.has_gpus:
        return {}
    ends = {job.pid: parse_time(job.timeout_at) for job in holds if job.timeout_at}
    return {
        gpu.uuid: max(
            [math.inf if gpu.other_users else now]
            + [ends.get(loan.pid, math.inf) for loan in lender.loans if gpu.uuid in loan.uuids]
        )
        for gpu in lender.usable_gpus
    }


def _turns(
    waiters: Sequence[HoldStatus],
    free_at: Mapping[str, float],
    now: float,
    holders: set[int | None] | None = None,
) -> Iterator[float]:
    """When each is served at the latest, if everybody keeps their GPUs for as long as they may.

    With `holders`, it is the machine's queue. There, requests that are yet to come may pass the
    waiter of a user who has a turn before it, and one for several GPUs, which may come singly.
    """
    free_at, with_turns = dict(free_at), set(holders or ())
    for waiter in waiters:
        listed, asked = {gpu.uuid for gpu in waiter.gpus}, waiter.asked
        # One in the spool has no place in the machine's queue yet, so later ones may pass it.
        if (asked and asked.over_limit) or not (listed or waiter.borrows_from):
            yield math.inf
            continue
        # One that grows lists the GPUs that it has, and a hold's job lists none.
        candidates = free_at.keys() - listed if waiter.growing_since else listed or free_at.keys()
        soonest = sorted((uuid for uuid in candidates if uuid in free_at), key=free_at.__getitem__)
        count = asked.count if asked and asked.count and not asked.is_choosy else len(soonest)
        served_at = free_at[soonest[count - 1]] if asked and 0 < count <= len(soonest) else math.inf
        if holders is not None:
            if waiter.uid in with_turns or (count > 1 and served_at > now + LONGEST_KEEP_SECONDS):
                served_at = math.inf
            with_turns.add(waiter.uid)
        free_at |= dict.fromkeys(
            soonest[:count], served_at + ((asked and asked.seconds) or math.inf)
        )
        yield served_at


def _waiter(hold: HoldStatus, place: int, served_at: float | None, all_gpus: int) -> Waiter:
    has_chosen = len(hold.gpus) < all_gpus and not hold.growing_since
    among = [str(gpu.uuid[:12] if gpu.index is None else gpu.index) for gpu in hold.gpus]
    return Waiter(
        key=hold.key,
        name=hold.name,
        user=hold.user,
        uid=hold.uid,
        is_job=hold.for_job,
        place=place,
        asked=hold.asked.words(among if has_chosen else ()) if hold.asked else "",
        since=hold.growing_since or hold.started_at,
        served_by=None if served_at is None else format_time(served_at),
        reason=hold.reason,
        note=hold.note,
        command=hold.command if hold.for_job else None,
        simulated=hold.simulated,
    )


def _word_without_gpus(hold: HoldStatus) -> str:
    return hold.phase or (OTHER_VERSION if hold.is_of_other_version else UNRESPONSIVE)
