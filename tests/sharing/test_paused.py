"""No answer is not a fact: a process that is paused, and time that nobody saw, are unknown."""

import os
import signal
import socket
import time

import pytest

from tests.holding.test_teardown import HUNG_CLOSE, outcomes, start_with
from tests.jobs.test_handover import gated, go
from tests.sharing.test_holds import address
from tests.support import steadily, until

# The clock is as many seconds ahead as the file `clock` has bytes. Waits for an answer are cut
# into short ones, as they would not notice that their time is up.
MOVABLE_CLOCK = """
import os, selectors, time
monotonic, select = time.monotonic, selectors.PollSelector.select
time.monotonic = lambda: monotonic() + os.path.getsize("clock")
selectors.PollSelector.select = lambda self, timeout=None: select(
    self, timeout and min(timeout, 0.02)
)
"""


def pause(running):
    running.send(signal.SIGSTOP)
    os.waitpid(running.pid, os.WUNTRACED)


def resume(running):
    running.send(signal.SIGCONT)


def stay_alive(seconds, *processes):
    """Unlike `steadily` alone, it fails at once, and with their last words."""

    def alive():
        for each in processes:
            assert each.alive, f"it has ended with {each.code}:\n{each.out}{each.err}"
        return True

    steadily(alive, seconds)


def test_wait_goes_on_waiting_for_a_paused_hold(box):
    hold = box.hold("--gpus", "0", "--name", "exp")
    until(lambda: outcomes(box) == ["running"])
    pause(hold)
    waiting = box.start("wait", "exp")
    box.run("wait", "exp", "--timeout", "0.5", expect=75)
    stay_alive(0.5, waiting)
    resume(hold)
    assert (waiting.code, "exp has its GPUs" in waiting.err) == (0, True)


@pytest.mark.parametrize(
    "command", [["env", "exp"], ["run", "--hold", "exp", "true"]], ids=["env", "run"]
)
def test_a_paused_hold_is_said_not_to_answer(box, command):
    pause(box.hold("--gpus", "0", "--name", "exp"))
    assert "does not answer" in box.run(*command, expect=1).err


@pytest.mark.parametrize("hold", [[], ["--hold", "exp"]], ids=["own", "borrowed"])
def test_stop_all_spares_a_running_job_that_did_not_answer_at_first(box, hold):
    if hold:
        box.hold("--gpus", "0", "--name", "exp")
    run = box.start("run", *hold, "--gpus", "0", *gated("true")).says("waiting for go")
    # This one keeps `stop` busy after it has asked everybody, so that the job is back in time.
    slow = start_with(box, HUNG_CLOSE, "--gpus", "1").reaches("holding")
    pause(run)
    stop = box.start("stop", "--all")
    slow.says("hanging in close")
    resume(run)
    run.reaches("lent")
    (box.folder / "closed").touch()
    until(lambda: not stop.alive)
    go(box)
    assert run.code == 0, stop.err + run.err


@pytest.mark.box(gpus=1)
def test_a_paused_sharing_job_keeps_the_room_that_it_was_promised(box):
    share = ["run", "--share", "--vram", "50GiB", "--settle", "0.1"]
    first = box.start(*share, *gated("true")).says("waiting for go")
    pause(first)
    second = box.start(*share, "--wait", "true")
    second.reaches("queued")
    stay_alive(1, second)
    resume(first)
    go(box)
    assert (first.code, second.code) == (0, 0)


def test_jobs_in_line_outlast_a_long_pause_of_their_hold(box):
    clock = box.folder / "clock"
    clock.touch()
    hold = start_with(box, MOVABLE_CLOCK, "--gpus", "0", "--name", "exp").reaches("holding")
    first = box.start("run", "--hold", "exp", *gated("true")).says("waiting for go")
    line = [
        start_with(box, MOVABLE_CLOCK, "run", "--hold", "exp", "--wait", "true").reaches("queued")
        for _ in range(2)
    ]
    pause(hold)
    for minutes in range(1, 11):
        os.truncate(clock, 60 * minutes)
        stay_alive(0.1, *line)
    resume(hold)
    go(box)
    assert [each.code for each in (first, *line)] == [0, 0, 0]


def test_a_pause_is_not_idle_time(box):
    job = box.job(0)
    hold = box.hold("--gpus", "0", "--idle-timeout", "2s")
    pause(hold)
    stay_alive(2.5, job)
    resume(hold)
    stay_alive(1, hold)
    job.kill()
    assert (hold.code, outcomes(box)) == (0, ["idle"])


def test_the_time_between_two_checks_is_not_idle_time(box):
    job = box.job(0)
    hold = box.hold("--gpus", "0", "--target", "0", "--interval", "2", "--idle-timeout", "1s")
    stay_alive(2.5, hold)
    job.kill()
    assert (hold.code, outcomes(box)) == (0, ["idle"])


def test_a_paused_hold_that_takes_no_more_connections_is_still_there(box):
    hold = box.hold("--gpus", "0", "--name", "exp")
    until(lambda: outcomes(box) == ["running"])
    pause(hold)
    for _ in range(600):  # more than its backlog
        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            caller.connect_ex(address(box, f"hold/{os.getuid()}/exp"))
    assert "does not answer" in box.run("wait", "exp", "--timeout", "0.1", expect=75).err
    stop = box.start("stop", "--all")
    stay_alive(1.5, stop)
    resume(hold)
    assert (stop.code, hold.code) == (0, 0)


def test_slow_readings_do_not_keep_an_idle_hold_alive(box):
    hold = box.hold("--gpus", "0", "--idle-timeout", "2s")

    def stall_now_and_then():
        box.machine.fault("telemetry-hangs", on=time.monotonic() % 1 < 0.4)
        return not hold.alive

    until(stall_now_and_then, 30)
    assert "not used for 2 s" in hold.err
