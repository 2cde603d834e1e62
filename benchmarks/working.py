"""Working in a hold: a shell, and its history. Each figure comes with its limit."""

import json
import statistics
import sys

from benchmarks.rig import machine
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


ALL = [unmodified_jobs, long_history]
