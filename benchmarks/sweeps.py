"""A sweep of 1,000 jobs, beside pueue in the same run. Each figure comes with its limit."""

import functools
import itertools
import json
import os
import shutil
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.rig import SECOND, cpu_seconds, machine, proportional_mib, release_source
from benchmarks.sharing import timed
from tests.support import KEEP_GPU, until
from tests.working.test_history import store
from tests.working.trials import detached, processes

JOBS = 1000

_TRIAL = ["sh", "-c", "date +%s.%N >> times; sleep 1; date +%s.%N >> times"]
_SUBMIT = """
import statistics, sys, time, keep_gpu
def submit(number):
    began = time.monotonic()
    keep_gpu.submit(["true"], hold=sys.argv[2] or None, name=f"t{number}")
    return time.monotonic() - began
print(statistics.median(map(submit, range(int(sys.argv[1])))))
"""
_SUBMIT_SIZES = """
import keep_gpu
for number in range(1000):
    keep_gpu.submit(["true"], vram_to_keep=2**30 + number)
"""
_ADD = """
import statistics, subprocess, sys, time
def add(number):
    began = time.monotonic()
    subprocess.run(["pueue", "add", "true"], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began
print(statistics.median(map(add, range(int(sys.argv[1])))))
"""


def _median_ms(box, program, *arguments):
    done = box.spawn(sys.executable, "-c", program, *arguments)
    assert done.popen.wait() == 0, done.err
    return 1000 * float(done.out)


def _cpu_percent(pids, seconds=30):
    time.sleep(5)
    before = sum(map(cpu_seconds, pids))
    time.sleep(seconds)
    return 100 * (sum(map(cpu_seconds, pids)) - before) / seconds


def _gap_ms(box):
    """The median from one trial's end to the next one's start."""
    file = box.folder / "times"
    until(lambda: file.exists() and len(file.read_text().split()) == 24)
    times = list(map(float, file.read_text().split()))
    return 1000 * statistics.median(b - a for a, b in list(itertools.pairwise(times))[1::2])


@contextmanager
def _pueue():
    with machine(0) as box:
        box.env |= dict.fromkeys(["HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"], str(box.folder))
        daemon = box.spawn("pueued")  # it listens on a Unix socket in that folder
        until(lambda: box.spawn("pueue", "status").code == 0)
        yield box, daemon.pid


@functools.cache
def _pueues():
    if not shutil.which("pueued"):
        sys.exit("this part needs pueue on the PATH; conda-forge has it")
    with _pueue() as (box, pid):
        box.spawn("pueue", "add", "sleep 900").popen.wait()
        figures = {"add": _median_ms(box, _ADD, JOBS), "cpu": _cpu_percent([pid])}
        figures["memory"] = proportional_mib(pid)
    with _pueue() as (box, _):
        for _ in range(12):
            box.spawn("pueue", "add", "--escape", "--", *_TRIAL).popen.wait()
        return figures | {"gap": _gap_ms(box)}


def waiting_jobs():
    pueue = _pueues()
    yield f"pueue: `add`, median of {JOBS:,} (ms)", pueue["add"], None
    yield "pueue: memory with those waiting (MiB)", pueue["memory"], None
    yield "pueue: CPU meanwhile (% of a core)", pueue["cpu"], None
    for where, hold in [("a hold", "exp"), ("the machine", "")]:
        with machine(2) as box:
            box.hold("--name", "exp", "--target", "0")
            box.run("run", "--hold", "exp", "--detach", "sleep", "900")
            each = _median_ms(box, _SUBMIT, JOBS, hold)
            yield f"For {where}: `submit`, median of {JOBS:,} (ms)", each, 2 * pueue["add"]
            assert sum(each["phase"] == "queued" for each in box.holds().values()) == JOBS
            pids = detached(box, "dispatcher") + detached(box, "t0")
            yield "CPU of the dispatcher and the first runner (% of a core)", _cpu_percent(pids), 1
            yield "Their memory (MiB)", sum(map(proportional_mib, pids)), 60
            for command in (["status"], ["status", "--json"]):
                seconds = statistics.median(timed(box, *KEEP_GPU, *command) for _ in range(5))
                yield f"`{' '.join(command)}`, median of 5 (s)", seconds, 0.5


