"""Working in a hold: the hand-over, and the history. Each figure comes with its limit."""

import json
import os
import statistics
import sys
import time

from benchmarks.holding import QUICKEST_JOB
from benchmarks.rig import cpu_percent, machine, seconds_until
from benchmarks.sharing import timed
from tests.support import GIB, KEEP_GPU
from tests.working.test_history import store

_TRAIN = "import torch; torch.empty(70 * 2**30, dtype=torch.uint8, device='cuda')"


def unmodified_jobs():
    with machine(1) as box:
        hold = box.hold("--vram", "70GiB", "--name", "exp")
        failures = 0
        for _ in range(10):
            hold.has_gpu("working")
            failures += 1 if box.spawn(sys.executable, "-c", _TRAIN).code else 0
    yield "70 GiB torch jobs that fail on a card held with 70 GiB, of 10", failures, 0


def _races_lost(box, hold, wrapper, races):
    lost = 0
    for race in range(races):
        seconds_until(lambda: box.use_of(hold.pid) and box.use_of(hold.pid)["bytes"] > 70 * GIB)
        time.sleep(0.001 * (race % 33))  # so that arrivals fall at different phases
        job = box.spawn(*wrapper, sys.executable, QUICKEST_JOB, 70 * GIB)
        assert job.code in (0, 3), job.err
        lost += 1 if job.code else 0
    return lost


def races():
    """The quickest job wants all the 70 GiB that are held. Only as a job can it be paused."""
    ways = [("under `run`", [*KEEP_GPU, "run", "--hold", "exp"], 500, 0), ("plain", [], 100, None)]
    for cores in (0, os.cpu_count()):
        with machine(1, call_costs=True) as box:
            hold = box.hold("--vram", "70GiB", "--name", "exp")
            for _ in range(cores):
                box.spawn("sh", "-c", "while :; do :; done")
            for way, wrapper, count, most in ways:
                label = f"Races lost by the quickest job, {way}, {cores} busy cores, of {count}"
                yield label, _races_lost(box, hold, wrapper, count), most


def idle_hold():
    with machine(1, call_costs=True) as box:
        hold = box.hold("--vram", "70GiB")
        time.sleep(3)
        cpu = statistics.median(cpu_percent(hold.pid, 6) for _ in range(3))
    yield "Host CPU of an idle hold, median of 3 (% of a core)", cpu, 0.6


def watchful():
    """While the work is on another GPU, and could come to this one at any moment."""
    with machine(2, call_costs=True) as box:
        hold = box.hold("--vram", "70GiB", "--gpus", "0,1", "--name", "exp")
        for way, wrapper in [
            ("a plain program", []),
            ("a job", [*KEEP_GPU, "run", "--hold", "exp"]),
        ]:
            work = box.spawn(*wrapper, *box.job_argv(duty=1)).says("started")
            time.sleep(6)
            cpu = sum(cpu_percent(each.pid, 6) for each in [hold, *[work] * bool(wrapper)])
            yield f"Host CPU for two GPUs, with {way} on one (% of a core)", cpu, None
            work.kill()


def taking_back():
    with machine(1, call_costs=True) as box:
        hold = box.hold("--vram", "70GiB", "--name", "exp")
        for way, wrapper in [("job", [*KEEP_GPU, "run", "--hold", "exp"]), ("plain program", [])]:
            delays = []
            for turn in range(20):
                work = box.spawn(*wrapper, *box.job_argv(gib=60, seconds=0.5 + 0.013 * turn))
                pid = work.says("started").out.split()[1].rstrip("}")
                seconds_until(lambda pid=int(pid): not box.use_of(pid))
                delays.append(seconds_until(lambda: box.used()[0] > 70 * GIB))
                assert work.code == 0, work.err + hold.err
            yield f"Held again after a {way}'s end, worst of 20 (s)", max(delays), 0.5


def long_history():
    with machine(0) as box:
        box.run("run", "--simulate", "2", "--count", "2", "true")
        (real,) = box.folder.glob("keep-gpu/history/*")
        record = json.loads(real.read_text())
        for number in range(4999):
            store(box, **record | {"name": f"t{number}"})
        for options in ([], ["--json"]):
            seconds = statistics.median(
                timed(box, *KEEP_GPU, "history", *options) for _ in range(5)
            )
            yield (
                f"`{' '.join(['history', *options])}` with 5,000 records, median of 5 (s)",
                seconds,
                1,
            )


ALL = [unmodified_jobs, races, idle_hold, watchful, taking_back, long_history]
