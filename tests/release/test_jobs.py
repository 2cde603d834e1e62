"""Holds, running jobs and waiting jobs of the second release, beside the present code."""

import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

import keep_gpu
from tests.release.source import SECOND, release_source
from tests.support import GIB, KEEP_GPU, holds_about, until

# It notes its start, and exits with the code that `finish` gives it.
TRIAL = """echo "$0 on $CUDA_VISIBLE_DEVICES"; echo $0 >> order
until [ -s $0 ]; do sleep 0.05; done; exit $(cat $0)"""
BORROWER = """
import keep_gpu, sys
hold = keep_gpu.attach("exp")
with hold.borrow(count=1) as gpus:
    print("borrowed", gpus, flush=True)
    sys.stdin.read(1)
print("returned", flush=True)
sys.stdin.read()  # so that it is not its exit that ends the loan
"""


def job(name, *options):
    return ["run", "--name", name, *options, "sh", "-c", TRIAL, name]


def finish(box, name, code=0):
    (box.folder / name).write_text(str(code))


def started(box, count):
    """The jobs that have started, once there are this many."""
    (order := box.folder / "order").touch()
    until(lambda: len(order.read_text().split()) >= count, what=order.read_text)
    return order.read_text().split()


def test_a_mixed_sweep_is_served_in_order_and_steered_across_versions(box, versions):
    own, other = versions
    hold = box.hold("--name", "exp", "--vram", "70GiB", env=own)
    for name, env in zip("abcd", [other, own, other, own], strict=True):
        submitted = box.run(*job(name, "--hold", "exp", "--count", "1", "--detach"), env=env)
        assert submitted.out == f"{name}\n"
        started(box, 1)  # so that the second cannot note its start before the first
    for env in versions:
        listed = box.holds(env=env)
        assert [listed[name]["queue_position"] for name in "abcd"] == [None, None, 1, 2]
        assert [listed[name]["borrows_from"] for name in "abcd"] == ["exp"] * 4
        assert [listed[name]["gpus"][0]["index"] for name in "ab"] == [0, 1]
        assert listed["exp"]["waiting_pids"] == [listed[name]["pid"] for name in "cd"]

    # Each job is steered by the version that did not start it.
    following = box.start("logs", "-f", "a", env=own).says("a on 0")
    waiting = box.start("wait", "a", env=own)
    box.run("stop", "d", env=other)
    finish(box, "a", 7)
    assert (waiting.code, following.code, started(box, 3)) == (7, 0, list("abc"))
    # Of the jobs in a spool, older releases see only the first.
    box.run(*job("e", "--hold", "exp", "--count", "1", "--detach"), env=other)
    box.run(*job("f", "--hold", "exp", "--count", "1", "--detach"), env=own)
    box.run("stop", "b", "--reason", "diverged", env=other)
    assert started(box, 4) == list("abce")
    finish(box, "f")
    finish(box, "e")
    ended = box.run("wait", "b", "d", "f", "--json", env=other, expect=143).json["results"]
    assert [each["outcome"] for each in ended] == ["cancelled", "cancelled", "completed"]
    assert ("diverged" in ended[0]["reason"], ended[1]["started_at"]) == (True, None)
    finish(box, "c")
    hold.reaches("holding")
    until(lambda: all(holds_about(used, 70 * GIB) for used in box.used()))


def test_a_hold_drains_for_the_other_versions_jobs(box, versions):
    own, other = versions
    hold = box.hold("--gpus", "0", "--name", "exp", env=own)
    running = box.start(*job("a", "--hold", "exp"), env=other).says("a on 0")
    waiting = box.start(*job("b", "--hold", "exp", "--wait"), env=other).reaches("queued")
    (draining,) = box.run("stop", "exp", "--json", env=other).json["draining"]
    assert (draining["phase"], waiting.code, hold.alive) == ("draining", 75, True)
    finish(box, "a")
    assert (running.code, hold.code, started(box, 1)) == (0, 0, ["a"])