def submitting_from_a_shell():
    medians = []
    for env in ({"PYTHONPATH": str(release_source(SECOND))}, {}):
        with machine(1) as box:
            box.env |= env
            box.hold("--name", "exp", "--target", "0")
            submit = [*KEEP_GPU, "run", "--hold", "exp", "--detach", "sleep", "900"]
            medians.append(1000 * statistics.median(timed(box, *submit) for _ in range(21)))
    yield f"`run --detach` in {SECOND}, median of 21 (ms)", medians[0], None
    yield "`run --detach` (ms)", medians[1], medians[0] / 2


def next_trial():
    yield (
        "pueue: one trial's end to the next one's start, median of 11 (ms)",
        _pueues()["gap"],
        None,
    )
    with machine(1) as box:
        box.hold("--vram", "70GiB", "--name", "exp")
        for _ in range(12):
            box.run("run", "--hold", "exp", "--detach", *_TRIAL)
        yield "The same on a hold (ms)", _gap_ms(box), _pueues()["gap"]


def waiting_for_many():
    with machine(1) as box:
        box.hold("--name", "exp", "--target", "0")
        box.run("run", "--hold", "exp", "--detach", "sleep", "900")
        _median_ms(box, _SUBMIT, 200, "exp")
        names = [f"t{number}" for number in range(200)]
        box.run("stop", *names)
        began = time.monotonic()
        box.run("wait", *names, expect=143)
        yield "`wait` for 200 names that have ended (s)", time.monotonic() - began, 1


def _cpu_seconds_of(box, *argv):
    """Its own and the dispatcher's. The clock would also count the disk's waits."""
    (dispatcher,) = detached(box, "dispatcher")
    before = _ticks_seconds(dispatcher)
    _, status, usage = os.wait4(box.spawn(*argv).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime + _ticks_seconds(dispatcher) - before


def _ticks_seconds(pid):
    """With its threads that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def growth():
    costs = {}
    for jobs in (JOBS, 10 * JOBS):
        with machine(1) as box:
            box.hold("--name", "exp", "--target", "0")
            box.run("run", "--hold", "exp", "--detach", "sleep", "3000")
            for command, argv in {
                "submit": [sys.executable, "-c", _SUBMIT, jobs, "exp"],
                "stop 't*'": [*KEEP_GPU, "stop", "t*"],
                "rerun 't*'": [*KEEP_GPU, "rerun", "t*"],
            }.items():
                cost = 1000 * _cpu_seconds_of(box, *argv) / jobs
                most = 1.5 * costs[command] if command in costs else None
                costs[command] = cost
                yield f"`{command}`, CPU for each of {jobs:,} jobs (ms)", cost, most


def long_history():
    with machine(0) as box:
        box.run("run", "--simulate", "1", "--detach", "--name", "oldest", "true")
        box.run("wait", "oldest")
        (real,) = box.folder.glob("keep-gpu/history/*")
        record = json.loads(real.read_text())
        for number in range(99_999):
            store(box, **record | {"name": f"t{number}"})
        for command in (["history", "-n", "20"], ["wait", "oldest"], ["logs", "oldest"]):
            seconds = statistics.median(timed(box, *KEEP_GPU, *command) for _ in range(5))
            yield f"`{' '.join(command)}` with 100,000 records, median of 5 (s)", seconds, 1


def many_sizes():
    with machine(1) as box:
        box.hold("--target", "0")
        assert box.spawn(sys.executable, "-c", _SUBMIT_SIZES).popen.wait() == 0
        pids = [pid for pid, argv in processes(box).items() if "keep_gpu.system.spawn" in argv]
        yield "Memory for 1,000 jobs of as many sizes (MiB)", sum(map(proportional_mib, pids)), 60


ALL = [
    growth,
    long_history,
    many_sizes,
    waiting_jobs,
    submitting_from_a_shell,
    next_trial,
    waiting_for_many,
]
