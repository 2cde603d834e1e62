"""The parts of gpusim's model that keep-gpu's own tests are unlikely to reach."""

import itertools
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import ALICE, BOB, CONTEXT, MIB, steadily, until

PRELUDE = """
import ctypes, json, os, select, time
from ctypes import byref, c_size_t, c_void_p
import pynvml as nv
import gpusim

nv.nvmlInit()
gpu, cuda = nv.nvmlDeviceGetHandleByIndex(0), ctypes.CDLL("libcuda.so.1")
machine = gpusim.Machine(gpusim.Path(os.environ["GPUSIM_STATE"]), {})

def open_context():
    assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(byref(c_void_p()), 4, 0)

def me():
    return next(p for p in machine.report()["gpus"][0]["processes"] if p["pid"] == os.getpid())

def answer(*values):
    print(json.dumps(values))
"""
WATCH = """
    libc = ctypes.CDLL(None, use_errno=True)
    fd = libc.inotify_init1(0)
    if libc.inotify_add_watch(fd, b"/dev/nvidia-uvm", 0x20) < 0:  # IN_OPEN
        raise SystemExit(os.strerror(ctypes.get_errno()))
    os.write(2, b"watching")
    answer(bool(select.select([fd], [], [], 60)[0]))
"""
LISTS = """
    kinds = "Compute", "Graphics", "MPSCompute"
    lists = [getattr(nv, f"nvmlDeviceGet{kind}RunningProcesses")(gpu) for kind in kinds]
    answer(*([each.pid for each in listed] for listed in lists))
"""


def start(box, code, **options):
    return box.spawn(sys.executable, "-c", PRELUDE + textwrap.dedent(code), **options)


def ask(box, code, **options):
    done = start(box, code, **options)
    assert done.code == 0, done.err
    return done.json


def test_an_arrival_and_a_free_take_their_time(box):
    code = """
        began, block = time.monotonic(), c_void_p()
        open_context()
        opened = time.monotonic()
        cuda.cuMemAlloc_v2(byref(block), c_size_t(60 << 30))
        before, launched = me(), time.monotonic()
        cuda.gpusim_kernel(ctypes.c_double(0.05))
        cuda.cuMemFree_v2(block)
        ended, at = time.monotonic(), me()["free_began_at"]
        answer(before["free_began_at"], opened - began, opened - before["listed_at"],
               at - launched, ended - at)
    """
    never, *seconds = ask(box, code)
    assert never is None
    for seen, least in zip(seconds, (0.21, 0.08, 0.05, 0.033), strict=True):
        assert seen > least - 1e-5


def test_another_users_start_shows_on_the_uvm_device(box, two_users):
    watcher = start(box, WATCH, user=ALICE).says("watching")
    box.job(user=BOB)
    assert (watcher.code, watcher.json) == (0, [True])
    box.machine.fault("no-uvm")
    start(box, WATCH).says("No such file")


def test_a_context_is_small_only_while_all_three_limits_are_0(box):
    code = """
        open_context()
        sizes, heap = [], c_size_t()
        for limit, value in (0, 0), (1, 0), (2, 0), (2, 4096):
            assert not cuda.cuCtxSetLimit(limit, c_size_t(value))
            sizes.append(me()["bytes"])
        machine.fault("no-limits")
        answer(sizes, cuda.cuCtxSetLimit(2, c_size_t(0)), cuda.cuCtxGetLimit(byref(heap), 2),
               heap.value)
    """
    assert ask(box, code) == [[CONTEXT, CONTEXT, CONTEXT - 264 * MIB, CONTEXT], 215, 0, 4096]


@pytest.mark.parametrize(
    ("watts", "megahertz"),
    [(75, 345), pytest.param(125, 1980, marks=pytest.mark.box(faults=["old-driver"]))],
)
def test_the_variables_count_only_at_the_start(box, watts, megahertz):
    code = """
        os.environ.update(CUDA_DISABLE_PERF_BOOST="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
        cuda.cuInit(0)
        del os.environ["CUDA_DISABLE_PERF_BOOST"], os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
        open_context()
        answer(me()["connections"], nv.nvmlDeviceGetPowerUsage(gpu) / 1000,
               nv.nvmlDeviceGetClockInfo(gpu, nv.NVML_CLOCK_SM))
    """
    assert ask(box, code) == [1, watts, megahertz]


