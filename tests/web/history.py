"""Made-up machines, and ledgers of their past."""

import random
from unittest import mock

from keep_gpu import ListedGPU
from keep_gpu.gpus.base import GPU
from keep_gpu.ledger import accounts, writer
from keep_gpu.ledger.accounts import Interval, Tally
from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.occupancy import ListedClaim, ListedProcess
from keep_gpu.status import HeldGPU, HoldStatus, Phase
from keep_gpu.units import format_time
from tests.support import GIB

DAY = 86400
USERS = ("alice", "bob", "carol", "dave", "erin")


def devices(count, simulated=False):
    return [GPU(n, f"GPU-{n}", "H100", 80 * GIB, simulated=simulated) for n in range(count)]


def gpu(index=0, holds=(), work=None, **changes):
    """`holds` are `USER/NAME`, and `work` has each user's utilization."""
    work = work or {}
    claims = tuple(
        ListedClaim(
            hold=name,
            pid=1,
            uid=1,
            user=user,
            held_bytes=GIB,
            borrowed=False,
            idle=user not in work,
        )
        for user, name in (hold.split("/", 1) for hold in holds)
    )
    fields = {
        "index": index,
        "uuid": f"GPU-{index}",
        "name": "H100",
        "total_bytes": 80 * GIB,
        "free_bytes": GIB,
        "utilization": sum(work.values()),
        "real_utilization": sum(work.values()),
        "processes": [
            ListedProcess(2, GIB, user, None, real_utilization=load) for user, load in work.items()
        ],
        "error": None,
        "free": not (holds or work),
        "reason": "",
        "simulated": False,
        "activity": "used" if work else "idle" if holds else "free",
        "watts": 100 + 5 * sum(work.values()),
        "claims": claims,
    }
    return ListedGPU(**fields | changes)


def waiter(user, name, *indices, **more):
    gpus = tuple(HeldGPU(uuid=f"GPU-{index}") for index in indices)
    return HoldStatus(name=name, user=user, gpus=gpus, **{"phase": Phase.QUEUED} | more)


def record(ledger, machine, start, seconds, pace=1):
    """As if the machine had stayed like this. `pace` is the length of a step."""
    step = accounts.step(machine, start, machine, start + 1)
    each_second = step.tallies
    tallies = {account: Tally() for account in each_second}
    for account, amounts in each_second.items():
        tallies[account].add(amounts, pace)
    for offset in range(0, seconds, pace):
        ledger.record(Interval(start + offset, start + offset + pace, tallies, step.waiting))


def write_busy_past(path, gpus, now, days, job_seconds):
    """Each GPU gets a new user and hold about every `job_seconds`, and somebody always waits."""
    chance, ledger = random.Random(1), Ledger(path, gpus)
    states, end = {}, int(now // 600 * 600)
    start = end - days * DAY
    while start < end:
        # Steps may be as long as the rows that they would be merged into.
        recent = end - start <= 3 * DAY
        stretch = 600 if recent or start % 3600 else 3600
        for device in gpus:
            if device not in states or chance.random() < stretch / job_seconds:
                user = chance.choice(USERS)
                holds, work = (
                    [f"{user}/hold-{chance.getrandbits(24):06x}"],
                    {user: chance.randint(40, 99)},
                )
                choices = [(holds, work), (holds, {}), ((), {user: 0}), ((), {})]
                state = chance.choices(choices, [6, 2, 1, 1])[0]
                states[device] = gpu(device.index, *state, uuid=device.uuid)
        queue = (HoldStatus(name="next", user=chance.choice(USERS), phase=Phase.QUEUED),)
        asleep = {
            (card.uuid, process.user): format_time(start)
            for card in states.values()
            for process in card.workers
            if not process.real_utilization
        }
        machine = Snapshot(tuple(states.values()), queue, asleep)
        # A year would be many commits.
        with mock.patch.object(writer, "WRITE_SECONDS", 3600 if recent else DAY):
            record(ledger, machine, start, stretch, pace=60 if recent else stretch)
        start += stretch
    ledger.close()
