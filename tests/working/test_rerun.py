"""Past jobs are run again from their records, and a hold's end leaves none behind unsaid."""

import signal
import time

import pytest

from keep_gpu.units import parse_time
from tests.support import KEEP_GPU, until
from tests.working.test_history import store
from tests.working.trials import (
    OUT_OF_MEMORY,
    finish,
    history,
    kill,
    outcomes,
    processes,
    started,
    submit,
    submit_many,
)

ON_EXP = ("--hold", "exp")


def queued(done):
    return [(job["name"], job["hold"]) for job in done.json["jobs"]]


def latest(box, name):
    return box.run("history", name, "-n", "1", "--json").json["history"][0]


def test_failed_jobs_run_again_in_order_and_once_with_all_that_they_had(box):
    box.hold("--name", "exp", "--gpus", "0")
    for name, script in {"z": "exit 3", "ok": "true", "m": OUT_OF_MEMORY, "a": "sleep 9"}.items():
        finish(box, name, script)
        timeout = ["--timeout", "0.2"] if name == "a" else []
        submit(box, name, *ON_EXP, "--note", f"of {name}", *timeout, env={"WORD": name * 2})
    box.run("wait", "z", "ok", "m", "a", expect=3)
    for name in "zma":
        (box.folder / name).unlink()

    expected = [(name, "exp") for name in "zma"]
    assert queued(box.run("rerun", "--failed", "--dry-run", "--json")) == expected
    assert queued(box.run("rerun", "--failed", "--timeout", "1h", "--json")) == expected
    assert "nothing to run again" in box.run("rerun", "--failed").err
    assert "still" in box.run("rerun", "a").err
    for name in "zma":
        finish(box, name, 'echo "word $WORD"')
    box.run("wait", "z", "m", "a")
    assert started(box) == ["z", "ok", "m", "a", *"zma"]
    assert (latest(box, "m")["note"], latest(box, "a")["options"]["timeout"]) == ("of m", 3600)
    assert box.run("logs", "[zm]").out.count("word ") == 2
    assert "word zz" in box.run("logs", "z").out
    assert "word" not in box.run("logs", "-n", "1", "z").out

    assert "this command's" in box.run("rerun", "ok").err  # it completed, so its own has gone


def test_a_stopped_hold_says_what_it_leaves_and_those_jobs_go_to_the_machine(box):
    hold = box.hold("--name", "exp")
    for name in ("first", "a", "unwanted", "b"):
        submit(box, name, *ON_EXP)
    box.run("stop", "unwanted")
    hold.until(lambda status: status["waiting_jobs"] == 2)
    assert "leaves 2 jobs not run" in box.run("stop", "exp").err
    box.run("wait", "a", "b", expect=75)
    for name in ("first", "a", "b"):
        finish(box, name, "echo $CUDA_VISIBLE_DEVICES")
    assert (hold.code, "rerun --unfinished" in hold.err) == (0, True)
    assert queued(box.run("rerun", "--unfinished", "--json")) == [("a", None), ("b", None)]
    box.run("wait", "a", "b")
    assert "0,1" in box.run("logs", "-f", "b").out.splitlines()


def test_a_job_for_a_hold_that_still_waits_runs_again_on_as_many_gpus(box):
    blocker = box.hold()
    box.run("start", "--name", "exp", "--count", "2", "--wait", "--settle", "0.1")
    for name in ("ran", "left"):
        submit(box, name, *ON_EXP, "--requeue" if name == "left" else "--no-requeue")
    blocker.kill()
    until(lambda: started(box) == ["ran"])
    box.run("stop", "exp")
    for name in ("ran", "left"):
        finish(box, name, "echo sees $CUDA_VISIBLE_DEVICES")
    box.run("wait", "ran", "left")
    box.run("rerun", "ran")
    assert box.run("logs", "-f", "ran", "left").out.count("sees 0,1\n") == 2


