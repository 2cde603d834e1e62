"""Who waits for the machine, and who only for a hold of their own. Pure."""

import math
from collections import Counter
from typing import NamedTuple

from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.status import HoldStatus
from keep_gpu.system.text import printable

RequestKey = tuple[str, str]  # the user, and the hold's key. That is empty for the user's jobs


class Demand(NamedTuple):
    requests: dict[RequestKey, HoldStatus]  # for the machine. A user's jobs are one: the first
    on_holds: Counter[tuple[str, str]]  # the jobs in each line, by user and hold


def demand_on(machine: Snapshot) -> Demand:
    present = {gpu.uuid for gpu in machine.gpus}
    simulated = any(gpu.simulated for gpu in machine.gpus)
    demand = Demand({}, Counter())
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
