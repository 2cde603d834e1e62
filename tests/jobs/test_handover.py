"""`keep-gpu run`: who has the card, and when."""

import json
import re
import signal
import sys

import pytest

from tests.support import (
    ALICE,
    BOB,
    CONTEXT,
    GIB,
    KEEP_GPU,
    ROOT,
    UNYIELDING,
    holds_about,
    steadily,
    until,
)

UNTIL_GO = 'echo waiting for go; until [ -e go ]; do sleep 0.02; done; echo going >&2; exec "$@"'


def gated(*argv):
    """A command that starts only once the test says go, as a job does after its imports."""
    return ["--", "sh", "-c", UNTIL_GO, "sh", *argv]


def go(box):
    (box.folder / "go").touch()


def test_the_card_is_held_until_the_job_comes_and_the_keeper_then_leaves(box):
    run = box.start("run", "--vram", "60GiB", "--name", "train", *gated(*box.job_argv()))
    run.says("waiting for go")
    assert holds_about(box.use_of(run.pid)["bytes"], 60 * GIB)
    hold = box.holds()["train"]
    assert (hold["state"], hold["gpus"][0]["state"]) == ("running", "yielded")
    assert "gpusim.py job" in hold["command"]
    assert "1 of 2 GPUs is taken" in box.run("--count", "2", expect=75).err
    go(box)
    until(lambda: box.use_of(run.pid) is None)
    assert box.used()[0] >= CONTEXT
    assert "GPU 0 is taken by you" in box.run("run", "--gpus", "0", "true", expect=75).err
    assert "job train" in box.run("list-gpus", "--json").json["gpus"][0]["reason"]


@pytest.mark.box(gpus=1, torch=True)
def test_a_70_gib_job_runs_on_a_card_held_with_60_while_a_rival_waits(box):
    hold = box.hold("--vram", "60GiB", "--name", "exp")
    rival = box.start("--count", "1", "--wait", "--settle", "0.01", "--notify", "touch got_in")
    rival.reaches("queued")
    job = "import torch; torch.empty(70 * 2**30, dtype=torch.uint8, device='cuda')"
    for argv in ([sys.executable, "-c", job], *[box.job_argv(gib=70, seconds=0)] * 3):
        box.run("run", "--hold", "exp", "--", *argv)
        assert holds_about(box.use_of(hold.pid)["bytes"], 60 * GIB)
    assert (rival.status["phase"], (box.folder / "got_in").exists()) == ("queued", False)


@pytest.mark.parametrize("wrapper", [[], ["setsid", "-f"]], ids=["child", "daemon"])
def test_a_borrowed_hold_waits_for_the_job_even_if_run_is_killed(box, wrapper):
    hold = box.hold("--gpus", "0", "--vram", "60GiB", "--name", "exp")
    run = box.start(
        "run", "--hold", "exp", "--", *wrapper, *gated(*box.job_argv(gib=70, seconds=0.3))[1:]
    )
    until(lambda: "waiting for go" in run.out)
    run.send(signal.SIGKILL).popen.wait()
    assert "already lent" in box.run("run", "--hold", "exp", "true", expect=75).err
    go(box)
    until(lambda: "kernels" in run.out)
    until(lambda: "going" in run.err)  # its stderr still has a reader
    hold.has_gpu("working")


def test_a_hold_that_cannot_take_its_memory_back_keeps_trying(box):
    hold = box.hold(
        "--gpus",
        "0",
        "--vram",
        "60GiB",
        "--name",
        "exp",
        "--interval",
        "0.05",
        "--max-retries",
        "0",
        *UNYIELDING,
    )
    run = box.start("run", "--hold", "exp", "--need", "all", *gated("true"))
    run.says("waiting for go")
    squatter = box.job(0, gib=70)
    go(box)
    assert run.code == 0
    gpu = box.holds()["exp"]["gpus"][0]
    assert (gpu["state"], "short" in gpu["reason"]) == ("yielded", True)
    squatter.kill()
    hold.has_gpu("working")


def test_borrowers_are_served_in_order(box):
    box.hold("--gpus", "0", "--name", "exp")
    box.start("run", "--hold", "exp", *gated("true")).says("waiting for go")
    borrow = ["run", "--hold", "exp", "--wait", "sh", "-c"]
    runs = [box.start(*borrow, f"echo {n} >> order").reaches("queued") for n in range(4)]
    go(box)
    assert [run.code for run in runs] == [0] * 4
    assert (box.folder / "order").read_text().split() == ["0", "1", "2", "3"]


def test_a_stopped_lender_does_not_hold_up_the_job(box):
    hold = box.hold("--gpus", "0", "--name", "exp")
    job = gated(*box.job_argv(gib=2, seconds=1))
    run = box.start("run", "--hold", "exp", *job).says("waiting for go")
    hold.send(signal.SIGSTOP)
    go(box)
    assert (run.code, "peak 2.49 GiB" in run.err) == (0, True)


