"""A hold ends, lets go of its claims and is recorded rightly, whatever stalls or runs short."""

import os
import resource
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

import keep_gpu
from tests.inside import inside
from tests.support import until

# The first GPU to be closed hangs there until the file `closed` exists.
HUNG_CLOSE = """
import itertools, os, time
from keep_gpu.gpus.nvidia.driver_engine import DriverEngine
close, calls = DriverEngine.close, itertools.count()
def hang(engine):
    if next(calls) == 0:
        os.write(2, b"hanging in close\\n")
        while not os.path.exists("closed"):
            time.sleep(0.02)
    close(engine)
DriverEngine.close = hang
"""

SLOW_FSYNC = """
import os, time
os.fsync = lambda descriptor: time.sleep(2)
"""


def start_with(box, fault, *arguments):
    """Start keep-gpu in a process that has run the Python code `fault` first."""
    program = f"{fault}\nimport keep_gpu.__main__\nkeep_gpu.__main__.main()"
    return box.spawn(sys.executable, "-c", program, *arguments)


def outcomes(box):
    return [each["outcome"] for each in box.run("history", "--json").json["history"]]


@contextmanager
def leaking_descriptors():
    """Gives a function that takes every descriptor that is left, until the block ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as leaked:

        def leak():
            with suppress(OSError):
                while True:
                    leaked.callback(os.close, os.open(os.devnull, os.O_RDONLY))

        yield leak


@inside
def test_a_program_that_runs_out_of_descriptors_still_releases_its_gpu(box):
    with leaking_descriptors() as leak, keep_gpu.CudaGPUController():
        until(lambda: outcomes(box) == ["running"])  # or writing that would free one afterwards
        leak()
    assert (box.used(), box.holds()) == ([0, 0], {})
    box.hold("--count", "2")


def test_a_gpu_that_hangs_in_close_keeps_no_claim_on_the_freed_one(box):
    hold = start_with(box, HUNG_CLOSE, "--name", "exp").reaches("holding")
    stop = box.start("stop", "exp")
    until(lambda: 0 in box.used())
    freed = box.used().index(0)
    box.run("run", "--gpus", freed, "--wait-timeout", "5s", "--settle", "0.1", "true")
    box.run("run", "--gpus", 1 - freed, "true", expect=75)
    hung = box.run("list-gpus", "--json").json["gpus"][1 - freed]
    assert [claim["hold"] for claim in hung["claims"]] == ["exp"]
    (box.folder / "closed").touch()
    assert (stop.code, hold.code, box.used()) == (0, 0, [0, 0])


@pytest.mark.parametrize(
    ("duration", "term"), [("3s", False), ("1h", True)], ids=["expiry", "term"]
)
def test_a_limits_file_that_stalls_during_extend_does_not_keep_the_hold(box, duration, term):
    limits = box.folder / "limits.toml"
    limits.touch()
    hold = box.hold("--name", "exp", "--for", duration, env={"KEEP_GPU_LIMITS": str(limits)})
    limits.unlink()
    os.mkfifo(limits)
    extend = box.start("extend", "exp", "1h")
    with ExitStack() as silent_writer:

        def is_being_read():
            with suppress(OSError):  # a FIFO opens in this way only once it has a reader
                return silent_writer.callback(
                    os.close, os.open(limits, os.O_WRONLY | os.O_NONBLOCK)
                )

        until(lambda: is_being_read() or not extend.alive)
        if term:
            hold.send(signal.SIGTERM)
        until(lambda: box.used() == [0, 0], 15, lambda: f"it still has its memory:\n{hold.err}")
        assert hold.code == 0
    assert extend.code != 0


def test_a_slow_disk_does_not_turn_an_expiry_into_a_loss(box):
    assert start_with(box, SLOW_FSYNC, "--gpus", "0", "--for", "0.5s").code == 0
    assert outcomes(box) == ["expired"]


@inside
def test_a_stalled_disk_does_not_hold_release_up_beyond_its_timeout(box):
    held, disk = keep_gpu.CudaGPUController(), threading.Event()
    os.fsync = lambda descriptor: disk.wait()
    held.keep()
    began = time.monotonic()
    assert (held.release(timeout=3), time.monotonic() - began < 20) == (True, True)