@pytest.mark.box(gpus=3)
def test_a_job_from_a_holds_shell_goes_back_to_the_mask_that_its_user_had_before(box):
    confined = {"CUDA_VISIBLE_DEVICES": "1,2"}
    box.hold("--name", "exp", "--gpus", "1", env=confined)
    script = 'eval "$("$@" env exp)"; "$@" run --detach --name j sh -c "$0"'
    job = "echo sees $CUDA_VISIBLE_DEVICES; exit 1"
    assert box.spawn("sh", "-c", script, job, *KEEP_GPU, env=confined).code == 0
    assert "sees 2\n" in box.run("logs", "-f", "j").out
    box.run("stop", "exp")
    box.run("rerun", "j")
    assert "sees 1\n" in box.run("logs", "-f", "j").out


@pytest.mark.box(gpus=3)
def test_a_requeued_job_in_the_foreground_leaves_its_holds_mask_too(box):
    confined = {"CUDA_VISIBLE_DEVICES": "1,2"}
    box.hold("--name", "exp", "--gpus", "1", env=confined)
    submit(box, "first", *ON_EXP)
    script = 'eval "$("$@" env exp)"; "$@" run --requeue --name j printenv CUDA_VISIBLE_DEVICES'
    run = box.spawn("sh", "-c", script, "sh", *KEEP_GPU, env=confined).says("j is queued")
    box.run("stop", "exp")
    until(lambda: run.out, 20, lambda: run.err)
    assert (run.code, run.out) == (0, "1\n")


def test_since_does_not_bound_a_job_that_is_named_in_full(box):
    store(box, days_ago=3, name="old", argv=["true"], folder="/", ended_at="2020-01-01T00:00:00Z")
    assert queued(box.run("rerun", "old", "--since", "1h", "--dry-run", "--json")) == [
        ("old", None)
    ]
    assert queued(box.run("rerun", "ol?", "--since", "1h", "--dry-run", "--json")) == []


def test_an_expiry_says_what_it_leaves(box):
    hold = box.hold("--name", "exp")
    for name in ("first", "a", "b"):
        submit(box, name, *ON_EXP)
    hold.until(lambda status: status["waiting_jobs"] == 2)
    box.run("extend", "exp", "0.1s")
    hold.reaches("draining")
    finish(box, "first")
    assert (hold.code, "2 waiting jobs" in hold.err) == (0, True)


def test_stop_all_leaves_waiting_jobs_to_be_had_again(box):
    box.hold("--name", "exp")
    for name in ("first", "a", "b"):
        submit(box, name, *ON_EXP)
    assert "2 jobs not run" in box.run("stop", "--all").err
    box.run("wait", "a", "b", expect=143)
    again = box.run("rerun", "--unfinished", "--dry-run", "--json")
    assert (queued(again), outcomes(box)["first"]) == ([("a", None), ("b", None)], "running")


@pytest.mark.parametrize("how", [["--detach"], []], ids=["detached", "in the foreground"])
def test_requeue_moves_a_job_to_the_machine_when_its_hold_ends(box, how):
    box.hold("--name", "exp", "--gpus", "0")
    submit(box, "first", *ON_EXP)
    box.start("run", *how, *ON_EXP, "--requeue", "--name", "j", "printenv", "CUDA_VISIBLE_DEVICES")
    until(lambda: "j" in box.holds())
    box.run("stop", "exp")
    until(lambda: outcomes(box).get("j") == "completed")
    assert (history(box)["j"]["hold"], outcomes(box)["first"]) == (None, "running")


def test_requeue_holds_for_a_hold_that_ends_during_the_submission(box):
    hold = box.hold("--name", "exp", "--gpus", "0")
    submit(box, "first", *ON_EXP)
    submitting = box.start("run", "--detach", *ON_EXP, "--requeue", "--name", "j", "true")
    until(lambda: list(box.folder.glob("keep-gpu/spool/*.waiting.*-j")))
    hold.send(signal.SIGTERM)
    assert submitting.code == 0, submitting.err
    box.run("wait", "j")


def test_a_hold_may_end_once_its_last_job_has(box):
    hold = box.hold("--name", "exp")
    for name in "abc":
        submit(box, name, *ON_EXP)
    assert "will end once" in box.run("stop", "exp", "--when-done").err
    for name in "abc":
        finish(box, name)
    assert (hold.code, box.run("wait", "a", "b", "c").code, started(box)) == (0, 0, list("abc"))
    idle = box.hold("--name", "idle")
    box.run("stop", "idle", "--when-done")
    assert idle.code == 0


