"""What a hold asks of the driver. gpusim returns what was put into it, so watts need a card."""

import os
import sys

import pytest

from keep_gpu import CudaGPUController
from tests.inside import inside
from tests.support import CONTEXT, GIB, MIB, SHRUNK_CONTEXT, steadily, until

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

    def counts():
        process = box.use_of(hold.pid)
        return {"launches": process["launches"], **process["nvml_calls"]}

    before, began = counts(), box.machine.report()["clock"]
    elapsed = until(lambda: (passed := box.machine.report()["clock"] - began) > seconds and passed)
    return {name: (count - before[name]) / elapsed for name, count in counts().items()}


@pytest.mark.parametrize(("fault", "launches"), [("no-uvm", 10), ("no-samples", 30)])
def test_batches_follow_the_cards_sample_period_and_little_else_is_asked(box, fault, launches):
    box.machine.fault(fault)
    hold = box.hold("--gpus", "0")
    until(lambda: abs(counts_over(box, hold, 1)["launches"] - launches) <= 2)
    steadily(lambda: 27 <= box.gpu(0)["utilization"] <= 33)
    calls = counts_over(box, hold, 2)
    assert (calls["memory"], calls["power"], calls["process_utilization"]) == (0, 0, 0)
    assert calls["compute_processes"] <= 1.5


def test_a_hold_that_yields_looks_closely_once_any_process_starts_the_driver(box):
    hold = box.hold("--gpus", "0", "--yield-to", "me")
    until(lambda: 20 <= counts_over(box, hold, 0.5)["compute_processes"] <= 35)
    until(lambda: box.job(1, 0, 0, 0) and counts_over(box, hold, 0.5)["compute_processes"] > 50)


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