def test_a_hold_makes_room_for_python_and_for_env(box, versions):
    own, other = versions
    hold = box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB", env=own)
    notebook = box.spawn(sys.executable, "-c", BORROWER, env=other, stdin=PIPE, bufsize=0)
    with notebook.popen.stdin as keyboard:
        notebook.says("borrowed [1]")
        assert box.used()[1] < GIB
        keyboard.write(b"\n")
        notebook.says("returned")
        assert holds_about(box.used()[1], 70 * GIB)
    assert notebook.code == 0

    exports = box.run("env", "exp", "--format", "sh", env=other).out
    script = f'{exports}\necho "in $KEEP_GPU_HOLD"; exec "$@"'
    box.spawn("sh", "-c", script, "sh", *box.job_argv()).says("in exp")
    hold.has_gpu("yielded", 1)


def test_a_job_queues_the_next_one_with_the_other_version(box, versions):
    """Taken for a part of the first job, the second would be ended with it, or wait for itself."""
    own, other = versions
    box.hold("--gpus", "0", "--name", "exp", env=own)
    submit = ["env", f"PYTHONPATH={other['PYTHONPATH']}", *KEEP_GPU]
    box.run("run", "--hold", "exp", *submit, *job("a", "--hold", "exp", "--detach"), env=own)
    finish(box, "a", 7)
    box.run("wait", "a", "--timeout", "60", expect=7)


def test_a_loan_lasts_while_the_job_of_a_killed_run_does(box, versions):
    own, other = versions
    hold = box.hold("--gpus", "0", "--name", "exp", env=own)
    # Without a parent or an environment, only the mark among its limits tells whose it is.
    script = "kill -KILL $PPID; echo $$; exec sleep 170"
    run = box.start("run", "--hold", "exp", "env", "-i", "/bin/sh", "-c", script, env=other)
    pid = int(until(lambda: run.out))
    try:
        assert run.code == -signal.SIGKILL
        box.run("run", "--hold", "exp", "true", env=other, expect=75)
    finally:
        os.kill(pid, signal.SIGKILL)  # the box would not find it
    hold.has_gpu("working")


@pytest.fixture
def upgradable(box, installed):
    """The `env` of the second release, and a function that replaces its files with ours."""
    (site := box.folder / "site").mkdir()
    (package := site / "keep_gpu").symlink_to(release_source(SECOND) / "keep_gpu")

    def upgrade():
        (site / "new").symlink_to(Path(keep_gpu.__file__).parent)
        (site / "new").replace(package)

    return {"PYTHONPATH": ":".join(filter(None, [str(site), box.env.get("PYTHONPATH")]))}, upgrade


def test_a_killed_runs_standby_starts_from_the_upgrade_and_keeps_the_claim(box, upgradable):
    env, upgrade = upgradable
    run = box.start(*job("a", "--gpus", "0", "--note", "why"), env=env).says("a on 0")
    upgrade()
    os.kill(run.pid, signal.SIGKILL)
    assert run.code == -signal.SIGKILL
    kept = until(lambda: box.holds().get("a"))
    assert (kept["pid"] != run.pid, kept["state"], kept["note"]) == (True, "running", "why")
    assert [gpu["index"] for gpu in kept["gpus"]] == [0]
    box.run("run", "--gpus", "0", "true", expect=75)
    finish(box, "a")
    until(lambda: not box.holds())


def test_a_sweep_goes_on_when_the_files_beneath_it_are_upgraded(box, upgradable):
    """A job that waits imports its telemetry only when its turn comes."""
    env, upgrade = upgradable
    hold = box.hold("--gpus", "0", "--name", "exp", env=env)
    first = box.start(*job("a", "--hold", "exp"), env=env).says("a on 0")
    second = box.start(*job("b", "--hold", "exp", "--wait"), env=env).reaches("queued")
    upgrade()
    finish(box, "a")
    finish(box, "b", 7)
    assert (first.code, second.code) == (0, 7), first.err + second.err
    assert hold.has_gpu("working").send(signal.SIGTERM).code == 0
