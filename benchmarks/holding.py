"""What a hold costs, and how it behaves. Each function returns figures by label."""

import json
import signal
import statistics
import sys
import time
from pathlib import Path

from benchmarks.rig import cpu_percent, machine, resident_mib, samples, seconds_until
from tests.support import GIB, MIB

START = "Start to memory held (s)"
RESIDENT = "Resident memory (MiB)"
CPU = "Host CPU while working (% of a core per GPU)"
INTERRUPT = "Ctrl-C to memory freed (s)"
TRAFFIC = "GPU memory traffic while working (GB/s per GPU)"
LEFT = "Left on the card after release() (MiB)"
SLOWDOWN = "A busy job's slowdown over 10 s"
CPU_GROWTH = "Host CPU, 20 GPUs against 2"
MEMORY_GROWTH = "Resident memory, 20 GPUs against 2"
YIELDING_CPU = "Host CPU under `--yield-to me` (% of a core per GPU)"
SWING = "Furthest sample from 30% (points)"
REACTION = "A job is listed until the free begins, worst of 20 (ms)"
RACES = 50
RACES_LOST = f"Races lost to the quickest job, of {RACES}"

YIELDING = ("--yield-to", "me", "--settle", "0.1")
QUICKEST_JOB = Path(__file__).with_name("quickest_job.py")
_RELEASE = """
import sys, time
from keep_gpu.single_gpu_controller.cuda_gpu_controller import CudaGPUController
from keep_gpu.single_gpu_controller.rocm_gpu_controller import RocmGPUController
vendor = RocmGPUController if sys.argv[1] == "amd" else CudaGPUController
with vendor(rank=0, vram_to_keep="1GiB", **{"engine": each for each in sys.argv[2:]}):
    time.sleep(3)
print("released", flush=True)
time.sleep(60)
"""


def start_holding(box, used, contender, gpus, gib=20):
    hold = contender.start(box, gpus, gib)
    return hold, seconds_until(lambda: min(used()) >= gib * GIB or not hold.alive)


def start_times(box, used, contenders, gpus, gib=20, rounds=11):
    """Medians by contender. They take turns, since a machine's speed drifts over minutes."""
    times = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            hold, seconds = start_holding(box, used, contender, gpus, gib)
            assert hold.alive, hold.err
            times[contender.name].append(seconds)
            hold.kill()
            seconds_until(lambda: max(used()) < 64 * MIB)
    return {name: {START: statistics.median(each)} for name, each in times.items()}


def cost(box, used, contender, gpus, gib=20, repeats=5):
    """Medians. `used()` gives the bytes in use on each GPU."""
    runs = []
    for _ in range(repeats):
        hold, _ = start_holding(box, used, contender, gpus, gib)
        time.sleep(1.5)
        assert hold.alive, hold.err
        run = {CPU: cpu_percent(hold.pid, 4) / gpus}
        run[RESIDENT] = resident_mib(hold.pid)
        hold.send(signal.SIGINT)
        run[INTERRUPT] = seconds_until(lambda: max(used()) < gib * GIB)
        hold.kill()
        seconds_until(lambda: max(used()) < 64 * MIB)
        runs.append(run)
    return {label: statistics.median(run[label] for run in runs) for label in runs[0]}


def left_after_release(box, used, contender, vendor="nvidia"):
    engine = [contender.engine] if contender.engine else []
    host = box.spawn(sys.executable, "-c", _RELEASE, vendor, *engine, env=contender.env)
    host.says("released")
    left = used()[0] / MIB
    host.kill()
    seconds_until(lambda: max(used()) < 64 * MIB)
    return {LEFT: left}


def traffic(contender):
    with machine() as box:
        hold, _ = start_holding(box, box.used, contender, 2)
        time.sleep(1)
        before, began = box.use_of(hold.pid), time.monotonic()
        time.sleep(3)
        moved = box.use_of(hold.pid)["traffic_bytes"] - before["traffic_bytes"]
        return {TRAFFIC: moved / (time.monotonic() - began) / 1e9}


def utilization(contender, sample_ms):
    with machine(8, sample_ms=sample_ms) as box:
        start_holding(box, box.used, contender, 8)
        time.sleep(3)
        seen = samples(lambda: box.machine.report()["gpus"], 15, sample_ms / 1000)
    by_gpu = [[gpus[index]["utilization"] for gpus in seen] for index in range(8)]
    return {
        off_target(sample_ms): max(abs(statistics.fmean(each) - 30) for each in by_gpu),
        lowest(sample_ms): min(map(min, by_gpu)),
    }


