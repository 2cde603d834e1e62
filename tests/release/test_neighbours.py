"""Holds of two versions on one machine never claim one card, and wait in one queue."""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path

from tests.release import stand_in
from tests.release.names import HELD_GPU, HOLD, missing
from tests.release.restore import STORED
from tests.support import steadily, until


def old_hold(box):
    """It has claimed GPU 0. It has no memory there, so the telemetry gives nothing away."""
    names = [f"hold/{os.getuid()}/old", f"gpu/{box.gpu(0)['uuid']}/0"]
    return _stand_in(box, "status-holding.json", names)


def old_waiter(box):
    """It waits for GPU 0."""
    names = [f"hold/{os.getuid()}/next", f"queue/{time.monotonic_ns():020d}-{{pid}}"]
    return _stand_in(box, "status-queued.json", names)


def _stand_in(box, status, names):
    argv = [sys.executable, stand_in.__file__, STORED / "51f8d42" / status, *names]
    return box.spawn(*argv).says("listening")


def sockets(box, folder):
    pattern = rf"@keep-gpu/{box.env['KEEP_GPU_NAMESPACE']}/({folder}/.*)"
    return set(re.findall(pattern, Path("/proc/net/unix").read_text(errors="replace")))


def ask(box, name, operation):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(f"\0keep-gpu/{box.env['KEEP_GPU_NAMESPACE']}/{name}")
        connection.sendall(json.dumps({"op": operation}).encode() + b"\n")
        with connection.makefile() as reply:
            return json.loads(reply.readline())


def test_our_holds_and_claims_have_the_frozen_names_and_say_their_status(box):
    box.hold("--gpus", "0", "--name", "a")
    uuid = box.gpu(0)["uuid"]
    for folder, name in [("hold", f"hold/{os.getuid()}/a"), ("gpu", f"gpu/{uuid}/0")]:
        assert sockets(box, folder) == {name}
        status = ask(box, name, "status")
        assert not missing(HOLD, status) + missing(HELD_GPU, status["gpus"][0])
        assert (status["name"], status["state"]) == ("a", "holding")
        assert status["gpus"][0]["uuid"] == uuid


def test_our_tickets_have_the_frozen_names_and_say_what_they_want(box):
    old_hold(box)
    before = time.monotonic_ns()
    waiter = box.start("--gpus", "0", "--name", "b", "--wait").reaches("queued")
    (name,) = until(lambda: sockets(box, "queue"))
    joined = re.fullmatch(rf"queue/(\d{{20}})-{waiter.pid}", name)[1]
    assert before < int(joined) < time.monotonic_ns()
    until(lambda: ask(box, name, "wants")["wants"] == [box.gpu(0)["uuid"]])
    assert ask(box, name, "wants")["shares"] is False
    assert ask(box, name, "status")["state"] == "waiting"


def test_its_claim_blocks_ours_until_it_has_gone(box):
    old = old_hold(box)
    box.run("run", "--gpus", "0", "true", expect=75)
    other = box.hold("--count", "1")
    assert [gpu["index"] for gpu in other.status["gpus"]] == [1]
    waiter = box.start("--gpus", "0", "--wait", "--settle", "0.01").reaches("queued")
    steadily(lambda: waiter.status["phase"] == "queued")
    assert (old.alive, box.used()[0]) == (True, 0)
    old.kill()
    waiter.reaches("holding")


def test_its_earlier_ticket_keeps_the_gpu_that_it_wants(box):
    old = old_waiter(box)
    box.run("run", "--gpus", "0", "true", expect=75)
    box.run("run", "--gpus", "1", "true")
    waiter = box.start("--gpus", "0", "--wait", "--settle", "0.01").reaches("queued")
    steadily(lambda: waiter.status["phase"] == "queued")
    assert old.alive
    assert box.holds()[waiter.status["name"]]["queue_position"] == 2
    assert "unresponsive" not in box.run("status").out
    old.kill()
    waiter.reaches("holding")


def test_its_later_ticket_does_not_keep_a_gpu_from_ours(box):
    old = old_hold(box)
    waiter = box.start("--gpus", "0", "--wait", "--settle", "0.01").reaches("queued")
    until(lambda: sockets(box, "queue"))
    old_waiter(box)
    old.kill()
    waiter.reaches("holding")


def test_an_old_hold_is_one_row_and_any_order_says_to_restart_it(box):
    old = old_hold(box)
    row = box.holds()["old"]
    assert (row["pid"], row["uid"], row["version"]) == (old.pid, os.getuid(), "0.2.0")
    assert (row["held_since"], [gpu["index"] for gpu in row["gpus"]]) == (None, [0])
    assert box.run("status").out.count("other version") == 2  # its state, and the reason
    for line in ["stop old", "extend old 1h", "wait old", "env old", "run --hold old true"]:
        assert f"Restart it: end it with `kill {old.pid}`" in box.run(*line.split(), expect=1).err
