"""Whose work is on a GPU, from readings and holds that are made up."""

from dataclasses import replace

import pytest

from keep_gpu.gpus.base import GPU, GPUProcess, Reading
from keep_gpu.occupancy import view
from keep_gpu.status import HeldGPU, HoldStatus, LoanKind, LoanPhase, LoanStatus, Phase
from keep_gpu.system.processes import Identity
from tests.support import CONTEXT, GIB

CARD = GPU(0, "GPU-0", "H100", 80 * GIB)
HOLD, JOB, FOREIGN, ME = 10, 11, 4711, 1000
KNOWN = {pid: Identity(ME, "me", "python", None, frozenset({pid - 1})) for pid in (HOLD, JOB)}
KEPT = 20 * GIB + CONTEXT


def describe(gpu, seen, holds, **known):
    return view(gpu, seen, holds, KNOWN, 0, **known)


def hold(own=30, other=0, state="working", held=20 * GIB, told=None, **changes):
    gpu = HeldGPU(
        uuid="GPU-0", state=state, held_bytes=held, own_utilization=own, other_utilization=other
    )
    gpu = replace(gpu, **told or {})
    status = HoldStatus(name="exp", pid=HOLD, uid=ME, user="me", gpus=(gpu,))
    return replace(status, **{"phase": Phase.HOLDING} | changes)


def reading(utilization, sizes, **changes):
    processes = tuple(GPUProcess(*each) for each in sizes.items())
    return Reading(utilization, 80 * GIB - sum(sizes.values()), processes)._replace(**changes)


LENT = {"own": 0, "other": 30, "state": "yielded", "held": 0, "phase": Phase.LENT}
BLOCK = (LoanStatus(id=1, kind=LoanKind.BLOCK, phase=LoanPhase.RUNNING),)
CASES = {
    "only our batches": (reading(32, {HOLD: KEPT}), hold(), ("idle", 0, True)),
    "batches just begun": (reading(30, {HOLD: KEPT}), hold(own=0), ("idle", 0, True)),
    "topped-up job": (reading(30, {HOLD: KEPT, JOB: GIB}), hold(own=20), ("used", 10, False)),
    "sleeping job": (reading(30, {HOLD: KEPT, JOB: GIB}), hold(), ("used", 0, False)),
    "guest's kernels": (reading(90, {HOLD: KEPT}), hold(0, 90, "resting"), ("used", 90, False)),
    "guest's tensors": (reading(30, {HOLD: KEPT + 9 * GIB}), hold(), ("used", 0, False)),
    "inside released()": (
        reading(0, {HOLD: GIB}),
        hold(**LENT, loans=BLOCK),
        ("used", 0, False),
    ),
    "lent, job not there yet": (
        reading(30, {HOLD: CONTEXT}),
        replace(hold(**LENT), command="train"),
        ("idle", 0, True),
    ),
    "container, hold alone": (reading(30, {FOREIGN: KEPT}), hold(), ("idle", 0, True)),
    "container, with a job": (
        reading(80, {FOREIGN: KEPT, FOREIGN + 1: 9 * GIB}),
        hold(0, 80, "resting"),
        ("used", 80, None),
    ),
    "no list, hold alone": (reading(30, {HOLD: KEPT}, processes=None), hold(), ("idle", 0, True)),
    "no list, more memory": (
        reading(30, {HOLD: KEPT, JOB: 9 * GIB}, processes=None),
        hold(),
        ("used", 0, None),
    ),
    "no list, a small job beside a measured context": (
        reading(30, {HOLD: KEPT, JOB: CONTEXT}, processes=None),
        hold(told={"context_bytes": CONTEXT}),
        ("used", 0, None),
    ),
    "container, a small job after our context has closed": (
        reading(0, {FOREIGN: CONTEXT}),
        hold(**LENT, command="train", told={"context_bytes": 0}),
        ("used", 0, None),
    ),
    "guest's own context": (
        reading(30, {HOLD: KEPT + CONTEXT}),
        hold(told={"used_by_program": True}),
        ("used", 0, False),
    ),
    "a desktop's load beside a process that only holds": (
        reading(60, {HOLD: KEPT}),
        hold(0, 60, "resting", told={"used_by_program": False}),
        ("idle", 0, True),
    ),
    "no figures at all": (Reading(), hold(), ("idle", None, None)),
    "no utilization": (reading(None, {HOLD: KEPT}), hold(), ("idle", None, True)),
    "lost": (Reading(error="lost", lost=True), hold(), ("unknown", None, None)),
}


@pytest.mark.parametrize(("seen", "claimant", "expected"), CASES.values(), ids=CASES)
def test_activity_real_utilization_and_idleness(seen, claimant, expected):
    gpu = describe(CARD, seen, [claimant])
    assert (gpu.activity, gpu.real_utilization, gpu.claims[0].idle) == expected


def test_the_trace_of_a_process_that_has_left_is_nobodys_work():
    resting = hold(0, 90, "resting")
    assert describe(CARD, reading(90, {HOLD: KEPT}), [resting], settled=False).activity == "idle"
    ended = describe(CARD, reading(30, {}), [])
    assert (ended.activity, ended.real_utilization) == ("free", 0)


def test_another_users_work_leaves_a_hold_idle():
    theirs = hold(0, 90, "resting", uid=ME + 1)
    gpu = describe(CARD, reading(90, {HOLD: KEPT, JOB: GIB}), [theirs])
    assert (gpu.activity, gpu.claims[0].idle) == ("used", True)


def test_work_is_divided_by_the_drivers_shares_or_not_at_all():
    def parts(shares):
        gpu = describe(CARD, reading(80, {HOLD: GIB, JOB: GIB}, shares=shares), [])
        return [process.real_utilization for process in gpu.processes]

    assert parts({HOLD: 30, JOB: 10}) == [60, 20]
    assert parts(None) == [None, None]


def test_a_process_is_known_as_its_jobs():
    job = hold(**LENT, for_job=True, command="train")
    found = describe(CARD, reading(0, {HOLD: CONTEXT, JOB: GIB}), [job]).processes
    assert [(each.hold, each.job, each.is_work) for each in found] == [
        ("exp", None, False),
        (None, "exp", True),
    ]
