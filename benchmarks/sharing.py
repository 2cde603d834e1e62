"""How quickly holds list, queue and hand over. Each figure comes with its limit."""

import signal
import statistics
import sys
import time

from benchmarks.rig import cpu_percent, machine, seconds_until
from tests.support import GIB, KEEP_GPU


def timed(box, *argv):
    began = time.monotonic()
    assert box.spawn(*argv).popen.wait() == 0
    return time.monotonic() - began


def status():
    with machine(4) as box:
        holds = [box.hold("--gpus", n % 4, "--target", "0") for n in range(50)]
        assert len(box.holds()) == 50
        plain = statistics.median(timed(box, *KEEP_GPU, "status") for _ in range(5))
        for hold in holds[:20]:
            hold.send(signal.SIGSTOP)
        slowed = statistics.median(timed(box, *KEEP_GPU, "status") for _ in range(5))
    yield "`status` with 50 holds, median of 5 (s)", plain, 1
    yield "Its delay with 20 of them stopped (s)", slowed - plain, 1


def waiting():
    delays = []
    with machine(1) as box:
        for _ in range(5):
            job = box.job()
            waiter = box.start("--count", "1", "--wait", "--settle", "1").reaches("queued")
            job.kill()
            delays.append(seconds_until(lambda: box.used()[0] >= GIB) - 1)
            waiter.kill()
    yield "A waiter holds a freed GPU after the settle time, worst of 5 (s)", max(delays), 1


def running():
    with machine() as box:
        added = [timed(box, *KEEP_GPU, "run", "--", "true") - timed(box, "true") for _ in range(9)]
        run = box.start("run", "--", *box.job_argv(duty=0.5)).says("started")
        time.sleep(1)
        cpu = cpu_percent(run.pid, 10)
    yield (
        "Time that `run` adds to a job on a free GPU, median of 9 (s)",
        statistics.median(added),
        0.5,
    )
    yield "Host CPU of `run` during the job (% of a core)", cpu, 2


def handing_over():
    job = "import torch; torch.empty(70 * 2**30, dtype=torch.uint8, device='cuda')"
    with machine(1) as box:
        box.hold("--vram", "60GiB", "--name", "exp")
        waiting = ["--count", "1", "--wait", "--settle", "0.01", "--notify", "echo >> got_in"]
        box.start(*waiting).reaches("queued")
        runs = (box.start("run", "--hold", "exp", sys.executable, "-c", job) for _ in range(20))
        failures = sum(run.code != 0 for run in runs)
        intrusions = int((box.folder / "got_in").exists())
    yield "70 GiB torch jobs that fail on a card held with 60 GiB, of 20", failures, 0
    yield "Times that a rival waiter got in meanwhile", intrusions, 0


ALL = [status, waiting, running, handing_over]
