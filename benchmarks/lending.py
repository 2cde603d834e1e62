"""What it costs a hold to lend: beside a large job, and with a long line. Each has its limit."""

import os
import select
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.rig import cpu_percent, machine
from tests.support import until

_THREADS = """
import threading, time
for _ in range(999):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
print("started", flush=True)
time.sleep(600)
"""

# A hold tells borrowers apart by their process, and forks are the cheapest of those. One joins the
# line for each byte from `join`, writes one to `served`, and leaves for a byte from `leave`.
_BORROWERS = """
import contextlib, gc, keep_gpu, os, sys
count, join, served, leave = map(int, sys.argv[1:])
hold = keep_gpu.attach("exp")
gc.freeze()
for _ in range(count):
    if os.fork() == 0:
        while os.read(join, 1):
            # A hold that is slow to answer the return has still to be measured.
            with contextlib.suppress(keep_gpu.KeepGPUError), hold.borrow():
                os.write(served, b"x")
                os.read(leave, 1)
        os._exit(0)
os.wait()
"""

_ROUNDS, _HANDOVERS = 5, 20


def process_cpu_seconds(pid):
    """With the time of threads that have ended, which `rig.cpu_seconds` cannot see."""
    return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives


def large_job():
    with machine(1) as box:
        hold = box.hold("--name", "exp")
        box.start("run", "--hold", "exp", sys.executable, "-c", _THREADS).says("started")
        time.sleep(2)
        percent = cpu_percent(hold.pid, 30)
    yield "A lender beside a job of 1,000 threads (% of a core)", percent, 1


def handover_ms(waiting):
    """The hold's CPU time, in rounds that each begin a little above `waiting` and end below."""
    longest = waiting + _HANDOVERS // 2
    # A pretend GPU, as gpusim has no room for so many processes.
    with machine(1) as box, ExitStack() as pipes:
        hold = box.hold("--name", "exp", "--simulate", "1", "--target", "0")
        join, served, leave = ends = [os.pipe() for _ in range(3)]
        for descriptor in (each for pipe in ends for each in pipe):
            pipes.callback(os.close, descriptor)
        theirs = [join[0], served[1], leave[0]]
        borrowers = box.spawn(
            sys.executable, "-c", _BORROWERS, 1 + longest, *theirs, pass_fds=theirs
        )

        def in_line():
            assert borrowers.alive, borrowers.err
            return len(until(lambda: hold.status)["waiting_pids"])

        def wait_for_the_next():
            assert select.select([served[0]], [], [], 120)[0], hold.err + borrowers.err
            os.read(served[0], 1)

        def fill_the_line():
            for length in range(in_line() + 1, longest + 1):
                os.write(join[1], b"x")
                until(lambda length=length: in_line() >= length)

        os.write(join[1], b"x")
        wait_for_the_next()
        rounds = []
        for _ in range(_ROUNDS):
            fill_the_line()
            time.sleep(1)
            before = process_cpu_seconds(hold.pid)
            for _ in range(_HANDOVERS):
                os.write(leave[1], b"x")
                wait_for_the_next()
            rounds.append(1000 * (process_cpu_seconds(hold.pid) - before) / _HANDOVERS)
    return statistics.median(rounds)


def long_line():
    costs = {waiting: handover_ms(waiting) for waiting in (50, 500)}
    for waiting, cost in costs.items():
        yield f"The hold's CPU time for a hand-over, with {waiting} in line (ms)", cost, None
    yield "With 500 in line, as a multiple of that with 50", costs[500] / costs[50], 2


ALL = [large_job, long_line]