@pytest.mark.box(gpus=0)
def test_what_cannot_be_run_again_says_why(box):
    store(box, name="lr3")
    assert "has no folder" in box.run("rerun", "lr3", expect=2).err
    assert "no job 'lr4'" in box.run("rerun", "lr4", expect=2).err
    assert "--failed" in box.run("rerun", expect=2).err
    assert "matches 'x*'" in box.run("wait", "x*", expect=2).err


def test_rerun_finds_the_whole_sweep_straight_after_its_holds_end(box):
    box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    submit_many(box, "true", [f"t{number}" for number in range(200)])
    box.run("stop", "exp")
    assert len(queued(box.run("rerun", "--unfinished", "--dry-run", "--json"))) == 200


def test_a_job_that_a_shutdown_reaches_before_its_runner_is_unfinished(box):
    submit(box, "j", script="kill -TERM $$")
    box.run("wait", "j", expect=143)
    assert queued(box.run("rerun", "--unfinished", "--dry-run", "--json")) == [("j", None)]


TRAIN = "echo $0 >> order; [ -e fixed ]"


def attempt(box, name, *options, code=1):
    box.run("run", "--detach", "--name", name, *options, "sh", "-c", TRAIN, "train")
    box.run("wait", name, expect=code)


def test_only_a_commands_latest_attempt_is_run_again_unless_it_is_named(box):
    attempt(box, "one")
    attempt(box, "two")
    (box.folder / "fixed").touch()
    attempt(box, "three", code=0)
    done = box.run("rerun", "--failed", "--unfinished", "--json")
    assert (queued(done), len(done.json["passed_over"])) == ([], 2)
    assert "one is passed over, as its command was submitted again as three" in done.err
    assert queued(box.run("rerun", "one", "--json")) == [("one", None)]


def test_repeats_that_were_queued_together_stay_separate_jobs(box):
    box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    for name in "ab":
        box.run("run", "--detach", "--name", name, *ON_EXP, "false")
    finish(box, "first")
    box.run("wait", "a", "b", expect=1)
    assert queued(box.run("rerun", "--failed", "--json")) == [("a", "exp"), ("b", "exp")]


def test_by_outcome_only_jobs_are_taken_that_can_run_as_they_did(box):
    box.run("run", "--name", "front", "false", expect=1)
    attempt(box, "bare")
    next(box.folder.glob("keep-gpu/environments/*-bare.json")).unlink()
    done = box.run("rerun", "--failed", "--json")
    assert (queued(done), [each["reason"] for each in done.json["passed_over"]]) == (
        [],
        ["it ran in the foreground", "its environment is no longer kept"],
    )


def test_calls_that_overlap_start_nothing_twice(box):
    box.hold("--name", "exp")
    names = [f"t{number}" for number in range(8)]
    submit_many(box, "echo $0 >> order; false", names)
    box.run("wait", "t*", expect=1)
    submit(box, "first", *ON_EXP)
    calls = [box.start("rerun", "--failed") for _ in range(3)]
    assert [call.code for call in calls] == [0, 0, 0]
    finish(box, "first")
    box.run("wait", "t*", expect=1)
    assert sorted(started(box)) == ["first", *sorted(2 * names)]


def test_a_lost_job_is_not_run_over_the_work_of_a_later_attempt(box):
    command = ["sh", "-c", "echo $0 >> order; [ -e fixed ] || sleep 170", "train"]
    box.run("run", "--detach", "--name", "old", *command)
    until(lambda: started(box) and outcomes(box)["old"] == "running")
    began = parse_time(history(box)["old"]["started_at"])
    until(lambda: kill(found := processes(box)) or not found)
    until(lambda: time.time() > began + 1)
    (box.folder / "fixed").touch()
    box.run("run", "--detach", "--name", "new", *command)
    box.run("wait", "new")
    assert queued(box.run("rerun", "--unfinished", "--json")) == []


def test_jobs_keep_their_order_after_the_clock_was_set_back(box):
    box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    (latest := box.folder / "keep-gpu/latest-id").unlink()
    latest.symlink_to(f"{time.time_ns() + 10**12:020d}-abcdef-ahead")
    submit_many(box, "echo $0 >> order", "abcdef")
    finish(box, "first")
    box.run("wait", *"abcdef")
    assert started(box) == ["first", *"abcdef"]
