"""What `run` and `measure` say that a job used."""

import json
import os
import shlex
import signal
import sys

import pytest

from keep_gpu import measure
from tests.inside import inside
from tests.support import CONTEXT, GIB, MIB, steadily, until
from tests.working.test_sweeps import OUT_OF_MEMORY

TAKE = """
import torch, time
take = lambda gib, gpu=0: torch.empty(gib * 2**30, dtype=torch.uint8, device=gpu)"""


def report_of(box, *arguments, expect=0):
    done = box.run("run", "--report", "r.json", *arguments, expect=expect)
    return json.loads((box.folder / "r.json").read_text()), done.err


def torch_job(code):
    return ["--", sys.executable, "-c", f"{TAKE}\n{code}"]


@pytest.mark.box(torch=True)
def test_a_brief_peak_is_the_jobs_own(box):
    box.job(1, gib=10, duty=1)
    code = """
kept, brief = take(1), take(30); time.sleep(0.5)
del brief; torch.cuda.empty_cache(); time.sleep(0.3)"""
    report, _ = report_of(box, "--gpus", "1", "--share", *torch_job(code))
    assert (report["version"], report["outcome"], report["exit_code"]) == (1, "completed", 0)
    gpu = report["gpus"]["1"]
    assert (gpu["peak_bytes"], gpu["method"]) == (31 * GIB + CONTEXT, "per-process")
    assert gpu["headroom_bytes"] == box.gpu(1)["free_bytes"]
    assert (gpu["peak_percent_of_headroom"], gpu["mean_utilization"]) == (45.6, 0)


def test_the_whole_process_tree_counts(box):
    one = shlex.join(map(str, box.job_argv(gib=2, duty=0.4)))
    script = f"{one} & {one} & while [ ! -e go ]; do sleep 0.02; done; sleep 2; kill $!"
    run = box.start("run", "--report", "r.json", "sh", "-c", script).says("started", times=2)
    (box.folder / "go").touch()
    assert run.code == 0
    gpu = json.loads((box.folder / "r.json").read_text())["gpus"]["0"]
    assert gpu["peak_bytes"] == 2 * (2 * GIB + CONTEXT)
    assert 0 < gpu["mean_utilization"] <= 85


@pytest.mark.parametrize(
    "fault", ["host-pids", "no-processes", pytest.param(None, marks=pytest.mark.box(amd=True))]
)
def test_where_processes_cannot_be_told_apart_the_report_says_it_estimates(box, fault):
    if fault:
        box.machine.fault(fault)
    report, said = report_of(box, "--", *box.job_argv(gib=10, seconds=1))
    gpu = report["gpus"]["0"]
    assert gpu["method"] == "device-total"
    assert abs(gpu["peak_bytes"] - 10 * GIB - CONTEXT) <= 4 * MIB
    assert "estimated" in said
    assert ("502 MiB of keep-gpu's own" in said) == (fault is None)  # torch keeps its context


@pytest.mark.box(gpus=3, torch=True)
def test_the_installed_torchs_error_gives_the_shortfall_on_the_right_gpu(box):
    neighbour = box.job(0, gib=60)
    code = """
kept = take(10, 1); time.sleep(0.5)
print(torch.cuda.mem_get_info(1)[0], file=open("free", "w")); take(10, 1)"""
    report, said = report_of(box, "--gpus", "2,0", "--share", *torch_job(code), expect=1)
    assert (report["outcome"], report["gpus"]["2"]["shortfall_bytes"]) == ("oom", None)
    missing = 10 * GIB - int((box.folder / "free").read_text())
    assert abs(report["gpus"]["0"]["shortfall_bytes"] - missing) <= 0.005 * GIB
    assert "so it needed at least 1.4" in said
    assert f"pid {neighbour.pid} has used 60.49 GiB" in said


@pytest.mark.box(torch=True)
def test_a_per_process_cap_is_respected(box):
    code = "torch.cuda.set_per_process_memory_fraction(0.25); kept = take(15); take(6)"
    report, said = report_of(box, *torch_job(code), expect=1)
    missing = 21 * GIB - box.gpu(0)["free_bytes"] / 4
    assert abs(report["gpus"]["0"]["shortfall_bytes"] - missing) <= 0.005 * GIB
    assert "under its own cap" in said


@pytest.mark.parametrize(("code", "expected"), [(0, "completed"), (1, "oom")])
def test_an_error_without_figures_counts_only_if_the_job_fails(box, code, expected):
    script = f"echo 'RuntimeError: CUDA error: out of memory' >&2; exit {code}"
    report, _ = report_of(box, "sh", "-c", script, expect=code)
    assert (report["outcome"], report["gpus"]["0"]["shortfall_bytes"]) == (expected, None)


def test_a_job_that_works_on_after_the_error_did_not_die_of_it(box):
    job = shlex.join(map(str, box.job_argv(duty=0.5, seconds=3)))
    script = f"echo 'RuntimeError: CUDA error: out of memory' >&2; {job}; exit 1"
    assert report_of(box, "sh", "-c", script, expect=1)[0]["outcome"] == "failed"


