"""`keep-gpu resize`"""

import pytest

from tests.support import ALICE, BOB, GIB, UNYIELDING, holds_about, until
from tests.working.trials import finish, history, outcomes, started, submit

pytestmark = pytest.mark.box(gpus=3)

EXP = ("--name", "exp", "--vram", "20GiB")
ON_ONE = ("--hold", "exp", "--count", "1")


def numbers(hold):
    return sorted(gpu["index"] for gpu in hold.status["gpus"])


def test_a_hold_grows_and_shrinks_under_a_sweep_and_no_trial_is_lost(box):
    hold = box.hold(*EXP, "--gpus", "0")
    for name in "abcde":
        submit(box, name, *ON_ONE)
    until(lambda: started(box) == ["a"])
    assert "exp holds GPU 0,1,2" in box.run("resize", "exp", "--count", "3").err
    until(lambda: started(box) == ["a", "b", "c"])
    until(lambda: len(history(box, "exp")["exp"]["gpus"]) == 3)

    assert "gives GPU 1,2 back when" in box.run("resize", "exp", "--count", "1").err
    finish(box, "b")
    until(lambda: numbers(hold) == [0, 2])
    until(lambda: box.used()[1] == 0)
    box.hold("--gpus", "1")
    assert started(box) == ["a", "b", "c"]
    for name in "acde":
        finish(box, name)
    box.run("wait", *"abcde")
    assert outcomes(box) == dict.fromkeys("abcde", "completed")
    until(lambda: numbers(hold) == [0])
    claims = [gpu["claims"] for gpu in box.run("list-gpus", "--json").json["gpus"]]
    assert ["exp" in [claim["hold"] for claim in each] for each in claims] == [True, False, False]


def test_idle_gpus_go_first_and_a_job_that_no_longer_fits_is_named(box):
    hold = box.hold(*EXP)
    submit(box, "a", "--hold", "exp", "--gpus", "2")
    submit(box, "wide", "--hold", "exp", "--count", "3")
    done = box.run("resize", "exp", "--count", "1", "--json")
    assert [gpu["index"] for gpu in done.json["gpus"]] == numbers(hold) == [2]
    assert "wide will not run" in done.err
    assert box.used()[:2] == [0, 0]
    box.run("wait", "wide", expect=75)
    box.run("rerun", "--unfinished", "--count", "1")
    finish(box, "a")
    until(lambda: started(box) == ["a", "wide"])


def test_growing_takes_its_turn_in_the_queue_and_keeps_what_it_has(box, two_users):
    hold = box.hold(*EXP, "--gpus", "0", "--settle", "0.01", user=ALICE)
    bobs = box.hold("--gpus", "1,2", user=BOB)
    refused = box.run("resize", "exp", "--count", "2", "--vram", "30GiB", expect=75, user=ALICE)
    assert refused.err.endswith("Add --wait to queue.\n")
    box.run("resize", "exp", "--count", "2", expect=77, user=BOB)

    assert "has queued" in box.run("resize", "exp", "--count", "3", "--wait", user=ALICE).err
    later = box.start("--count", "1", "--wait", "--name", "later", user=BOB).reaches("queued")
    assert [box.holds()[name]["queue_position"] for name in ("exp", "later")] == [1, 2]
    assert "2 more GPUs wanted" in box.run("status").out
    assert "still waiting" in box.run("wait", "exp", "--timeout", "0.1", expect=75, user=ALICE).err
    box.run("run", "--hold", "exp", "true", user=ALICE)
    assert holds_about(box.use_of(hold.pid)["bytes"], 20 * GIB)
    bobs.kill()
    box.run("wait", "exp", user=ALICE)
    assert (numbers(hold), later.status["phase"]) == ([0, 1, 2], "queued")


def test_a_later_resize_gives_the_place_in_the_queue_up(box):
    hold, other = box.hold(*EXP, "--gpus", "0"), box.hold("--gpus", "1,2")
    box.run("resize", "exp", "--count", "2", "--wait")
    box.run("resize", "exp", "--count", "1")
    assert box.holds()["exp"]["queue_position"] is None
    other.kill()
    box.hold("--count", "2", "--wait", "--settle", "0.01")
    assert numbers(hold) == [0]


def test_gpus_names_those_to_have_and_an_open_shell_is_warned(box):
    hold = box.hold(*EXP, "--gpus", "0,1")
    box.run("env", "exp")
    assert "mask" not in box.run("resize", "exp", "--count", "3").err
    box.run("resize", "exp", "--gpus", "0,1")
    assert "mask" in box.run("resize", "exp", "--gpus", "1,2").err
    assert (numbers(hold), box.used()[0]) == ([1, 2], 0)


def test_a_lost_gpu_is_replaced(box):
    hold = box.hold(*EXP, "--gpus", "0,1")
    box.machine.fault("lost", 1)
    hold.has_gpu("failed", 1)
    box.run("resize", "exp", "--count", "2")
    assert numbers(hold) == [0, 2]
    box.run("run", "--hold", "exp", "true")