@pytest.mark.box(sample_ms=50)
def test_real_work_shows_in_the_samples_and_the_energy(box):
    code = """
        open_context()
        before = machine.report()
        cuda.gpusim_kernel(ctypes.c_double(0.2))
        cuda.cuCtxSynchronize()
        after, counter = machine.report(), nv.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000
        samples = nv.nvmlDeviceGetSamples(gpu, nv.NVML_GPU_UTILIZATION_SAMPLES, 0)[1]
        newer = nv.nvmlDeviceGetSamples(gpu, 1, samples[-3].timeStamp)[1]
        assert abs(newer[0].timeStamp - samples[-2].timeStamp) < 10
        assert counter > after["gpus"][0]["joules"] - 0.002
        answer(after["clock"] - before["clock"],
               after["gpus"][0]["joules"] - before["gpus"][0]["joules"],
               [each.timeStamp for each in samples], [each.sampleValue.uiVal for each in samples])
    """
    seconds, joules, stamps, values = ask(box, code)
    assert joules == pytest.approx(125 * seconds + 390 * 0.2, abs=0.01)
    assert {later - earlier for earlier, later in itertools.pairwise(stamps)} == {50_000}
    assert (values[0], max(values)) == (0, 100)


def test_each_kind_of_process_is_in_its_own_lists(box):
    server = box.spawn(sys.executable, "gpusim.py", "mps-server").says("started")
    elsewhere = {"CUDA_MPS_PIPE_DIRECTORY": "/dev/null"}
    client, apart, desktop, both = jobs = [
        box.spawn(*box.job_argv()),
        box.spawn(*box.job_argv(), env=elsewhere),
        box.spawn(*box.job_argv(), "--graphics", "--comm", "Xorg"),
        box.spawn(*box.job_argv(), "--graphics", "--compute", env=elsewhere),
    ]
    until(lambda: all("started" in job.out for job in jobs))
    expected = [server, client, apart, both], [desktop, both], [client]
    assert list(map(set, ask(box, LISTS))) == [{each.pid for each in kind} for kind in expected]
    names = [Path(f"/proc/{each.pid}/comm").read_text() for each in (server, desktop)]
    assert names == ["nvidia-cuda-mps\n", "Xorg\n"]
    assert box.use_of(server.pid)["bytes"] == 66 * MIB

    box.machine.fault("exclusive")
    assert box.use_of(box.job().pid)["mps_client"]
    assert box.spawn(*box.job_argv(), env=elsewhere).says("busy or unavailable").code == 1


def test_an_mps_client_needs_no_context_to_keep_another_user_waiting(box, two_users):
    server = box.spawn(sys.executable, "gpusim.py", "mps-server").says("started")
    code = "import ctypes; ctypes.CDLL(None).cuInit(0); print('in', flush=True); input()"
    first = box.spawn(sys.executable, "-c", code, stdin=subprocess.PIPE, user=ALICE).says("in")
    second = box.spawn(sys.executable, "-c", code, stdin=subprocess.PIPE, user=BOB)
    server.says(f'"connected": {second.pid}')
    second.send(signal.SIGINT)
    steadily(lambda: second.alive and not second.out, 0.3)
    first.kill()
    second.says("KeyboardInterrupt")


@pytest.mark.box(call_costs=True)
def test_queries_are_counted_and_cost_cpu(box):
    code = """
        open_context()
        began = time.thread_time()
        for _ in range(20):
            nv.nvmlDeviceGetComputeRunningProcesses(gpu)
            nv.nvmlDeviceGetMemoryInfo(gpu, version=nv.nvmlMemory_v2)
        answer(time.thread_time() - began, {k: n for k, n in me()["nvml_calls"].items() if n})
    """
    seconds, calls = ask(box, code)
    assert calls == {"compute_processes": 20, "memory": 20}
    assert seconds >= 20 * (0.43 + 0.23) / 1000
