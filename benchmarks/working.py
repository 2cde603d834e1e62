"""Working in a hold: a shell, a sweep and its history. Each figure comes with its limit."""

import itertools
import json
import re
import statistics
import sys
import time

from benchmarks.rig import cpu_seconds, machine, private_mib
from benchmarks.sharing import timed
from tests.support import KEEP_GPU
from tests.working.test_history import store

_TRAIN = "import torch; torch.empty(70 * 2**30, dtype=torch.uint8, device='cuda')"


def unmodified_jobs():
    with machine(1) as box:
        hold = box.hold("--vram", "70GiB", "--name", "exp", "--settle", "0.3")
        box.run("env", "exp")
        failures = 0
        for _ in range(10):
            hold.has_gpu("working")
            failures += 1 if box.spawn(sys.executable, "-c", _TRAIN).code else 0
    yield "70 GiB torch jobs that fail after `env` on a card held with 70 GiB, of 10", failures, 0


def next_trial():
    job = "import os, time; print(time.monotonic()); time.sleep(1); print(time.monotonic())"
    with machine(1) as box:
        box.hold("--vram", "70GiB", "--name", "exp")
        names = [f"t{number}" for number in range(12)]
        for name in names:
            box.run("run", "--hold", "exp", "--detach", "--name", name, sys.executable, "-c", job)
        box.run("wait", *names)
        logs = [box.run("logs", name).out for name in names]
    times = [list(map(float, re.findall(r"^[\d.]+$", log, re.MULTILINE))) for log in logs]
    gaps = [later[0] - earlier[1] for earlier, later in itertools.pairwise(times)]
    yield "One trial's end to the next one's start, worst of 11 (s)", max(gaps), 0.5


def queued_jobs():
    for where, options in [("a hold", ["--hold", "exp"]), ("the machine", [])]:
        with machine(2) as box:
            hold = box.hold("--name", "exp", "--target", "0")
            box.run("run", "--hold", "exp", "--detach", "sleep", "600")
            for _ in range(100):
                box.run("run", *options, "--detach", "true")
            waiting = [each["pid"] for each in box.holds().values() if each["phase"] == "queued"]
            assert len(waiting) == 100
            time.sleep(5)
            pids, seconds = [*waiting, hold.pid], 40
            before = sum(map(cpu_seconds, pids))
            time.sleep(seconds)
            percent = 100 * (sum(map(cpu_seconds, pids)) - before) / seconds
            yield f"100 jobs queued for {where}, with the hold (% of a core)", percent, 5
            yield "Private memory of each (MiB)", statistics.fmean(map(private_mib, waiting)), None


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


ALL = [unmodified_jobs, next_trial, queued_jobs, long_history]
