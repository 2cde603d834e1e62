"""The job gets the GPUs that it was given, and is told on if it goes elsewhere."""

import json
import sys

import pytest

from tests.support import GIB
from tests.working.test_sweeps import OUT_OF_MEMORY

# A launcher that reads its mask as numbers, and looks them up in both CUDA and NVML.
LAUNCHER = """
import ctypes, os, pynvml
pynvml.nvmlInit()
cuda, block = ctypes.CDLL(None), ctypes.c_void_p()
for position, number in enumerate(map(int, os.environ["CUDA_VISIBLE_DEVICES"].split(","))):
    assert not (cuda.cudaSetDevice(position) or cuda.cudaMalloc(ctypes.byref(block), 2**30))
    card = pynvml.nvmlDeviceGetHandleByIndex(number)
    assert os.getpid() in [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    print(pynvml.nvmlDeviceGetUUID(card))
"""
SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]


def report(box):
    return json.loads((box.folder / "r.json").read_text())


@pytest.mark.box(gpus=4)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "3,1,0"}], ids=["plain", "masked"])
def test_the_masks_numbers_mean_the_same_card_to_cuda_and_nvml(box, reverse, env):
    box.machine.fault("reversed-order", on=reverse)
    done = box.run(
        "run", "--gpus", "2,0", "--report", "r.json", sys.executable, "-c", LAUNCHER, env=env
    )
    assert done.out.split() == [gpu["uuid"] for gpu in report(box)["gpus"].values()]


def test_uuids_serve_on_request_and_where_numbers_are_in_doubt(box):
    uuid = box.gpu(1)["uuid"]
    assert box.run("run", "--gpus", "1", "--mask", "uuid", *SHOW).out.strip() == uuid
    box.machine.fault("lost", 0)
    assert box.run("run", "--gpus", "1", *SHOW).out.strip() == uuid


@pytest.mark.box(amd=True)
def test_uuids_on_request_on_rocm(box):
    done = box.run("run", "--gpus", "1", "--mask", "uuid", "sh", "-c", "echo $ROCR_VISIBLE_DEVICES")
    assert done.out.strip() == box.gpu(1)["uuid"]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_job_on_another_gpu_is_warned_of_at_once_and_its_error_is_put_there(box, hidden):
    job = " ".join(map(str, box.job_argv()))
    wait = "until [ -e go ]; do sleep 0.02; done"
    script = f"CUDA_VISIBLE_DEVICES=0 {job} & {wait}; kill $!; {OUT_OF_MEMORY}"
    env, ours, theirs = ({}, "1", "0")
    if hidden:
        env, ours, theirs = {"CUDA_VISIBLE_DEVICES": "1"}, "0", box.gpu(0)["uuid"][:12]
    run = box.start("run", "--gpus", ours, "--report", "r.json", "sh", "-c", script, env=env)
    run.says(f"the job went to GPU {theirs}, which it was not given")
    (box.folder / "go").touch()
    assert run.code == 1
    gpus = report(box)["gpus"]
    assert [(gpus[each]["given"], gpus[each]["shortfall_bytes"]) for each in (ours, theirs)] == [
        (True, None),
        (False, 4 * GIB),
    ]


def test_a_job_that_was_refused_a_context_elsewhere_does_not_blame_its_own_gpu(box):
    script = "echo RuntimeError: CUDA error: out of memory >&2; exit 1"
    box.run("run", "--gpus", "1", "--report", "r.json", "sh", "-c", script, expect=1)
    doubt, error = report(box)["notes"]
    assert "a launcher may have replaced its mask" in doubt
    assert error.startswith("a GPU ran out of memory")
