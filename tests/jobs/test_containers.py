"""Jobs that start containers, and keep-gpu inside containers. No Docker engine takes part."""

import json
import shlex
import shutil
import sys

import pytest

from keep_gpu.gpus import containers
from tests.support import BOB, GIB, KEEP_GPU, holds_about, until

OURS = '"device=GPU-a,GPU-b"'

# As Docker's does, it starts the work as another user, and with none of the client's variables.
DAEMON = """
import ctypes, json, os, socket, subprocess, sys
ctypes.CDLL(None).prctl(15, b"containerd-shim")
server = socket.socket(socket.AF_UNIX)
server.bind("docker.sock"); server.listen(); print("ready", flush=True)
while True:
    client = server.accept()[0]
    gpus, argv = json.loads(client.recv(9999))
    mask = {} if gpus == "all" else {"CUDA_VISIBLE_DEVICES": gpus.strip('"').partition("=")[2]}
    client.send(b"%d" % subprocess.run(argv, env=os.environ | mask).returncode)
"""
CLIENT = """
import json, socket, sys
_, run, option, gpus, image, *argv = sys.argv
daemon = socket.socket(socket.AF_UNIX)
daemon.connect("docker.sock"); daemon.send(json.dumps([gpus, argv]).encode())
sys.exit(int(daemon.recv(9)))
"""


@pytest.mark.parametrize(
    ("typed", "started"),
    [
        ("docker run --rm -it --gpus all img", f"docker run --rm -it --gpus '{OURS}' img"),
        (
            "sudo /bin/docker container run --gpus=2 i",
            f"sudo /bin/docker container run --gpus '{OURS}' i",
        ),
        (
            "docker run --gpus all,capabilities=utility i",
            f"docker run --gpus '{OURS},capabilities=utility' i",
        ),
        (
            "docker run -v a:b --gpus all i --gpus all",
            f"docker run -v a:b --gpus '{OURS}' i --gpus all",
        ),
        (
            "docker run -e NVIDIA_VISIBLE_DEVICES=all i",
            "docker run -e NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b i",
        ),
        (
            "podman run --device nvidia.com/gpu=all i",
            "podman run --device=nvidia.com/gpu=GPU-a --device=nvidia.com/gpu=GPU-b i",
        ),
        (
            "sudo -E docker run -p80:80 --no-hosts --gpus device=all i",
            f"sudo -E docker run -p80:80 --no-hosts --gpus '{OURS}' i",
        ),
        ("docker run --gpus device=3 i", None),
        ("docker run --rm i train --gpus all", None),
        ("docker exec --gpus all", None),
        ("python train.py --gpus all", None),
    ],
)
def test_a_container_is_narrowed_to_the_jobs_gpus(typed, started):
    narrowed = containers.narrowed(shlex.split(typed), ["GPU-a", "GPU-b"])
    assert narrowed == shlex.split(started or typed)


@pytest.fixture
def docker(box, two_users):
    box.spawn(sys.executable, "-c", DAEMON, user=BOB).says("ready")
    (client := box.folder / "docker").write_text(f"#!{sys.executable}{CLIENT}")
    client.chmod(0o755)
    return [str(client), "run", "--gpus"]


@pytest.mark.parametrize("need", [None, "50GiB"])
def test_a_container_runs_on_the_jobs_gpu_and_is_its_work(box, docker, need):
    hold = box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    options = ["--hold", "exp", "--report", "report.json", *(["--need", need] if need else [])]
    job = box.start("run", *options, "--", *docker, "all", "img", *box.job_argv(gib=30, seconds=3))
    until(
        lambda: any(
            holds_about(each["bytes"], 30 * GIB)
            for each in box.gpu(1)["processes"]
            if each["pid"] != hold.pid
        )
    )
    screen = box.run("status").out
    assert (job.code, "gets only the job's GPU 1" in job.err) == (0, True)
    peak = json.loads((box.folder / "report.json").read_text())["gpus"]["1"]["peak_bytes"]
    if need:  # beside other jobs, it could be anybody's
        assert peak is None
    else:
        assert holds_about(peak, 30 * GIB)
        assert str(BOB) not in screen + hold.err


@pytest.mark.box(faults=["slow-arrival"])
def test_a_container_from_a_holds_shell_gets_the_memory(box, docker):
    box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    work = shlex.join(map(str, box.job_argv(gib=30)))
    run = f'{shlex.join(docker)} "$KEEP_GPU_DOCKER_GPUS" img {work}'
    box.spawn("bash", "-c", f'eval "$({shlex.join(KEEP_GPU)} env exp)"; {run}')
    until(lambda: 30 * GIB < box.used()[1] < 35 * GIB)
    assert box.holds()["exp"]["gpus"][0]["other_users"] == []


@pytest.mark.box(gpus=4, faults=["no-processes"])
def test_containers_that_start_together_get_a_gpu_each(box, two_users):
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    work = ["sh", "-c", "echo on $CUDA_VISIBLE_DEVICES; sleep 170"]
    run = [*KEEP_GPU, "run", "--wait", "--settle", "0.1", "--", *work]
    jobs = [box.spawn("unshare", "--net", *run) for _ in range(4)]
    assert sorted(job.says("on ").out.split()[1] for job in jobs) == ["0", "1", "2", "3"]


def test_a_new_container_does_not_inherit_an_ended_ones_waiting_jobs(box, two_users):
    """The kernel gives it the same numbers for its namespaces, as soon as those are free."""
    show = [sys.executable, "-c", "from keep_gpu.storage import spool; print(spool.scope())"]
    container = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
    ended = [(job := box.spawn(*container, *show)).code or job.out for _ in range(6)]
    assert len({*ended}) == 6
