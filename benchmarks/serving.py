"""What `serve` costs, and how true and small its ledger is. Each figure comes with its limit."""

import functools
import http.client
import statistics
import sys
import threading
import time
from contextlib import closing, suppress

from benchmarks.rig import cpu_percent, machine, resident_mib, seconds_until
from keep_gpu.gpus.base import GPU
from tests.support import ALICE, BOB, KEEP_GPU
from tests.web import history
from tests.web.browser import chromium
from tests.web.served import Served

PAGES = 20

_SUBMIT = """import sys, keep_gpu
for number in range(int(sys.argv[1])):
    keep_gpu.submit(["python", "train.py", "--seed", str(number)], hold="on6", name=f"t{number}")
"""


def _write_year(box, job_seconds):
    listed = box.run("list-gpus", "--json").json["gpus"]
    gpus = [GPU(each["index"], each["uuid"], each["name"], each["total_bytes"]) for each in listed]
    history.write_busy_past(box.folder / "year.db", gpus, time.time(), 365, job_seconds)
    return box.folder / "year.db"


def _act_as_page(server):
    """Make an open page's requests until the server ends, without a browser's share of the CPU."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/api/events/brief")
        stream, history_due = connection.getresponse(), 0
        while stream.read1():
            if time.monotonic() >= history_due:
                history_due = time.monotonic() + 60
                server.get("/api/timeline?since=1d")
                server.get("/api/usage?since=1d&by=user")


def cost(waiting_jobs):
    """Every GPU is held, half of them have a job, and NVML's calls take their real CPU time."""
    with machine(8, call_costs=True) as box, chromium() as browser:
        server = Served(box, "--ledger", _write_year(box, 3600))
        for first in range(0, 8, 2):
            named = ("--name", f"on{first}", "--note", "a benchmark")
            box.hold("--gpus", f"{first},{first + 1}", "--for", "1h", *named)
            box.job(first, duty=0.6, seconds=900)
        if waiting_jobs:
            box.run("run", "--hold", "on6", "--detach", "sleep", "900")
            assert box.spawn(sys.executable, "-c", _SUBMIT, waiting_jobs).code == 0
            server.sees(lambda now: [line["length"] for line in now["lines"]] == [waiting_jobs])
        browser.open(server.public_url)
        for _ in range(PAGES - 1):
            threading.Thread(target=_act_as_page, args=(server,), daemon=True).start()
        time.sleep(5)
        cpu, delays = cpu_percent(server.process.pid, 60), []
        for attempt in range(10):
            time.sleep(0.17 * attempt)  # to meet the sampling at each point of its period
            job = box.spawn(*box.job_argv(1), user=BOB)  # its owner's would be in the hold's row
            seconds_until(lambda job=job: box.use_of(job.pid, 1))
            delays.append(seconds_until(lambda job=job: f"pid {job.pid}" in browser.text("#gpus")))
            job.kill()
        resident = resident_mib(server.process.pid)
    load = f"8 GPUs, {PAGES} pages and {waiting_jobs:,} waiting jobs"
    yield f"Host CPU of `serve`, {load} (% of a core)", cpu, 2
    yield "Its resident memory (MiB)", resident, 60
    yield "A process appears until the page shows it, worst of 10 (s)", max(delays), 2


def accuracy():
    """A minute of two users, against the times at which the script saw each thing happen."""
    with machine(3) as box:
        server = Served(box)
        began = time.monotonic()

        def at(second, action):
            time.sleep(max(0, began + second - time.monotonic()))
            return action(), time.monotonic()

        hold, held = at(0, lambda: box.hold("--gpus", "0,1", user=ALICE))
        outsider, entered = at(3, lambda: box.job(2, duty=0.5, user=BOB))
        wait = ("--gpus", "1", "--wait")
        waiter, queued = at(7, lambda: box.start(*wait, user=BOB).reaches("queued"))
        job, started = at(14, lambda: box.job(0, duty=0.9, user=ALICE))
        used = at(49, job.kill)[1] - started
        waited = at(53, waiter.kill)[1] - queued
        used_outside = at(56, outsider.kill)[1] - entered
        held = 2 * (at(60, hold.kill)[1] - held)
        server.sees_gpus("free", "free", "free")
        server.stop()
        report = box.run("usage", "--json", "--ledger", server.ledger).json
    rows = {int(row["user"]): row for row in report["usage"]}
    for label, recorded, true in [
        ("held", rows[ALICE]["held_seconds"], held),
        ("idle", rows[ALICE]["idle_seconds"], held - used),
        ("used", rows[ALICE]["used_seconds"], used),
        ("used without a hold", rows[BOB]["used_seconds"], used_outside),
        ("waited", rows[BOB]["waited_seconds"], waited),
    ]:
        yield f"Error of a scripted minute: {label} (%)", 100 * abs(recorded - true) / true, 5


def year():
    """Each of 8 GPUs changes hands about every hour, with a new hold each time."""
    with machine(8) as box:
        ledger = _write_year(box, 3600)
        yield "The ledger of a year of 8 busy GPUs (MB)", ledger.stat().st_size / 1e6, 50

        def timed(by):
            began = time.monotonic()
            assert box.spawn(*KEEP_GPU, "usage", "--ledger", ledger, "--by", by).popen.wait() == 0
            return time.monotonic() - began

        for by in ("user", "gpu"):
            seconds = statistics.median(timed(by) for _ in range(5))
            yield f"`usage --by {by}` over that year, median of 5 (s)", seconds, 1


ALL = [functools.partial(cost, 0), functools.partial(cost, 1000), accuracy, year]
