"""Jobs side by side on a hold, in the background and in order."""

import json
import os
import signal
import stat
import sys

import pytest

from tests.support import ALICE, BOB, GIB, KEEP_GPU, holds_about, steadily, until
from tests.terminal import Terminal
from tests.working.trials import OUT_OF_MEMORY, TRIAL, finish, history, started, submit


@pytest.mark.long
def test_twelve_trials_run_two_at_a_time_and_in_order_and_each_is_right_in_the_history(box):
    hold = box.hold("--name", "exp", "--vram", "70GiB")
    names = [f"t{number}" for number in range(12)]
    for name in names:
        assert submit(box, name, "--hold", "exp", "--count", "1").out == f"{name}\n"
    listed = box.holds()
    assert [listed[name]["queue_position"] for name in names] == [None, None, *range(1, 11)]
    assert [listed[name]["gpus"][0]["index"] for name in names[:2]] == [0, 1]

    box.run("stop", "t7")
    names.remove("t7")
    for place, name in enumerate(names):
        until(lambda place=place: len(started(box)) >= min(place + 2, len(names)))
        assert started(box) == names[: place + 2]
        if name == "t5":
            os.kill(box.holds()[name]["pid"], signal.SIGKILL)
        finish(box, name, OUT_OF_MEMORY if name == "t3" else "true")
    box.run("wait", "t10", "t11")
    assert [holds_about(used, 70 * GIB) for used in box.used()] == [True, True]

    records = history(box)
    assert list(records) == [*(f"t{number}" for number in reversed(range(12))), "exp"]
    outcomes = {name: each["outcome"] for name, each in records.items()}
    odd = {"t3": "oom", "t5": "lost", "t7": "cancelled", "exp": "running"}
    assert outcomes == dict.fromkeys(records, "completed") | odd
    assert [gpu["shortfall_bytes"] for gpu in records["t3"]["report"]["gpus"].values()] == [4 * GIB]
    assert "out of memory, 4 GiB short" in box.run("history", "t3").out
    codes = {name: box.start("wait", name).code for name in ("t0", "t3", "t5", "t7")}
    assert codes == {"t0": 0, "t3": 1, "t5": 1, "t7": 143}
    box.run("wait", "t0", "t7", "t3", expect=143)
    assert hold.alive


def test_cards_that_are_not_lent_stay_held_and_a_job_may_name_its_own(box):
    hold = box.hold("--name", "exp")
    submit(box, "a", "--hold", "exp", "--gpus", "1", "--note", "second card")
    assert [gpu["state"] for gpu in hold.status["gpus"]] == ["working", "yielded"]
    assert box.holds()["a"]["note"] == "second card"
    box.run("run", "--gpus", "1", "true", env={"KEEP_GPU_HOLD": "exp"}, expect=75)
    box.run("run", "--count", "1", "true", env={"KEEP_GPU_HOLD": "exp"})
    assert "has 2 for it" in box.run("run", "--hold", "exp", "--count", "3", "true", expect=75).err
    assert "own settings" in box.run("run", "--hold", "exp", "--vram", "1G", "true", expect=2).err


def test_a_config_for_the_hold_does_not_narrow_or_rename_its_jobs(box):
    env = {"KEEP_GPU_NAME": "exp", "KEEP_GPU_COUNT": "2"}
    box.hold(env=env)
    done = box.run(
        "run", "--hold", "exp", "--report", "-", "true", env=env | {"KEEP_GPU_COUNT": "1"}
    )
    assert (list(done.json["gpus"]), done.json["command"]) == (["0", "1"], "true")


