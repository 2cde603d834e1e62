"""What a hold asks of the driver. gpusim returns what was put into it, so watts need a card."""

import os
import statistics
import sys
import time

import pytest

from keep_gpu import CudaGPUController
from tests.inside import inside
from tests.support import ALICE, BOB, CONTEXT, GIB, MIB, SHRUNK_CONTEXT, steadily, until

SHOW = 'echo "${CUDA_DISABLE_PERF_BOOST-unset} ${CUDA_DEVICE_MAX_CONNECTIONS-unset}"'


def started_with(process):
    return process["boost"], process["connections"]


@pytest.mark.parametrize(
    "command", [[], ["start"], ["service", "run"], ["run", "--target", "30"]], ids=str
)
def test_a_process_that_only_holds_has_no_boost_and_passes_nothing_on(box, command):
    job = ["--", "sh", "-c", f"{SHOW} > job; exec sleep 170"] if command[:1] == ["run"] else []
    box.start(*command, "--gpus", "0", "--notify", f"{SHOW} > told; mv told notify", *job)
    until((box.folder / "notify").exists)
    assert started_with(box.gpu(0)["processes"][0]) == (False, 1)
    assert (box.folder / "notify").read_text() == "unset unset\n"
    if job:
        until(lambda: (box.folder / "job").exists() and (box.folder / "job").read_text())
        assert (box.folder / "job").read_text() == "unset unset\n"


@pytest.mark.box(torch=True)
def test_the_torch_engine_keeps_the_boost_and_so_its_steady_clocks(box):
    assert started_with(box.use_of(box.hold("--gpus", "0", "--engine", "torch").pid)) == (True, 1)


def test_the_users_own_values_are_respected_and_reach_the_job(box):
    env = {"CUDA_DISABLE_PERF_BOOST": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "4"}
    assert started_with(box.use_of(box.hold("--gpus", "0", env=env).pid)) == (True, 4)
    assert box.run("run", "sh", "-c", SHOW, env=env).out == "0 4\n"


@inside
def test_a_guest_leaves_its_hosts_driver_alone_but_shrinks_its_own_context(box):
    with CudaGPUController():
        assert started_with(box.use_of(os.getpid())) == (True, 8)
        assert box.used()[0] == SHRUNK_CONTEXT + GIB + 2 * MIB


@pytest.mark.parametrize("fault", ["exclusive", "no-limits"])
def test_a_context_that_is_shared_or_cannot_shrink_stays_whole(box, fault):
    box.machine.fault(fault)
    box.hold("--gpus", "0")
    assert box.used()[0] == CONTEXT + GIB + 2 * MIB


def counts_over(box, hold, seconds):
    """Its launches and NVML calls, for each second."""

    def look():
        report = box.machine.report()
        (process,) = [each for each in report["gpus"][0]["processes"] if each["pid"] == hold.pid]
        return report["clock"], {"launches": process["launches"], **process["nvml_calls"]}

    began, before = look()
    until(lambda: time.monotonic() - began > seconds)
    ended, after = look()
    return {name: (count - before[name]) / (ended - began) for name, count in after.items()}


def three_seconds_of(box, hold):
    """Each count's rates in the next three seconds, from the lowest to the highest.

    A busy host can only take turns away from a hold. So an upper bound is for every second, and
    a lower bound for the middle one.
    """
    seconds = [counts_over(box, hold, 1) for _ in range(3)]
    return {name: sorted(each[name] for each in seconds) for name in seconds[0]}


@pytest.mark.parametrize(("fault", "launches"), [("old-driver", 10), ("no-samples", 30)])
def test_batches_follow_the_cards_sample_period_and_little_else_is_asked(box, fault, launches):
    box.machine.fault(fault)
    hold = box.hold("--gpus", "0")
    until(lambda: abs(counts_over(box, hold, 1)["launches"] - launches) <= 2)
    steadily(lambda: 27 <= box.gpu(0)["utilization"] <= 33)
    rates = three_seconds_of(box, hold)
    _, middle, highest = rates["launches"]
    assert 0.8 * launches <= middle <= highest <= launches + 2
    assert rates["memory"] == rates["power"] == rates["process_utilization"] == [0, 0, 0]
    assert statistics.mean(rates["compute_processes"]) <= 1.5


def test_a_hold_looks_closely_only_while_its_owner_has_started_the_driver(box, two_users):
    hold = box.hold("--gpus", "0", "--target", "0", user=ALICE)
    box.job(1, user=BOB)
    until(lambda: counts_over(box, hold, 1)["compute_processes"] <= 2)
    program = box.job(1, user=ALICE)
    lowest, middle, _ = three_seconds_of(box, hold)["compute_processes"]
    assert (lowest > 25, middle > 35) == (True, True), (lowest, middle)
    program.kill()
    until(lambda: counts_over(box, hold, 1)["compute_processes"] <= 2)


@pytest.mark.box(faults=["no-uvm"])
def test_a_hold_that_cannot_watch_the_driver_always_looks_closely(box):
    hold = box.hold("--gpus", "0")
    until(lambda: 25 <= counts_over(box, hold, 0.5)["compute_processes"] <= 50)


@pytest.mark.box(faults=["no-uvm"])
def test_it_yields_without_that_warning_too(box):
    hold = box.hold("--gpus", "0", "--yield-to", "me")
    box.job(0)
    hold.has_gpu("yielded")


def test_a_program_that_keeps_the_gil_is_busy_and_not_stopped(box):
    program = """
import ctypes, keep_gpu
with keep_gpu.CudaGPUController(name="notebook"):
    print("held", flush=True)
    ctypes.PyDLL(None).system(b"echo busy; until [ -e go ]; do sleep 0.02; done")
    ctypes.CDLL(None).sleep(170)"""
    box.spawn(sys.executable, "-c", program).says("busy")
    listed = box.holds()["notebook"]
    assert (listed["gpus"][0]["index"], "busy" in listed["reason"]) == (0, True)
    stop = box.start("stop", "notebook")
    (box.folder / "go").touch()
    assert (stop.code, box.used()) == (0, [0, 0])
