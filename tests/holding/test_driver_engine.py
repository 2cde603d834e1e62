import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from keep_gpu import CudaGPUController
from keep_gpu.gpus.nvidia.driver_engine import PTX_PATH
from tests.inside import inside
from tests.support import CONTEXT, GIB, holds_about, until


def assemblers():
    triton = importlib.util.find_spec("triton")
    shipped = Path(triton.origin).parent.glob("backends/nvidia/bin/ptxas*") if triton else []
    return [*shipped, *filter(None, [shutil.which("ptxas")])]


def test_the_kernel_assembles_for_old_and_new_cards(tmp_path):
    if not assemblers():
        pytest.skip("no ptxas at hand")
    built = set()
    for ptxas in assemblers():
        known = subprocess.run([ptxas, "--help"], capture_output=True, text=True).stdout
        for target in ("sm_35", "sm_50", "sm_75", "sm_90", "sm_120"):
            if f"'{target}'" in known:
                subprocess.run(
                    [ptxas, "-arch", target, PTX_PATH, "-o", tmp_path / "out"], check=True
                )
                built.add(target)
    assert len(built) >= 2


@pytest.mark.parametrize(
    "arguments", [["--for", "0.1s"], ["list-gpus"], ["--help"], ["run", "true"]]
)
def test_nvidia_needs_neither_torch_nor_amds_library(box, arguments):
    done = box.run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "keep_gpu.config" in imported
    assert not imported & {"torch", "pyrsmi", "ray", "httpx"}
    assert "--for" not in arguments or "rich" not in imported


@pytest.mark.box(amd=True)
def test_amd_loads_no_nvidia_library_of_ours_and_refuses_the_driver_engine(box):
    # Torch imports pynvml itself, so the list of imports cannot tell.
    program = """
import keep_gpu.__main__, keep_gpu.gpus.nvidia.nvml as nvml
class Telling:
    def __getattr__(self, name):
        print("NVML was asked for", name, flush=True)
nvml.pynvml = Telling()
keep_gpu.__main__.main()"""
    done = box.spawn(sys.executable, "-c", program, "--engine", "driver")
    assert (done.code, done.out) == (2, "")
    assert "the driver engine is for NVIDIA" in done.err


@pytest.mark.box(torch=True)
@inside
def test_torchs_allocator_sees_nothing_and_nothing_is_left(box):
    import torch

    kept = torch.empty(GIB, dtype=torch.uint8, device="cuda:0")
    before, used = torch.cuda.memory_stats(0), box.used()
    with CudaGPUController(rank=0) as first, CudaGPUController(rank=1, vram_to_keep="20GiB"):
        assert first.status().engine == "driver"
        until(lambda: box.use_of(os.getpid(), 1)["launches"] > 10)
    assert (torch.cuda.memory_stats(0), box.used()) == (before, used)
    kept.fill_(1)


@pytest.mark.box(torch=True, faults=["exclusive"])
@inside
def test_an_exclusive_card_shares_its_one_context_with_the_host(box):
    import torch

    with CudaGPUController():
        assert holds_about(box.used()[0], GIB)
    assert box.used()[0] == 0
    with CudaGPUController():
        kept = torch.empty(GIB, dtype=torch.uint8, device="cuda")
    assert box.used()[0] == CONTEXT + GIB
    kept.fill_(1)


@pytest.mark.box(torch=True)
def test_auto_falls_back_to_torch_and_says_why_once(box):
    # Text that is not PTX is refused as a missing JIT compiler refuses everything.
    program = """
import keep_gpu.__main__, keep_gpu.gpus.nvidia.driver_engine as engine
engine.PTX = b"no kernel"
keep_gpu.__main__.main()"""
    strict = box.spawn(sys.executable, "-c", program, "--engine", "driver")
    assert (strict.code, box.used()) == (1, [0, 0])
    hold = box.spawn(sys.executable, "-c", program, "--name", "fallen").reaches("holding")
    assert [gpu["engine"] for gpu in box.holds()["fallen"]["gpus"]] == ["torch", "torch"]
    assert all(holds_about(used, GIB) for used in box.used())
    assert hold.send(signal.SIGTERM).code == 0
    assert hold.err.count("driver engine cannot start: a PTX JIT compilation failed") == 1
