"""The machine as the viewer sees it: its GPUs and its holds. Looking opens no context."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from keep_gpu.devices.base import Backend, Detail
from keep_gpu.devices.detect import find_backend
from keep_gpu.devices.monitor import Monitors
from keep_gpu.errors import UnavailableError
from keep_gpu.machine.admission import claims
from keep_gpu.machine.admission.occupancy import Rules, assess, survey
from keep_gpu.machine.ipc.records import HeldGPU, HoldRecord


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


def list_gpus(backend: Backend) -> list[ListedGPU]:
    gpus = backend.gpus()
    holds = claims.ClaimReader().look()
    with closing(Monitors(backend, gpus)) as monitors:
        readings = monitors.read(Detail.FULL)
    rows = []
    for gpu, reading in zip(gpus, readings, strict=True):
        card = survey(gpu, reading, holds.get(gpu.uuid, []))
        obstacle = assess(card, Rules(uid=os.getuid(), pid=os.getpid())).obstacle
        listed = [
            ListedProcess(each.pid or 0, each.used_bytes, each.user, each.hold)
            for each in card.processes
        ]
        row = ListedGPU(
            index=gpu.index,
            uuid=gpu.uuid,
            name=gpu.name,
            total_bytes=gpu.total_bytes or None,
            free_bytes=reading.free_bytes,
            utilization=reading.utilization,
            processes=None if reading.processes is None else listed,
            error=gpu.error or reading.error,
            free=obstacle is None,
            reason=obstacle or "no compute process and no hold",
            simulated=gpu.simulated,
        )
        rows.append(row)
    return rows


def numbered(holds: Sequence[HoldRecord]) -> list[HoldRecord]:
    """The holds, with their GPUs numbered as this process's environment counts them."""
    indices: dict[str, int] = {}
    if any(hold.gpus and not hold.simulated for hold in holds):
        with suppress(UnavailableError):
            indices = {gpu.uuid: gpu.index for gpu in find_backend().gpus()}

    def number(hold: HoldRecord, gpu: HeldGPU) -> HeldGPU:
        tail = gpu.uuid.rpartition("-")[2]
        pretend = hold.simulated and tail.isdecimal()
        return replace(gpu, index=int(tail) if pretend else indices.get(gpu.uuid))

    return [replace(hold, gpus=tuple(number(hold, gpu) for gpu in hold.gpus)) for hold in holds]