def off_target(sample_ms):
    return f"Mean utilization off 30%, worst of 8 GPUs, {sample_ms} ms samples (points)"


def lowest(sample_ms):
    return f"Lowest sample, {sample_ms} ms samples (%)"


def stops(sample_ms):
    return f"Stops work after a busy job arrives, {sample_ms} ms samples (s)"


def resumes(sample_ms):
    return f"Resumes after its end, {sample_ms} ms samples (s)"


def politeness(contender, sample_ms, repeats=3):
    """The worst of several arrivals. Never stopping, or not within 5 s resuming, is infinite."""
    runs = []
    with machine(sample_ms=sample_ms) as box:
        hold, _ = start_holding(box, box.used, contender, 2)
        for repeat in range(repeats):
            time.sleep(3 + 0.29 * repeat)  # so that arrivals fall at different phases
            runs.append(_one_arrival(box, hold))
    stopped, resumed, slowdown = map(max, zip(*runs, strict=True))
    slower = f"{SLOWDOWN}, {sample_ms} ms samples"
    return {stops(sample_ms): stopped, resumes(sample_ms): resumed, slower: slowdown}


def _one_arrival(box, hold):
    def busy():
        return box.use_of(hold.pid)["busy_seconds"]

    job = box.spawn(*box.job_argv(duty=1, seconds=10))
    seconds_until(lambda: (box.use_of(job.pid) or {}).get("launches"))
    arrived = worked_at = time.monotonic()
    last = busy()
    while job.alive:
        if (now := busy()) > last:
            last, worked_at = now, time.monotonic()
        time.sleep(0.005)
    stopped = worked_at - arrived if worked_at - arrived < 9 else float("inf")
    resumed = seconds_until(lambda: busy() > last, timeout=5)
    return stopped, resumed, json.loads(job.out.splitlines()[-1])["slowdown"]


def growth(contender):
    figures = []
    for gpus in (2, 20):
        with machine(gpus) as box:
            figures.append(cost(box, box.used, contender, gpus, repeats=3))
    few, many = figures
    return {CPU_GROWTH: 10 * many[CPU] / few[CPU], MEMORY_GROWTH: many[RESIDENT] / few[RESIDENT]}


def races_lost(box, hold, job_bytes):
    """`hold` yields on GPU 0, and the job needs its memory."""
    lost = 0
    for race in range(RACES):
        hold.has_gpu("working")
        time.sleep(0.1 + 0.007 * race)  # so that arrivals fall at different phases
        job = box.spawn(sys.executable, QUICKEST_JOB, job_bytes)
        assert job.code in (0, 3), job.err
        lost += 1 if job.code else 0
    return lost


def frugality(contenders, rounds=3):
    """By contender, where NVML's calls cost their real CPU time. They take turns."""
    runs = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            with machine(1, call_costs=True) as box:
                run = {}
                for label, options in [(CPU, ()), (YIELDING_CPU, YIELDING)]:
                    hold = contender.start(box, 1, 20, *options)
                    time.sleep(3)
                    run[label] = cpu_percent(hold.pid, 6)
                    seen = samples(lambda box=box: box.gpu(0)["utilization"], 3, 0.2)
                    run[SWING] = max(run.get(SWING, 0), *(abs(each - 30) for each in seen))
                    hold.kill()
                runs[contender.name].append(run)
    return {
        name: {label: statistics.median(run[label] for run in each) for label in each[0]}
        for name, each in runs.items()
    }


def reaction(contender):
    delays = []
    with machine(1, call_costs=True) as box:
        hold = contender.start(box, 1, 20, *YIELDING)
        for arrival in range(20):
            seconds_until(lambda: box.used()[0] > 20 * GIB)
            time.sleep(6 if arrival % 5 == 0 else 0.3 + 0.007 * arrival)  # also after a quiet time
            job = box.job()
            seconds_until(lambda: box.use_of(hold.pid)["bytes"] < GIB)
            delays.append(box.use_of(hold.pid)["free_began_at"] - box.use_of(job.pid)["listed_at"])
            job.kill()
    return {REACTION: 1000 * max(delays)}
