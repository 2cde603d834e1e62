"""Nothing that stalls may block a hold, or keep a command from hearing a signal."""

import contextlib
import os
import signal
import sys

import pytest

from tests.support import GIB, KEEP_GPU, until
from tests.terminal import Terminal

ENDINGS = {
    "expiry": lambda box, hold: box.run("extend", "exp", "1ms"),
    "stop": lambda box, hold: box.run("stop", "exp"),
    "term": lambda box, hold: hold.send(signal.SIGTERM),
}


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(4096))
    os.set_blocking(writing, True)
    yield writing
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("output", ["pipe", "terminal"])
def test_stalled_output_does_not_block_a_hold(box, full_pipe, output, ending):
    if output == "pipe":
        hold = box.hold("--name", "exp", stderr=full_pipe)
    else:
        hold = Terminal(box, *KEEP_GPU, "--name", "exp").shows("FILLER").type("\x13").process
    job = box.job(0, duty=1)  # each change of state is a line to write
    hold.has_gpu("yielded")
    job.kill()
    ENDINGS[ending](box, hold.reaches("holding"))
    assert (hold.code, box.used()) == (0, [0, 0])


def test_a_programs_stalled_log_handler_does_not_block_its_hold(box):
    program = """
import logging, threading, keep_gpu
handler = logging.Handler()
handler.handle = lambda record: threading.Event().wait()
logging.basicConfig(level=logging.DEBUG, handlers=[handler])
with keep_gpu.CudaGPUController() as held:
    with held.released():
        pass
print(held.status().state)"""
    done = box.spawn(sys.executable, "-c", program)
    assert (done.code, done.out) == (0, "released\n")


@pytest.mark.parametrize(
    ("command", "code"),
    [([], 0), (["service", "run"], 0), (["start"], 143), (["run", "true"], 143)],
)
def test_a_config_that_never_ends_does_not_block_signals(box, command, code):
    os.mkfifo(box.folder / "fifo")
    waiting = box.start(*command, env={"KEEP_GPU_CONFIG": "fifo"})
    with open(box.folder / "fifo", "w"):  # returns once the command is reading
        assert waiting.send(signal.SIGTERM).code == code


@pytest.mark.parametrize("job_ends", [False, True])
def test_one_signal_ends_a_run_whose_report_nobody_reads(box, job_ends):
    os.mkfifo(box.folder / "fifo")
    hold = box.hold("--gpus", "0", "--name", "exp")
    script = "echo started" if job_ends else "echo started; exec sleep 170"
    run = box.start("run", "--hold", "exp", "--report", "fifo", "sh", "-c", script).says("started")
    if job_ends:
        hold.has_gpu("working")
    assert run.send(signal.SIGTERM).code in ([0, 143] if job_ends else [143])
    assert hold.has_gpu("working").status["gpus"][0]["held_bytes"] == GIB


def test_stalled_output_does_not_cost_a_borrower_its_turn(box, full_pipe):
    hold = box.hold("--gpus", "0", "--name", "exp")
    first = box.start("run", "--hold", "exp", "sleep", "170")
    hold.reaches("lent")
    box.start("run", "--hold", "exp", "--wait", "touch", "ran", stderr=full_pipe).reaches("queued")
    first.send(signal.SIGTERM)
    until((box.folder / "ran").exists)


@pytest.mark.parametrize(("options", "code"), [(["--wait"], 143), (["--wait-timeout", "3s"], 75)])
def test_a_stopped_lender_blocks_neither_signals_nor_the_timeout(box, options, code):
    hold = box.hold("--gpus", "0", "--name", "exp")
    box.start("run", "--hold", "exp", "sleep", "170")
    hold.reaches("lent")
    waiting = box.start("run", "--hold", "exp", *options, "true").reaches("queued")
    hold.send(signal.SIGSTOP)
    if code == 143:
        waiting.send(signal.SIGTERM)
    until(lambda: not waiting.alive, timeout=20)  # the lender is given up on only after 30 s
    assert waiting.code == code
