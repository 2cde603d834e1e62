"""Holds and commands of two versions on one machine, and the messages between them."""

import os
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest

from tests.release.names import GPU_STATUS, HOLD, missing
from tests.support import ALICE, GIB, KEEP_GPU, holds_about, until

# A process of its own, because a loan lasts for as long as the borrower has any descendant.
CLIENT = """
import ast, json, os, socket, sys
replies = []
for request in ast.literal_eval(sys.argv[2]):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\\0keep-gpu/{os.environ['KEEP_GPU_NAMESPACE']}/{sys.argv[1]}")
        connection.sendall(json.dumps(request).encode() + b"\\n")
        replies.append(json.loads(connection.makefile().readline()))
print(json.dumps(replies))
"""
SOCKET = f"hold/{os.getuid()}/a"
LEND = {"op": "lend", "command": "train", "mark": "unused", "target": 0}


def ask(box, name, *requests, **options):
    client = box.spawn(sys.executable, "-c", CLIENT, name, repr(requests), **options)
    assert client.code == 0, client.err
    return client.json


def reaches(box, name, state, env=None):
    until(lambda: box.holds(env=env).get(name, {}).get("state") == state, what=box.holds)


def hold(box, *arguments, env=None):
    running = box.start("--gpus", "0", "--name", "a", *arguments, env=env)
    reaches(box, "a", "holding")
    return running


def seconds_between(earlier, later):
    times = [datetime.strptime(each, "%Y-%m-%dT%H:%M:%SZ") for each in (earlier, later)]
    return (times[1] - times[0]).total_seconds()


def test_socket_names_and_orders(box):
    held, uuid = hold(box, "--for", "1h"), box.gpu(0)["uuid"]
    (status,) = ask(box, f"gpu/{uuid}/0", {"op": "status"})
    assert not missing(HOLD, status) + missing(GPU_STATUS, status["gpus"][0])
    assert (status["name"], status["state"], status["gpus"][0]["uuid"]) == ("a", "holding", uuid)

    waiter = box.start("--gpus", "0", "--name", "b", "--wait")
    reaches(box, "b", "waiting")
    ticket = rf"@keep-gpu/{box.env['KEEP_GPU_NAMESPACE']}/(queue/\d{{20}}-{waiter.pid})\n"
    (name,) = set(re.findall(ticket, Path("/proc/net/unix").read_text(errors="replace")))
    until(lambda: ask(box, name, {"op": "wants"})[0]["wants"] == [uuid])

    orders = [{"op": "extend", "seconds": 60.0}, {"op": "no-such-op"}, {"op": "stop"}]
    extended, refused, stopped = ask(box, SOCKET, *orders)
    assert seconds_between(status["expires_at"], extended["expires_at"]) == pytest.approx(60, abs=1)
    assert (refused["kind"], bool(refused["error"])) == ("SettingsError", True)
    assert (stopped["exiting"], held.code) == (True, 0)


def test_the_messages_of_a_loan(box):
    held, uuid, mark = hold(box), box.gpu(0)["uuid"], os.urandom(8).hex()
    job = box.spawn("sleep", "170", env={"_KEEP_GPU_JOB": mark})
    orders = [LEND, LEND, {"op": "return"}, LEND | {"mark": mark}, {"op": "vacate", "uuid": uuid}]
    replies = ask(box, SOCKET, *orders)
    assert [each.get("kind") for each in replies] == [None, "NotObtainedError", None, None, None]
    assert not missing("uuid context_bytes closes_context", replies[0]["gpus"][0])
    assert box.used()[0] < GIB

    # The borrower has gone, and only the mark tells the hold that its job has not.
    refused, stopped = ask(box, SOCKET, LEND, {"op": "stop"})
    assert (refused["kind"], stopped["after_job"]) == ("NotObtainedError", True)
    job.kill()
    assert held.code == 0


