"""The machine as the viewer sees it: its GPUs, its holds and the queue. It opens no context."""

import os
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from keep_gpu.devices.base import Backend, Detail
from keep_gpu.devices.detect import find_backend
from keep_gpu.devices.monitor import Monitors
from keep_gpu.devices.simulated import index_in
from keep_gpu.errors import UnavailableError
from keep_gpu.machine import holds
from keep_gpu.machine.admission import claims, queue
from keep_gpu.machine.admission.occupancy import Card, Rules, assess, survey
from keep_gpu.status import HeldGPU, HoldStatus, Phase


@dataclass(frozen=True)
class ListedProcess:
    pid: int
    used_bytes: int | None
    user: str | None
    hold: str | None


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


@dataclass(frozen=True)
class Snapshot:
    gpus: tuple[ListedGPU, ...]
    holds: tuple[HoldStatus, ...]  # oldest first; those in the queue have their `queue_position`

    def named(self, name: str) -> "Snapshot":
        """With only the holds called `NAME` or `USER/NAME`. Raises `SettingsError` for none."""
        if found := tuple(hold for hold in self.holds if holds.is_named(hold, name)):
            return replace(self, holds=found)
        raise holds.no_such_hold(name, self.holds)


def take(backend: Backend | None = None) -> Snapshot:
    """Without a backend it has only the holds, and so needs neither a GPU nor its telemetry."""
    found = _with_positions([hold.status for hold in holds.find_all()])
    return Snapshot(_read_gpus(backend) if backend else (), _numbered(found))


def latest(hold: HoldStatus) -> HoldStatus:
    """The hold as `status` lists it now or, if it has ended, as it was."""
    same = (each for each in take().holds if (each.name, each.pid) == (hold.name, hold.pid))
    return next(same, hold)


def _read_gpus(backend: Backend) -> tuple[ListedGPU, ...]:
    gpus, claimed = backend.gpus(), claims.ClaimReader().read()
    with closing(Monitors(backend, gpus)) as monitors:
        readings = monitors.read(Detail.FULL)
    return tuple(
        _listed(survey(gpu, reading, claimed.get(gpu.uuid, [])))
        for gpu, reading in zip(gpus, readings, strict=True)
    )


def _listed(card: Card) -> ListedGPU:
    gpu, reading = card.gpu, card.reading
    obstacle = assess(card, Rules(uid=os.getuid(), pid=os.getpid())).obstacle
    processes = [
        ListedProcess(each.pid or 0, each.used_bytes, each.user, each.hold)
        for each in card.processes
    ]
    return ListedGPU(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        total_bytes=gpu.total_bytes or None,
        free_bytes=reading.free_bytes,
        utilization=reading.utilization,
        processes=None if reading.processes is None else processes,
        error=gpu.error or reading.error,
        free=obstacle is None,
        reason=obstacle.text if obstacle else "no compute process and no hold",
        simulated=gpu.simulated,
    )


def _with_positions(found: list[HoldStatus]) -> list[HoldStatus]:
    """Only waiters that want one of the same GPUs count as ahead of each other."""
    positions: dict[tuple[int | None, str], int] = {}
    ahead: list[set[str]] = []
    for waiter in queue.in_order() if any(hold.phase is Phase.QUEUED for hold in found) else ():
        wanted = {gpu.uuid for gpu in waiter.gpus}
        positions[waiter.pid, waiter.name] = 1 + len([each for each in ahead if each & wanted])
        ahead.append(wanted)
    # A job that waits for a loan has no ticket, and has its place from its lender.
    return [
        replace(hold, queue_position=positions.get((hold.pid, hold.name), hold.queue_position))
        for hold in found
    ]


def _numbered(found: list[HoldStatus]) -> tuple[HoldStatus, ...]:
    """The holds, with their GPUs numbered as this process's environment counts them."""
    indices: dict[str, int] = {}
    if any(hold.gpus and not hold.simulated for hold in found):
        with suppress(UnavailableError):
            indices = {gpu.uuid: gpu.index for gpu in find_backend().gpus()}

    def number(hold: HoldStatus, gpu: HeldGPU) -> HeldGPU:
        return replace(gpu, index=index_in(gpu.uuid) if hold.simulated else indices.get(gpu.uuid))

    return tuple(
        replace(hold, gpus=tuple(number(hold, gpu) for gpu in hold.gpus)) for hold in found
    )
