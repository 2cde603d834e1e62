"""Snapshots of a machine on which holds and tickets come and go."""

import signal
import sys
from contextlib import closing

import pytest

from keep_gpu.gpus.detect import find_backend
from keep_gpu.machine.snapshot import Sampler
from tests.inside import inside
from tests.sharing.test_surroundings import squat
from tests.support import BOB, need_torch, until
from tests.web.served import Served

# Its context outlasts its hold, as that of a program which is exiting does.
TORCH_HOLD = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from keep_gpu import CudaGPUController
with CudaGPUController(rank=0, vram_to_keep="1GiB", engine="torch"):
    print("held", flush=True)
    signal.sigwait([signal.SIGUSR1])
print("let go", flush=True)
time.sleep(170)"""


@pytest.fixture
def with_torch():
    need_torch()


@pytest.mark.usefixtures("with_torch")
@inside
def test_a_process_is_use_only_once_it_has_outlasted_its_hold_by_two_samples(box):
    program = box.spawn(sys.executable, "-c", TORCH_HOLD).says("held")
    with closing(Sampler(find_backend())) as sampler:
        until(lambda: sampler.take().gpus[0].activity == "idle")
        program.send(signal.SIGUSR1).says("let go")
        gpus = [sampler.take().gpus[0] for _ in range(3)]
    assert [[each.pid for each in gpu.processes] for gpu in gpus] == [[program.pid]] * 3
    assert [gpu.activity for gpu in gpus] == ["free", "free", "used"]
    assert gpus[0].real_utilization == 0


def test_a_ticket_of_no_hold_is_in_the_queue_with_its_owner(box, two_users):
    server = Served(box)
    squatter = squat(box, "queue/0", {"wants": [box.gpu(0)["uuid"]]}, user=BOB).says("bound")
    squat(box, "queue/00", {"wants": []}).says("bound")  # it blocks nothing
    (ticket,) = server.sees(lambda now: now["holds"])["holds"]
    assert (ticket["pid"], ticket["uid"], ticket["user"]) == (squatter.pid, BOB, str(BOB))
    assert (ticket["phase"], [gpu["index"] for gpu in ticket["gpus"]]) == ("queued", [0])
    assert f"pid {squatter.pid}" in box.run("status").out

    box.start("--gpus", "0", "--wait", "--name", "next").reaches("queued")
    places = {name: hold["queue_position"] for name, hold in box.holds().items()}
    assert places == {"?": 1, "next": 2}
    squatter.kill()
    server.sees(lambda now: [hold["name"] for hold in now["holds"]] == ["next"])


@pytest.mark.box(gpus=0)
@inside
def test_waiters_that_come_and_go_are_listed_once_and_as_themselves(box):
    box.hold("--simulate", "1", "--name", "exp")
    box.start("--simulate", "1", "--wait", "--name", "first").reaches("queued")
    program = """
import keep_gpu
for _ in range(30):
    try:
        keep_gpu.GlobalGPUController(simulate=1, wait=True, wait_timeout=0.05).keep()
    except keep_gpu.NotObtainedError:
        pass"""
    waiters, seen = box.spawn(sys.executable, "-c", program), set()
    with closing(Sampler(None)) as sampler:
        while waiters.alive:
            names = [hold.name for hold in sampler.take().holds]
            assert len(names) == len(set(names))
            seen.update(names)
    assert waiters.code == 0, waiters.err
    assert len(seen) > 2
    assert "?" not in seen