def test_a_job_that_hangs_after_running_out_of_memory_has_the_error_in_its_notes(box):
    script = OUT_OF_MEMORY.replace("exit 1", "exec sleep 170")
    report, _ = report_of(box, "--timeout", "1.5s", "sh", "-c", script, expect=124)
    assert (report["outcome"], "ran out of memory" in report["notes"][0]) == ("timeout", True)


def test_a_child_that_ends_just_after_the_job_is_no_leftover(box):
    program = """
import multiprocessing
worker = multiprocessing.get_context("spawn").Process(target=int)
worker.start()
worker.join()"""
    assert report_of(box, sys.executable, "-c", program)[0]["notes"] == []


def test_a_shell_that_had_a_ctrl_c_and_exits_0_was_not_cancelled(box):
    script = "trap 'exit 0' INT; echo started; while :; do sleep 0.02; done"
    run = box.start("run", "--report", "-", "sh", "-c", script).says("started")
    assert run.send(signal.SIGINT).code == 0
    assert json.loads(run.out.removeprefix("started"))["outcome"] == "completed"


@pytest.mark.parametrize("seen_first", [False, True])
def test_figures_that_the_telemetry_missed_are_unknown_or_called_partial(box, seen_first):
    job = shlex.join(map(str, box.job_argv(gib=70, duty=1, seconds=170 if seen_first else 3)))
    hang = f"{sys.executable} gpusim.py fault telemetry-hangs"
    script = f"{hang}; {job}"
    if seen_first:
        script = f"{job} & until [ -e go ]; do sleep 0.02; done; {hang}; sleep 3; kill $!"
    run = box.start("run", "--report", "r.json", "sh", "-c", script).says("started")
    if seen_first:  # the lender leaves once the job has been seen, and one more sample has its peak
        steadily(lambda: box.use_of(run.pid) is None, 0.5)
    (box.folder / "go").touch()
    assert run.code == 0
    gpu = json.loads((box.folder / "r.json").read_text())["gpus"]["0"]
    if seen_first:
        assert (gpu["peak_bytes"], gpu["partial"]) == (70 * GIB + CONTEXT, True)
    else:
        assert (gpu["peak_bytes"], gpu["mean_utilization"], gpu["method"]) == (None, None, None)


@pytest.mark.parametrize("fault", ["no-processes", "host-pids"])
def test_where_the_process_list_goes_blind_the_devices_total_stands_in(box, fault):
    job = shlex.join(map(str, box.job_argv(gib=70, duty=1, seconds=2)))
    report, _ = report_of(box, "sh", "-c", f"{sys.executable} gpusim.py fault {fault}; {job}")
    gpu = report["gpus"]["0"]
    assert (gpu["method"], gpu["peak_bytes"]) == ("device-total", pytest.approx(70 * GIB, abs=GIB))


def test_a_report_replaces_the_old_one_whole_and_through_a_link(box):
    (box.folder / "real.json").write_text("old")
    (box.folder / "r.json").symlink_to("real.json")
    with open(box.folder / "real.json") as reader:
        report_of(box, "true")
        assert reader.read() == "old"
    assert (box.folder / "r.json").is_symlink()
    assert not list(box.folder.glob(".keep-gpu*"))


def take(gib):
    import torch

    return torch.empty(int(gib * GIB), dtype=torch.uint8, device="cuda:1")


@pytest.mark.box(torch=True)
@inside
def test_measure_gives_the_peak_above_what_was_resident(box):
    resident = take(10)
    take(5)  # cached, and so part of the headroom
    free = box.gpu(1)["free_bytes"]
    with measure() as outer:
        take(20)
        with measure() as inner:
            take(2)
    assert [each.gpus["1"].peak_bytes for each in (outer, inner)] == [20 * GIB, 2 * GIB]
    assert outer.gpus["1"].headroom_bytes == free + 5 * GIB
    assert (outer.outcome, outer.gpus["1"].peak_percent_of_headroom) == ("completed", 29.0)
    assert (outer.gpus["0"].peak_bytes, outer.leaked_bytes, resident.numel()) == (0, None, 10 * GIB)
    assert box.use_of(os.getpid(), 0) is None


@pytest.mark.box(torch=True)
@inside
def test_measure_reports_a_shortfall_and_cleanup_shows_only_real_leaks(box):
    import torch

    def trial():
        activations = take(70)
        return activations, take(10)

    with pytest.raises(torch.OutOfMemoryError), measure(cleanup=True) as failed:
        trial()
    assert (failed.outcome, failed.leaked_bytes) == ("oom", 0)
    assert (
        abs(failed.gpus["1"].shortfall_bytes - (80 * GIB - box.gpu(1)["free_bytes"])) < 0.005 * GIB
    )
    leaks = []
    with measure(cleanup=True) as leaky:
        cycle = [take(4)]
        cycle.append(cycle)
        del cycle
        leaks.append(take(1))
    assert (leaky.leaked_bytes, leaky.gpus["1"].leaked_bytes) == (GIB, GIB)
    until(lambda: box.used() == [0, CONTEXT + GIB])


@pytest.mark.box(gpus=0)
@inside
def test_measure_without_a_gpu_gives_the_runtime(box):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    with pytest.raises(KeyError), measure(cleanup=True) as report:
        raise KeyError
    assert (report.outcome, report.gpus, report.runtime_seconds > 0) == ("failed", {}, True)