def test_a_draining_hold_lets_its_idle_cards_go_and_its_queued_jobs_say_why(box):
    hold = box.hold("--name", "exp", "--for", "10m")
    assert "exp ends in" in submit(box, "first", "--hold", "exp", "--gpus", "0", "--no-requeue").err
    submit(box, "second", "--hold", "exp", "--gpus", "0")
    box.run("stop", "exp")
    box.run("wait", "second", expect=75)
    record = history(box)["second"]
    assert (record["started_at"], "its hold exp was stopped" in record["reason"]) == (None, True)
    box.hold("--gpus", "1", "--wait", "--settle", "0.1")
    finish(box, "first")
    assert hold.code == 0


def test_jobs_line_up_on_a_hold_that_is_itself_still_waiting(box):
    blocker = box.hold()
    box.run("start", "--name", "exp", "--count", "1", "--wait", "--settle", "0.1")
    for name in "abc":
        finish(box, name)
        submit(box, name, "--hold", "exp")
    box.run("wait", "exp", "--timeout", "0.1", expect=75)
    blocker.kill()
    box.run("wait", "exp", "a", "b", "c")
    assert started(box) == list("abc")


def test_a_detached_job_keeps_its_surroundings_survives_logout_and_logs_privately(box):
    (box.folder / "work").mkdir()
    job = (
        'until [ -e ../go ]; do sleep 0.02; done; echo "$PWD $WORD $PYTHONPATH"; printf "\\377" >&2'
    )
    script = 'cd work; "$@"; echo submitted; sleep 170'
    argv = [*KEEP_GPU, "run", "--detach", "--name", "late", "sh", "-c", job]
    terminal = Terminal(box, "sh", "-c", script, "sh", *argv, env={"WORD": "secret-word"})
    terminal.shows("submitted").hang_up()
    following = box.start("logs", "-f", "late")
    (box.folder / "go").touch()
    assert following.code == 0
    first, second = following.out.splitlines()[:2]
    assert (first, second) == (f"{box.folder}/work secret-word {box.env['PYTHONPATH']}", "\ufffd")
    assert stat.S_IMODE(os.stat(history(box)["late"]["log"]).st_mode) == 0o600
    stored = [path.read_text() for path in box.folder.glob("keep-gpu/history/*")]
    assert ["secret-word" in text for text in stored] == [False]


def test_what_cannot_be_submitted_is_refused_with_its_own_code(box):
    box.hold("--name", "exp")
    submit(box, "a", "--hold", "exp")
    assert "named 'a'" in submit(box, "a", "--hold", "exp", expect=2).err
    assert "not found" in box.run("run", "--detach", "no-such-program", expect=127).err
    assert "already lent" in submit(box, "b", "--hold", "exp", "--no-wait", expect=75).err
    box.run("run", "--hold", "exp", "true", expect=75)
    box.run("--count", "1", expect=75)
    assert {name: each["outcome"] for name, each in history(box).items()} == dict.fromkeys(
        ["a", "exp"], "running"
    )
    for kept in ("logs", "environments", "spool"):
        assert len(list(box.folder.glob(f"keep-gpu/{kept}/*"))) == 1


@pytest.mark.box(gpus=1)
def test_users_take_turns(box, two_users):
    (box.folder / "order").touch()
    (box.folder / "order").chmod(0o666)
    for name, user in [("a1", ALICE), ("a2", ALICE), ("a3", ALICE), ("b1", BOB), ("b2", BOB)]:
        submit(box, name, "--settle", "0.1", user=user)
    for name in ("a1", "a2", "a3", "b1", "b2"):
        finish(box, name)
    until(lambda: len(started(box)) == 5)
    assert started(box) == ["a1", "b1", "a2", "b2", "a3"]


@pytest.mark.box(gpus=1)
@pytest.mark.parametrize("fault", [None, "host-pids"])
def test_sharing_jobs_are_packed_by_what_they_were_promised(box, fault):
    if fault:
        box.machine.fault(fault)
    options = ["run", "--wait", "--share", "--vram", "32GiB", "--settle", "0.1", "sh", "-c", TRIAL]
    runs = {name: box.start(*options, name) for name in "abc"}
    until(lambda: len(started(box)) == 2)
    first, second = started(box)
    (last,) = runs.keys() - {first, second}
    finish(box, first, "exec " + " ".join(map(str, box.job_argv(gib=32))))
    runs[first].says("started")
    steadily(lambda: (runs[last].status or {}).get("phase") == "queued")
    finish(box, second)
    finish(box, last, "exec " + " ".join(map(str, box.job_argv(gib=32, seconds=0))))
    assert (runs[second].code, runs[last].code) == (0, 0)


