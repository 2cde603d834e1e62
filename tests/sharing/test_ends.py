"""Until when, as `status` and the page answer it."""

import re
import time

import pytest

from keep_gpu import HeldGPU, HoldStatus, Phase
from keep_gpu.machine.listing import lines_of
from keep_gpu.status import Asked
from keep_gpu.units import parse_time
from tests.support import BOB, until

HOUR, NEVER = 3600, float("inf")


@pytest.mark.parametrize(
    ("free_at", "asked", "served"),
    [
        ([1, 5], [(1, 2), (1, None), (1, 1), (2, 1)], [1, 3, 5, None]),
        ([1, 5], [(2, 1), (1, 1)], [None, None]),  # others may have the first GPU meanwhile
        ([0, 0.1], [(2, 1), (1, 1)], [0.1, 1.1]),
        ([2, NEVER], [(1, 1), (2, 1), (1, 1)], [2, None, None]),
        ([1, 2], [None, (1, 1)], [None, None]),  # it does not say what it wants
    ],
)
def test_a_waiter_is_told_by_when_the_known_ends_serve_it(free_at, asked, served):
    gpus = {f"GPU-{index}": hours * HOUR for index, hours in enumerate(free_at)}
    waiters = [
        HoldStatus(
            uid=place,
            phase=Phase.QUEUED,
            queue_position=place,
            gpus=tuple(HeldGPU(uuid=uuid) for uuid in gpus),
            asked=each and Asked(each[0], "1 GiB", each[1] and each[1] * HOUR),
        )
        for place, each in enumerate(asked, 1)
    ]
    (line,) = lines_of(waiters, gpus, 0)
    assert [each.served_by and parse_time(each.served_by) / HOUR for each in line.waiters] == served


@pytest.mark.box(gpus=3)
def test_status_has_each_end_and_each_turn(box, two_users):
    box.hold("--name", "exp", "--gpus", "0", "--for", "9h")
    idle = box.hold("--name", "idler", "--gpus", "1", "--for", "9h", "--idle-timeout", "50m")
    box.run("run", "--detach", "--name", "own", "--gpus", "2", "--timeout", "2h", "sleep", "170")
    for name in ("t1", "t2", "t3"):
        timeout = ["--timeout", "1h"] * (name != "t2")
        box.run("run", "--hold", "exp", "--detach", "--name", name, *timeout, "sleep", "170")
    box.run(
        "start",
        "--name",
        "big",
        "--count",
        "1",
        "--vram",
        "70GiB",
        "--for",
        "3h",
        "--wait",
        user=BOB,
    )
    box.run("start", "--name", "all", "--count", "3", "--wait")
    idle.until(lambda status: status["idle_at"])
    screen = box.run("status").out
    for line in [
        r"exp +lent +(9h|8h59m)",
        r"t1 on exp +running +(1h|59m)",
        r"idler +held, idle +(50|49)m if idle",
        r"own +running +(2h|1h59m)",
        r"big +1 GPU, 70 GiB, 3 h +\S+ +within (2h|1h59m)",
        r"all +3 GPUs, 1 GiB +\S+ +unknown",
        r"t2 +all GPUs +\S+ +within (1h|59m)",
        r"t3 +all GPUs, 1 h +\S+ +unknown",
    ]:
        assert re.search(line, screen), screen
    box.run("stop", "t1")
    until(lambda: re.search(r"t2 on exp +running +no end", box.run("status").out))
    assert abs(parse_time(box.holds()["own"]["timeout_at"]) - time.time() - 2 * HOUR) < 100


def test_a_gpu_that_is_left_to_a_waiter_does_not_read_as_free(box):
    box.job(gpu=0)
    box.run("start", "--name", "big", "--count", "2", "--wait")
    assert re.search(r"kept +kept for \w+'s big", box.run("status").out)
    gpu = box.run("list-gpus", "--json").json["gpus"][1]
    assert (gpu["free"], gpu["word"], gpu["activity"]) == (False, "kept", "free")
    box.run("start", "--gpus", "1", expect=75)


def test_a_hold_that_stops_when_done_ends_with_its_job(box, two_users):
    box.hold("--name", "exp", "--for", "9h")
    box.run("run", "--hold", "exp", "--detach", "--timeout", "1h", "sleep", "170")
    box.run("stop", "exp", "--when-done")
    box.run("start", "--name", "next", "--count", "1", "--wait", user=BOB)
    screen = box.run("status").out
    assert re.search(r"exp +lent +after jobs(?s:.*)next .* within (1h|59m)", screen), screen
    box.run("run", "--hold", "exp", "--detach", "true")
    screen = box.run("status").out
    assert re.search(r"exp +lent +jobs or (9h|8h59m)(?s:.*)exp: exp is already lent", screen)


def test_a_job_that_names_a_busy_gpu_of_its_hold_is_not_promised_an_idle_one(box):
    box.hold("--name", "exp")
    for name in ("t1", "t2"):
        box.run("run", "--hold", "exp", "--gpus", "0", "--detach", "--name", name, "sleep", "170")
    assert re.search(r"t2 +1 GPU +\S+ +unknown", box.run("status").out)
