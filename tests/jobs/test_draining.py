"""A hold that ends while it is lent keeps its claim for the job, and lends no more."""

import signal

import pytest

from keep_gpu import CudaGPUController, HoldEndedError, State
from tests.inside import inside
from tests.jobs.test_handover import gated, go
from tests.support import GIB, until

ENDINGS = {
    "stop": lambda box, hold: box.run("stop", "exp"),
    "stop-all": lambda box, hold: box.run("stop", "--all"),
    "term": lambda box, hold: hold.send(signal.SIGTERM),
    "hup": lambda box, hold: hold.send(signal.SIGHUP),
}


@pytest.fixture
def lent(box):
    hold = box.hold("--gpus", "0", "--name", "exp", "--for", "1h")
    return hold, box.start("run", "--hold", "exp", *gated("true")).says("waiting for go")


@inside
def test_a_controller_drains_at_expiry_and_cannot_be_kept_over_its_job(box):
    with CudaGPUController(name="exp") as held:
        box.start("run", "--hold", "exp", *gated("true")).says("waiting for go")
        held.extend("1ms")
        until(lambda: box.holds()["exp"]["phase"] == "draining")
        with pytest.raises(HoldEndedError):
            held.keep()
        assert held.status().held_bytes == GIB  # for the job that is yet to come
        go(box)
        until(lambda: held.status().state is State.RELEASED)


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_drains_whatever_ends_it(box, lent, ending):
    hold, run = lent
    ENDINGS[ending](box, hold)
    hold.reaches("draining")
    assert "1 of 2 GPUs is taken" in box.run("--count", "2", expect=75).err
    go(box)
    assert (run.code, hold.code, box.used()) == (0, 0, [0, 0])


def test_it_says_so_and_refuses_borrowers_and_more_time(box, lent):
    hold, _ = lent
    waiting = box.start("run", "--hold", "exp", "--wait", "touch", "ran").reaches("queued")
    box.run("stop", "exp")
    assert waiting.code == 75
    assert "exp was stopped by" in box.run("extend", "exp", "2h", expect=75).err
    assert "after jobs" in box.run("status").out
    listed = box.holds()["exp"]
    assert (listed["phase"], listed["state"], listed["expires_at"]) == ("draining", "running", None)
    go(box)
    assert (hold.code, (box.folder / "ran").exists()) == (0, False)


def test_a_second_signal_ends_it_at_once_and_the_job_keeps_the_gpu(box, lent):
    hold, run = lent
    hold.send(signal.SIGTERM).reaches("draining")
    assert hold.send(signal.SIGTERM).code == 0
    assert "1 of 2 GPUs is taken" in box.run("--count", "2", expect=75).err
    go(box)
    assert run.code == 0
    box.hold("--count", "2")