@pytest.mark.parametrize("hold", [[], ["--hold", "exp"]], ids=["own", "borrowed"])
def test_a_claim_lasts_as_long_as_the_job_even_if_run_is_killed_at_once(box, hold):
    lender = hold and box.hold("--gpus", "0", "--name", "exp")
    script = "kill -KILL $PPID; echo $$; exec sleep 170"
    run = box.start(
        "run", *hold, "--gpus", "0", "--name", "j", "env", "-i", "/bin/sh", "-c", script
    )
    pid = int(until(lambda: run.out))
    try:
        assert run.code == -signal.SIGKILL
        assert "1 of 2 GPUs is taken" in box.run("--count", "2", expect=75).err
        name = "exp" if hold else "j"
        until(lambda: f"sleep (pid {pid})" in json.dumps(box.holds().get(name)))
        assert (box.used()[0] > GIB) == bool(hold)  # kept for what the job may yet start
    finally:
        os.kill(pid, signal.SIGKILL)
    if lender:
        lender.has_gpu("working")
    else:
        until(lambda: not box.holds())


@pytest.mark.parametrize("fault", [None, "host-pids", "no-processes"])
def test_a_lent_card_does_not_stay_empty_between_the_jobs_gpu_processes(box, fault):
    if fault:
        box.machine.fault(fault)
    hold = box.hold("--gpus", "0", "--name", "exp")
    each = " ".join(map(str, box.job_argv()))
    script = f"{each} & until [ -e go ]; do sleep 0.02; done; kill $!; {TRIAL}"
    box.start("run", "--hold", "exp", "sh", "-c", script, "next").says("started")
    until(lambda: box.use_of(hold.pid) is None)
    (box.folder / "go").touch()
    until(lambda: [each["pid"] for each in box.gpu(0)["processes"]] == [hold.pid])
    finish(box, "next", f"exec {each}")
    until(lambda: box.used()[0] > GIB and box.use_of(hold.pid) is None)


def test_a_hold_that_has_lost_a_gpu_does_not_silently_give_fewer(box):
    hold = box.hold("--name", "exp")
    box.machine.fault("lost", 1)
    hold.has_gpu("failed", 1)
    refused = box.run("run", "--hold", "exp", "--wait", "true", expect=75)
    assert "having lost 1" in refused.err
    box.run("run", "--hold", "exp", "--count", "1", sys.executable, "-V")


def test_a_job_can_queue_the_next_one_on_its_own_hold(box):
    box.hold("--name", "exp")
    follow_up = [*KEEP_GPU, "run", "--hold", "exp", "--detach", "--name", "second", "true"]
    assert "left" not in box.run("run", "--hold", "exp", *follow_up).err
    box.run("wait", "second")


def test_a_python_jobs_lines_reach_its_log_at_once(box):
    program = "import time; print('epoch 1'); time.sleep(170)"
    box.run("run", "--detach", "--name", "train", sys.executable, "-c", program)
    box.start("logs", "-f", "train").says("epoch 1")


def test_wait_stays_with_a_job_whose_run_was_killed(box):
    submit(box, "job")
    before = until(lambda: started(box) and box.holds()["job"]["pid"])
    os.kill(before, signal.SIGKILL)
    until(lambda: box.holds().get("job", {}).get("pid") not in (before, None))
    box.run("wait", "job", "--timeout", "0.3", expect=75)
    finish(box, "job")
    assert "lost" in box.run("wait", "job", expect=1).err
