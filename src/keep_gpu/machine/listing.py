"""The records that faces draw: a GPU, and a row for each hold, job or process on it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from keep_gpu.machine.admission.obstacles import Rules, assess
from keep_gpu.occupancy import Activity, ListedClaim, ListedProcess, View
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, Phase, State
from keep_gpu.units import Timestamp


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

    @property
    def workers(self) -> list[ListedProcess]:
        return [process for process in self.processes or () if process.is_work]

    @property
    def used_bytes(self) -> int | None:
        if self.total_bytes is None or self.free_bytes is None:
            return None
        return max(0, self.total_bytes - self.free_bytes)


def listed(view: View, viewer: Rules) -> ListedGPU:
    gpu, reading, obstacle = view.gpu, view.reading, assess(view, viewer).obstacle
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
    )


@dataclass(frozen=True, kw_only=True)
class Row:
    """Somebody on one GPU. The work of a hold's owner is told by that hold's row."""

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
    lent = hold.is_lent or any(held.uuid in loan.uuids for loan in hold.loans)
    return "running" if hold.for_job else "lent" if lent else "made room"


def rows_of(gpus: Sequence[ListedGPU], holds: Sequence[HoldStatus]) -> tuple[Row, ...]:
    """Holds and jobs come oldest first, and after them each GPU's processes, largest first."""
    idle = {(gpu.uuid, claim.pid): claim.idle for gpu in gpus for claim in gpu.claims}
    rows = [
        _hold_row(hold, held, idle.get((held.uuid, hold.pid)))
        for hold in holds
        if hold.phase not in (Phase.LOOKING, Phase.QUEUED)
        for held in hold.gpus or [HeldGPU(state=hold.phase or UNRESPONSIVE)]
        if held.state != State.RELEASED
    ]
    by_name = {(row.uuid, row.uid, row.name): row for row in rows}
    for job in rows:
        key = (job.uuid, job.uid, job.borrows_from)
        if lender := by_name.get(key):
            # Only the hold watches for other users.
            shown = replace(job, word=lender.word) if lender.word == "shared" else job
            by_name[key] = replace(lender, jobs=(*lender.jobs, shown))
            by_name.pop((job.uuid, job.uid, job.name), None)
    owners = {(row.uuid, row.uid) for row in rows}
    return (
        *by_name.values(),
        *(
            _process_row(gpu, process)
            for gpu in gpus
            for process in sorted(gpu.workers, key=lambda each: -(each.used_bytes or 0))
            if (gpu.uuid, process.uid) not in owners and not process.hold
        ),
    )


def _hold_row(hold: HoldStatus, held: HeldGPU, idle: bool | None) -> Row:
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
        command=hold.command,
        expires_at=hold.expires_at,
        borrows_from=hold.borrows_from,
        simulated=hold.simulated,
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