@pytest.mark.box(faults=["host-pids"])
def test_a_hold_in_a_container_does_not_yield_to_its_own_new_context(box):
    hold = box.hold("--gpus", "0", "--name", "exp", "--yield-to", "anyone", "--settle", "0.1")
    box.run("run", "--hold", "exp", "--", *box.job_argv(seconds=1))
    steadily(lambda: holds_about(box.used()[0], GIB), 0.5)
    assert hold.status["gpus"][0]["held_bytes"] == GIB


def test_a_gpu_yielded_to_another_user_is_not_lent(box, two_users):
    hold = box.hold("--gpus", "0", "--name", "exp", "--yield-to", "anyone", user=ALICE)
    box.job(0, user=BOB)
    hold.has_gpu("yielded")
    refused = box.run("run", "--hold", "exp", "true", user=ALICE, expect=75)
    assert re.search(rf"{BOB}'s pid \d+ is on a GPU of exp", refused.err)


@pytest.mark.box(gpus=1)
def test_runs_queue_behind_their_owners_other_jobs(box):
    job = box.job()
    box.run("run", "--gpus", "0", "true", expect=75)
    runs = [
        box.start(
            "run", "--wait", "--settle", "0.1", "--", "sh", "-c", f"echo {n} >> order"
        ).reaches("queued")
        for n in range(3)
    ]
    job.kill()
    assert [run.code for run in runs] == [0, 0, 0]
    assert (box.folder / "order").read_text().split() == ["0", "1", "2"]


@pytest.mark.box(gpus=4, faults=["reversed-order"])
@pytest.mark.parametrize(
    "env",
    [
        {"CUDA_VISIBLE_DEVICES": "3,0,2"},
        pytest.param(
            {"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "2,0,1"},
            marks=pytest.mark.box(amd=True),
        ),
    ],
)
def test_the_job_sees_exactly_its_gpus(box, env):
    def uuids(done):
        return [gpu["uuid"] for gpu in done.json["gpus"]]

    ours = uuids(box.run("list-gpus", "--json", env=env))
    inner = box.run(
        "run",
        "--gpus",
        "2,0",
        "--report",
        "r.json",
        "--",
        *KEEP_GPU,
        "list-gpus",
        "--json",
        env=env,
    )
    assert uuids(inner) == [ours[2], ours[0]]
    report = json.loads((box.folder / "r.json").read_text())
    assert {key: gpu["uuid"] for key, gpu in report["gpus"].items()} == {"2": ours[2], "0": ours[0]}


@pytest.mark.box(faults=["exclusive"], torch=True)
def test_in_exclusive_mode_the_keeper_leaves_first(box):
    job = box.job_argv(seconds=0)
    box.run("run", "--", *job)
    box.hold("--gpus", "1", "--name", "exp")
    box.run("run", "--hold", "exp", "--", *job)
    assert holds_about(box.used()[1], GIB)
    assert (
        "torch engine cannot leave" in box.run("run", "--engine", "torch", "--", *job, expect=2).err
    )


def test_only_an_explicit_target_fills_the_jobs_idle_phases(box):
    run = box.start("run", "--target", "40", "--report", "r.json", "--", *box.job_argv()).says(
        "started"
    )
    until(lambda: (box.use_of(run.pid) or {}).get("launches", 0) > 40)
    assert holds_about(box.use_of(run.pid)["bytes"], 0)
    assert run.send(signal.SIGTERM).code == 143
    gpu = json.loads((box.folder / "r.json").read_text())["gpus"]["0"]
    assert (gpu["mean_utilization"], gpu["peak_bytes"]) == (0, GIB + CONTEXT)


def test_a_controller_works_inside_the_job(box):
    program = """
import keep_gpu
for options in ({}, {"wait": True}):
    with keep_gpu.CudaGPUController(0, vram_to_keep="70GiB", **options) as held:
        print(held.status().uuid)"""
    done = box.run("run", "--gpus", "1", "--vram", "60GiB", "--", sys.executable, "-c", program)
    assert done.out.split() == [box.gpu(1)["uuid"]] * 2


@pytest.mark.gpu
@pytest.mark.box(gpus=0)
def test_the_quickest_job_never_loses_the_race_on_this_hardware(box):
    gpu = box.run("list-gpus", "--json").json["gpus"][0]
    if not gpu["name"].startswith(("NVIDIA", "Tesla", "Quadro")):
        pytest.skip("optional: the job calls NVIDIA's driver; `doctor` runs the race on AMD")
    size = gpu["total_bytes"] * 3 // 4
    box.hold("--gpus", "0", "--vram", size, "--name", "exp")
    for _ in range(20):
        box.run("run", "--hold", "exp", sys.executable, ROOT / "benchmarks/quickest_job.py", size)
