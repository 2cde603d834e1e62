"""Every fault in gpusim's table, through the real command."""

import signal
import sys

import pytest

from tests.holding.test_command import both_vendors
from tests.support import GIB, UNYIELDING, holds_about, until


@both_vendors
def test_a_lost_gpu_leaves_the_others_alone_and_the_last_is_exit_1(box, vendor):
    hold = box.hold("--name", "both", "--notify", "cat >> events")
    until((box.folder / "events").exists)
    box.machine.fault("lost", 0)
    hold.has_gpu("failed", 0)
    launches = box.use_of(hold.pid, 1)["launches"]
    until(lambda: box.use_of(hold.pid, 1)["launches"] > launches + 10)
    until(lambda: '"event": "lost"' in (box.folder / "events").read_text())
    box.machine.fault("lost", 1)
    assert hold.code == 1
    assert "Traceback" not in hold.err


def test_a_gpu_lost_at_rest_is_noticed(box):
    hold = box.hold("--gpus", "0", "--target", "0", "--interval", "0.1")
    box.machine.fault("lost", 0)
    assert hold.code == 1


@both_vendors
def test_a_gpu_lost_before_the_start_is_a_row_skipped_or_refused(box, vendor):
    box.machine.fault("lost", 0)
    broken, sound = box.run("list-gpus", "--json").json["gpus"]
    assert "lost" in broken["error"]
    assert (broken["utilization"], broken["free"], sound["free"]) == (None, False, True)
    assert "GPU 0: the GPU is lost" in box.run("--gpus", "0,1", "--wait", expect=69).err
    hold = box.hold().has_gpu("working", 1)
    assert len(hold.says("skipping GPU 0").status["gpus"]) == 1


@both_vendors
@pytest.mark.box(faults=["no-utilization"])
def test_without_utilization_batches_run_only_while_alone(box, vendor):
    hold = box.hold("--gpus", "0", *UNYIELDING).has_gpu("working")
    box.job(0)
    assert "utilization is unknown" in hold.has_gpu("resting").reason()


@pytest.mark.box(faults=["no-utilization", "no-processes"])
def test_without_a_process_list_either_memory_is_held_and_no_more(box):
    hold = box.hold("--gpus", "0").has_gpu("resting")
    assert holds_about(box.used()[0], GIB)
    assert box.use_of(hold.pid)["launches"] == 0


@both_vendors
@pytest.mark.box(faults=["no-memory-info"])
def test_unified_memory_refuses_all_but_holds_a_size(box, vendor):
    assert "'all' is refused" in box.run("--vram", "all", expect=2).err
    box.hold("--vram", "25%", "--gpus", "1")
    assert box.used()[1] > 19 * GIB


@pytest.mark.parametrize("fault", ["no-processes", "host-pids"])
def test_without_per_process_figures_a_high_target_is_capped_and_a_job_still_seen(box, fault):
    box.machine.fault(fault)
    hold = box.hold("--gpus", "0", "--target", "100").says("the target is not met")
    until(lambda: 67 <= box.gpu(0)["utilization"] <= 73)
    box.job(0, duty=1)
    hold.has_gpu("resting")


def test_with_per_process_figures_a_high_target_is_met_and_a_job_still_seen(box):
    hold = box.hold("--gpus", "0", "--target", "95", *UNYIELDING)
    until(lambda: box.gpu(0)["utilization"] >= 90)
    box.job(0, duty=1)
    hold.has_gpu("resting")


@pytest.mark.box(faults=["exclusive"])
def test_exclusive_mode_is_warned_of_and_a_taken_card_is_not_retried(box):
    hold = box.hold("--gpus", "0").says("no other process can start")
    refused = box.run("--gpus", "0", "--interval", "3600", expect=75)
    assert "no further context" in refused.err
    assert hold.alive


@both_vendors
def test_hung_telemetry_stops_batches_there_and_nothing_else(box, vendor):
    hold = box.hold()
    box.machine.fault("telemetry-hangs", 0)
    hold.until(lambda status: "the telemetry does not answer" in status["gpus"][0]["reason"])
    assert hold.status["gpus"][0]["state"] == "resting"
    hung, sound = box.run("list-gpus", "--json").json["gpus"]
    assert (bool(hung["error"]), sound["error"]) == (True, None)
    assert hold.status["gpus"][1]["state"] == "working"
    box.machine.fault("telemetry-hangs", 0, on=False)
    hold.has_gpu("working", 0)
    box.machine.fault("telemetry-hangs")
    hold.has_gpu("resting", 1)
    assert (hold.send(signal.SIGTERM).code, box.used()) == (0, [0, 0])


@both_vendors
@pytest.mark.box(faults=["no-telemetry"])
def test_without_telemetry_memory_is_held_and_the_cause_named(box, vendor):
    cause = "AMD SMI does not start" if vendor == "amd" else "driver and its library differ"
    hold = box.hold("--gpus", "0").has_gpu("resting").says(cause)
    assert holds_about(box.used()[0], GIB)
    assert all(line[:2] == "20" for line in hold.err.splitlines())  # nothing but our log lines


@both_vendors
@pytest.mark.box(faults=["garbled-name", "wide-handles"])
def test_garbled_names_and_wide_handles_do_not_matter(box, vendor):
    listed = box.run("list-gpus", "--json").json["gpus"]
    assert [(gpu["error"], gpu["utilization"], gpu["free"]) for gpu in listed] == [
        (None, 0, True)
    ] * 2


def test_one_figure_that_a_card_refuses_does_not_cost_the_others(box):
    program = """
import pynvml, keep_gpu.__main__
def refuse(handle):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_DATA)
pynvml.nvmlDeviceGetPowerUsage = refuse
keep_gpu.__main__.main()"""
    box.job(0)
    box.spawn(sys.executable, "-c", program, "--count", "1").has_gpu("working", 1)