def test_the_size_changes_and_stays_so_after_a_job(box):
    hold = box.hold(*EXP, "--gpus", "0", *UNYIELDING)
    for gib in (60, 5):
        assert f"with {gib} GiB" in box.run("resize", "exp", "--vram", f"{gib}GiB").err
        assert holds_about(box.used()[0], gib * GIB)
    box.run("run", "--hold", "exp", "true")
    assert hold.status["gpus"][0]["held_bytes"] == 5 * GIB
    box.job(gib=30)
    assert "has only 5 GiB: cannot hold more yet" in box.run("resize", "exp", "--vram", "60GiB").err
    assert hold.status["gpus"][0]["held_bytes"] == 5 * GIB


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("torch", marks=pytest.mark.box(torch=True)),
        pytest.param("auto", id="amd", marks=pytest.mark.box(amd=True)),
    ],
)
def test_a_context_that_torch_cannot_close_keeps_nobody_from_the_gpu(box, two_users, engine):
    hold = box.hold(*EXP, "--gpus", "0,1", "--engine", engine, user=ALICE)
    box.run("resize", "exp", "--count", "1", user=ALICE)
    assert holds_about(box.used()[1], 0)
    bobs = box.hold("--count", "2", user=BOB)
    bobs.kill()
    box.run("resize", "exp", "--count", "3", user=ALICE)
    assert numbers(hold) == [0, 1, 2]


def test_a_refusal_leaves_the_hold_as_it_was(box):
    (box.folder / "limits.toml").write_text("max-gpus-per-user = 2")
    hold = box.hold(*EXP, "--gpus", "0", env={"KEEP_GPU_LIMITS": "limits.toml"})
    submit(box, "job", "--gpus", "1")
    for arguments, code, cause in [
        (["exp"], 2, "Give --count, --vram, or"),
        (["exp", "--count", "0"], 2, "--count"),
        (["exp", "--count", "2", "--gpus", "0"], 2, "2 GPUs cannot be chosen from 1"),
        (["exp", "--vram", "80GiB"], 75, "can never fit"),
        (["exp", "--count", "3", "--wait"], 77, "more than the limit of 2 GPUs"),
        (["exp", "--count", "2"], 77, "you already have 2 GPUs, and the limit is 2"),
        (["job", "--count", "2"], 2, "only a hold can be resized"),
    ]:
        assert cause in box.run("resize", *arguments, expect=code).err
    assert [(gpu["index"], gpu["held_bytes"]) for gpu in hold.status["gpus"]] == [(0, 20 * GIB)]


def test_a_job_from_the_holds_shell_can_have_a_gpu_that_came_later(box):
    box.hold(*EXP, "--gpus", "0")
    in_shell = {"KEEP_GPU_HOLD": "exp", "CUDA_VISIBLE_DEVICES": "0"}
    submit(box, "a", "--count", "1", env=in_shell)
    submit(box, "b", "--count", "1", script="echo on $CUDA_VISIBLE_DEVICES.", env=in_shell)
    box.run("resize", "exp", "--gpus", "0,2")
    box.run("wait", "b")
    assert "on 2." in box.run("logs", "b").out


def test_a_size_counts_from_when_it_is_accepted_and_only_then(box):
    hold, other = box.hold(*EXP, "--gpus", "0", "--settle", "0.01"), box.hold("--gpus", "1,2")
    box.run("resize", "exp", "--count", "2", "--vram", "60GiB", "--wait")
    box.run("resize", "exp", "--vram", "5GiB")
    other.kill()
    box.run("wait", "exp")
    assert [gpu["held_bytes"] for gpu in hold.status["gpus"]] == [5 * GIB] * 2


@pytest.mark.box(gpus=2, faults=["no-memory-info"])
def test_new_gpus_whose_memory_is_not_to_be_had_refuse_or_queue(box):
    hold = box.hold(*EXP, "--gpus", "0", "--share", "--max-retries", "0", "--interval", "0.1")
    job = box.job(gpu=1, gib=70)
    box.run("resize", "exp", "--count", "2", "--vram", "50GiB", expect=75)
    assert [gpu["held_bytes"] for gpu in hold.status["gpus"]] == [20 * GIB]
    assert "has queued" in box.run("resize", "exp", "--count", "2", "--wait").err
    job.kill()
    box.run("wait", "exp")
    assert numbers(hold) == [0, 1]


def test_wait_says_so_when_a_hold_cannot_grow_after_all(box):
    hold = box.hold(*EXP, "--gpus", "0")
    box.hold("--gpus", "1")
    box.run("resize", "exp", "--gpus", "0,1", "--wait")
    box.machine.fault("lost", 1)
    hold.says("exp cannot grow")
    assert "but it cannot grow" in box.run("wait", "exp").err


def test_a_gpu_that_was_to_be_given_back_stays_for_one_that_is_lost(box):
    hold = box.hold(*EXP, "--gpus", "0,1")
    submit(box, "a", "--hold", "exp", "--gpus", "0")
    box.run("resize", "exp", "--gpus", "1")
    box.machine.fault("lost", 1)
    hold.has_gpu("failed", 1)
    finish(box, "a")
    hold.has_gpu("working", 0)


def test_its_owners_own_program_is_no_obstacle_and_is_not_left_in_silence(box):
    box.hold(*EXP, "--gpus", "0")
    program = box.job(gpu=1)
    box.run("resize", "exp", "--gpus", "0,1")
    assert f"pid {program.pid} goes on working" in box.run("resize", "exp", "--gpus", "0").err
