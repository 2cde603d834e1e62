"""No byte of a GPU is promised twice."""

import pytest

import keep_gpu
from tests.inside import inside
from tests.jobs.test_handover import gated, go
from tests.support import ALICE, BOB, GIB, holds_about, until
from tests.working.shells import BOTH_VENDORS

pytestmark = pytest.mark.box(gpus=1)


def borrows(box, hold, need, *options, **how):
    return box.start("run", "--hold", hold, "--need", need, *options, *gated("true"), **how)


def test_a_hold_that_shares_lends_no_more_than_its_size(box):
    box.hold("--share", "--vram", "20GiB", "--name", "exp")
    refused = borrows(box, "exp", "60GiB", "--wait")
    assert (refused.code, "shares its GPUs, and has 20 GiB" in refused.err) == (75, True)
    box.run("env", "exp", "--need", "60GiB", expect=75)
    box.run("run", "--hold", "exp", "--need", "20GiB", "true")


@BOTH_VENDORS
def test_a_lent_need_is_not_promised_to_a_sharer(box, two_users, vendor):
    box.hold("--vram", "1GiB", "--name", "exp", user=ALICE)
    borrows(box, "exp", "50GiB", user=ALICE).says("waiting for go")
    for command in (["run", "--vram", "40GiB", "true"], ["start", "--vram", "40GiB"]):
        assert "short" in box.run(command[0], "--share", *command[1:], expect=75, user=BOB).err
    assert "promised to" in box.run("start", "--share", "--vram", "all", expect=75, user=BOB).err
    box.run("run", "--share", "--vram", "20GiB", "true", user=BOB)


def test_a_sharers_size_is_not_lent(box, two_users):
    box.hold("--name", "exp", user=ALICE)
    sharer = box.start(
        "run", "--share", "--vram", "40GiB", "--need", "all", "sleep", "170", user=BOB
    )
    sharer.reaches("lent")
    waiting = borrows(box, "exp", "50GiB", "--wait", user=ALICE).says("promised to another hold")
    sharer.kill()
    waiting.says("waiting for go")


def test_two_holds_on_one_gpu_do_not_both_lend_most_of_it(box):
    for name in "ab":
        box.hold("--name", name)
    jobs = [borrows(box, name, "50GiB", "--wait") for name in "ab"]
    until(lambda: any("waiting for go" in job.out for job in jobs))
    first, second = sorted(jobs, key=lambda job: job.out, reverse=True)
    second.says("is queued")
    assert second.out == ""
    go(box)
    assert (first.code, second.code) == (0, 0)


def test_a_size_does_not_grow_into_another_holds_promise(box):
    for name in "ab":
        box.hold("--name", name)
    borrows(box, "a", "50GiB").says("waiting for go")
    assert "promised" in box.run("resize", "b", "--vram", "40GiB", expect=75).err
    box.run("resize", "b", "--vram", "20GiB")


@pytest.mark.parametrize("wait", [{"wait": False}, {"wait_timeout": 0.3}], ids=str)
@inside
def test_a_notebook_keeps_its_need_if_it_does_not_get_a_larger_one(box, wait):
    hold = box.hold("--vram", "70GiB", "--name", "nb")
    notebook = keep_gpu.use("nb", need="20GiB")
    job = borrows(box, "nb", "30GiB").says("waiting for go")
    with pytest.raises(keep_gpu.NotObtainedError):
        keep_gpu.use("nb", need="60GiB", **wait)
    assert "this process has 20 GiB" in repr(notebook)
    assert [loan["need_bytes"] for loan in hold.status["loans"]] == [20 * GIB, 30 * GIB]
    go(box)
    assert job.code == 0
    keep_gpu.use("nb", need="60GiB")
    assert holds_about(box.used()[0], 9 * GIB)


@pytest.mark.parametrize("fault", [None, "host-pids"])
def test_jobs_with_a_need_and_no_hold_share_a_card_with_each_other_alone(box, two_users, fault):
    if fault:
        box.machine.fault(fault)

    def start(*options, user=ALICE):
        return box.start("run", "--need", "30GiB", *options, *box.job_argv(gib=30), user=user)

    first = start().says("started")
    assert start(user=BOB).code == 75
    box.run("run", "true", expect=75, user=ALICE)
    start().says("started")
    third = start("--wait").says("short")
    first.kill()
    third.says("started")


@pytest.mark.box(gpus=2)
def test_such_jobs_fill_one_card_first_but_not_while_another_user_waits_for_it(box, two_users):
    def start(*options):
        return box.start("run", "--need", "20GiB", *options, *box.job_argv(gib=20), user=ALICE)

    start().says("started")
    start().says("started")
    assert sorted(used // (20 * GIB) for used in box.used()) == [0, 2]
    box.start("--count", "2", "--wait", user=BOB).reaches("queued")
    start("--wait").says("kept for an earlier request")
