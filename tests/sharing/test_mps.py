"""An MPS server serves one user at a time, so nothing of ours may be its client without need."""

import json
import os
import select
import socket
import sys
from pathlib import Path

import pytest

from tests.mcp_server.agent import connect
from tests.sharing.test_residents import mps_server
from tests.support import ALICE, BOB, KEEP_GPU, need_other_users, until
from tests.web.served import Served

SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY"]
START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
LOOK = """
import keep_gpu
assert [gpu.index for gpu in keep_gpu.list_gpus()] == [0, 1]
assert keep_gpu.holds()[0].gpus[0].index == keep_gpu.attach("exp").wait().gpus[0].index == 1
"""


def clients(server):
    return [json.loads(line)["connected"] for line in server.out.splitlines()[1:]]


@pytest.mark.parametrize(
    "command",
    [
        "status",
        "list-gpus",
        "env exp",
        "shell exp",
        "shell",
        "start --gpus 0",
        "run true",
        "run --hold exp --gpus 1 true",
    ],
)
def test_no_command_is_a_client(box, command):
    server = mps_server(box)
    box.hold("--gpus", "1", "--name", "exp")
    box.run(*command.split(), env={"SHELL": "true"})
    assert clients(server) == []


def test_nor_is_a_server_or_a_job_in_the_background(box):
    server = mps_server(box)
    box.hold("--gpus", "1", "--name", "exp")
    Served(box).sees(lambda state: len(state["gpus"]) == 2)
    with connect(box) as agent:
        assert len(agent.call("list_gpus")["gpus"]) == 2
    box.run("run", "--hold", "exp", "--detach", "--name", "job", "true")
    box.run("wait", "job")
    assert clients(server) == []


def test_looking_does_not_wait_for_another_users_job(box, two_users):
    mps_server(box)
    box.job(user=ALICE)
    listed = box.run("list-gpus", "--json", user=BOB).json["gpus"]
    assert [gpu["free"] for gpu in listed] == [False, True]


def test_the_users_mask_counts_all_the_same(box):
    mps_server(box)
    (gpu,) = box.run("list-gpus", "--json", env={"CUDA_VISIBLE_DEVICES": "1"}).json["gpus"]
    assert (gpu["index"], gpu["uuid"]) == (0, box.gpu(1)["uuid"])
    none = box.run("list-gpus", env={"CUDA_VISIBLE_DEVICES": ""}, expect=69)
    assert "leaves no NVIDIA GPU visible" in none.err


def test_a_job_is_a_client_and_its_runner_is_not(box):
    server = mps_server(box)
    run = box.start("run", "--gpus", "0", "--target", "30", "--", *box.job_argv()).says("started")
    assert clients(server) == [run.json["started"]]


@pytest.mark.parametrize(
    ("then", "joins"),
    [
        ("pass", False),
        (START_CUDA, True),
        ("with keep_gpu.attach('exp').borrow() as gpus: assert gpus == [1]", True),
        ("with keep_gpu.measure(): pass", True),
    ],
)
def test_a_program_that_looks_becomes_a_client_only_when_it_goes_to_work(box, then, joins):
    server = mps_server(box)
    box.hold("--gpus", "1", "--name", "exp")
    program = box.spawn(sys.executable, "-c", f"{LOOK}{then}\n{LOOK}")
    assert program.code == 0, program.err
    assert clients(server) == [program.pid] * joins


@pytest.mark.parametrize("holder", ["guest", "exclusive"])
def test_a_hold_that_cannot_keep_out_warns(box, holder):
    guest = "import keep_gpu, time; keep_gpu.CudaGPUController().keep(); time.sleep(170)"
    box.machine.fault("exclusive", on=holder == "exclusive")
    server = mps_server(box)
    hold = box.spawn(*([sys.executable, "-c", guest] if holder == "guest" else KEEP_GPU))
    hold.reaches("holding").says("client of an MPS server")
    box.run("status")
    assert clients(server) == [hold.pid]


def test_masks_have_uuids_since_the_server_may_number_the_gpus_otherwise(box):
    mps_server(box)
    uuid, folder = box.gpu(1)["uuid"], box.env["CUDA_MPS_PIPE_DIRECTORY"]
    assert box.run("run", "--gpus", "1", *SHOW).out.split() == [uuid, folder]
    box.hold("--gpus", "1", "--name", "exp")
    assert f"CUDA_VISIBLE_DEVICES={uuid};" in box.run("env", "exp").out
    without = {"CUDA_MPS_PIPE_DIRECTORY": "/dev/null"}
    assert box.run("run", "--hold", "exp", *SHOW, env=without).out == "1 /dev/null\n"


@pytest.mark.box(gpus=0)
def test_nvidias_own_driver_connects_for_a_program_and_not_for_us(box):
    """The library needs no card for that. Root must not load it, as it would make device files."""
    folder = os.environ.get("TESTS_LIBCUDA_FOLDER")
    if not folder:
        pytest.skip("optional: set TESTS_LIBCUDA_FOLDER to where NVIDIA's libcuda.so.1 is")
    assert Path(folder, "libcuda.so.1").exists()
    if os.geteuid() == 0:
        need_other_users()
    env = {
        "LD_LIBRARY_PATH": folder,
        "CUDA_MPS_PIPE_DIRECTORY": str(box.folder),
        "CUDA_VISIBLE_DEVICES": "",
    }
    options = {"env": env, "user": ALICE if os.geteuid() == 0 else None}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.bind(str(box.folder / "control"))
        (box.folder / "control").chmod(0o777)
        control.listen()

        def connects(*argv):
            process = box.spawn(*argv, **options)
            until(lambda: select.select([control], [], [], 0)[0] or not process.alive)
            if select.select([control], [], [], 0)[0]:
                return True
            assert "leaves no NVIDIA GPU visible" in process.out + process.err
            return False

        for command in ("list-gpus", "serve --port 0", "doctor", "start", "run true", ""):
            assert not connects(*KEEP_GPU, *command.split()), command
        assert not connects(sys.executable, "-c", "import keep_gpu; keep_gpu.list_gpus()")
        assert connects(sys.executable, "-c", START_CUDA)
