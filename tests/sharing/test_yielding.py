import signal

import pytest

from tests.support import ALICE, BOB, CONTEXT, GIB, UNYIELDING, holds_about, until

HOLD = ("--gpus", "0", "--vram", "60GiB", "--settle", "0.3")


def test_the_owners_job_gets_the_memory_and_the_hold_gets_it_back(box):
    hold = box.hold(*HOLD, "--yield-to", "me", "--interval", "300")
    job = box.job(0)
    assert f"pid {job.pid}" in hold.has_gpu("yielded").reason()
    assert holds_about(box.use_of(hold.pid)["bytes"], 0)
    job.kill()
    hold.has_gpu("working")


def test_me_ignores_other_users_but_takes_nothing_back_from_under_them(box, two_users):
    hold = box.hold(*HOLD, "--yield-to", "me", user=ALICE)
    theirs = box.job(0, duty=1, user=BOB)
    hold.has_gpu("resting")
    mine = box.job(0, user=ALICE)
    hold.has_gpu("yielded")
    mine.kill()
    until(lambda: f"{BOB}'s" in next(iter(box.holds().values()))["gpus"][0]["reason"])
    theirs.kill()
    until(lambda: holds_about(box.used()[0], 60 * GIB))


@pytest.mark.box(faults=["host-pids"])
def test_anyone_needs_no_owners(box):
    hold = box.hold(*HOLD, "--yield-to", "anyone")
    box.job(0)
    until(lambda: box.use_of(hold.pid)["bytes"] < CONTEXT + GIB)


@pytest.mark.parametrize(
    ("fault", "who", "reason"),
    [
        ("exclusive", "anyone", "exclusive-process mode"),
        ("no-processes", "anyone", "lists no processes"),
        ("host-pids", "me", "another namespace"),
        pytest.param(None, "anyone", "lists no processes", marks=pytest.mark.box(amd=True)),
    ],
)
def test_yielding_is_refused_where_arrivals_cannot_be_seen(box, fault, who, reason):
    if fault:
        box.machine.fault(fault)
    assert reason in box.run("start", "--yield-to", who, expect=2).err
    assert box.used() == [0, 0]


def test_a_hold_that_does_not_yield_tells_its_owner_once(box):
    hold = box.hold(*HOLD, *UNYIELDING, "--name", "exp")
    box.job(0)
    hold.says("60 GiB is still held").says("keep-gpu run --hold exp")
    box.job(0, duty=1)
    assert hold.has_gpu("resting").send(signal.SIGTERM).code == 0
    assert hold.err.count("is still held") == 1