def test_another_user_is_refused(box, two_users):
    hold(box)
    assert ask(box, SOCKET, {"op": "stop"}, user=ALICE)[0]["kind"] == "NotPermittedError"
    box.run("stop", "a", user=ALICE, expect=77)


@pytest.fixture(params=["old hold", "new hold"])
def versions(request, box, released):
    """The `env` of the hold, and that of its neighbour."""
    current = {"PYTHONPATH": box.env.get("PYTHONPATH", "")}
    return (released, current) if request.param == "old hold" else (current, released)


def test_a_hold_is_seen_extended_and_stopped(box, versions):
    own, other = versions
    held = hold(box, "--for", "1h", "--note", "why", env=own)
    seen = box.holds(env=other)["a"]
    assert (seen["state"], seen["pid"], seen["note"]) == ("holding", held.pid, "why")
    assert [(gpu["index"], gpu["held_bytes"]) for gpu in seen["gpus"]] == [(0, GIB)]
    box.run("--gpus", "1", "--name", "a", env=other, expect=2)
    box.run("extend", "a", "1m", env=other)
    later = box.holds(env=other)["a"]["expires_at"]
    assert seconds_between(seen["expires_at"], later) == pytest.approx(60, abs=1)
    box.run("stop", "a", env=other)
    assert (box.used(), held.code) == ([0, 0], 0)


def test_a_hold_is_lent_and_stopped_while_lent(box, versions):
    own, other = versions
    held = hold(box, "--vram", "60GiB", env=own)
    borrow = ["run", "--hold", "a", "--"]
    echo = 'echo "$_KEEP_GPU_GRANTED_BY ${_KEEP_GPU_JOB:+marked}"; exec "$@"'
    # A `run` inside the job gets past the hold's claim only by reading what it was granted.
    nested = ["env", f"PYTHONPATH={own['PYTHONPATH']}", *KEEP_GPU, "run", "--gpus", "0", "true"]
    granted_by, marked = box.run(*borrow, "sh", "-c", echo, "-", *nested, env=other).out.split()
    assert (str(held.pid) in granted_by.split(","), marked) == (True, "marked")
    until(lambda: holds_about(box.used()[0], 60 * GIB))

    run = box.start(*borrow, *box.job_argv(gib=70), env=other)
    until(lambda: box.use_of(held.pid) is None and box.used()[0] >= 70 * GIB, what=lambda: run.err)
    box.run(*borrow, "true", env=other, expect=75)
    box.run("stop", "a", env=other)
    assert (box.holds(env=other)["a"]["state"], run.alive) == ("running", True)
    run.popen.terminate()
    assert held.code == 0
    until(lambda: box.used() == [0, 0])


def test_a_claim_alone_blocks(box, versions):
    own, other = versions
    box.machine.fault("exclusive")  # so that a lender leaves the card even while no job is on it
    hold(box, env=own)
    mark = os.urandom(8).hex()
    box.spawn("sleep", "170", env={"_KEEP_GPU_JOB": mark})
    ask(box, SOCKET, LEND | {"mark": mark}, {"op": "vacate", "uuid": box.gpu(0)["uuid"]})
    assert box.used() == [0, 0]  # so the telemetry gives nothing away
    box.run("run", "--gpus", "0", "--", "true", env=other, expect=75)
    box.run("run", "--gpus", "1", "--", "true", env=other)


def test_waiters_share_one_queue(box, versions):
    own, other = versions
    hold(box, env=other)
    # The second is ready long before the first, so only the queue keeps it back.
    for name, settle, env in [("first", "1.5", own), ("second", "0.01", other)]:
        box.start("--gpus", "0", "--name", name, "--wait", "--settle", settle, env=env)
        reaches(box, name, "waiting")
    box.run("stop", "a")
    until(lambda: any(each["state"] == "holding" for each in box.holds().values()))
    assert [box.holds()[name]["state"] for name in ("first", "second")] == ["holding", "waiting"]
    box.run("stop", "first")
    reaches(box, "second", "holding")
