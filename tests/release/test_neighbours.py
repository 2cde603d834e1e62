"""Holds and commands of two versions on one machine, and the messages between them."""

import os
import re
import resource
import signal
import sys
import time
import zlib
from datetime import datetime
from pathlib import Path

import pytest

from tests.release.names import HELD_GPU, HOLD, missing
from tests.release.source import RELEASES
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
RLIMIT_LOCKS = 10  # Python has no name for it
SOCKET = f"hold/{os.getuid()}/a"
LEND = {"op": "lend", "command": "train", "mark": "unused", "target": 0}

every_release = pytest.mark.parametrize("release", RELEASES)


def ask(box, name, *requests, **options):
    client = box.spawn(sys.executable, "-c", CLIENT, name, repr(requests), **options)
    assert client.code == 0, client.err
    return client.json


def reaches(running, state):
    """The first release has no phases."""
    return running.until(lambda status: status["state"] == state)


def hold(box, *arguments, env=None):
    return reaches(box.start("--gpus", "0", "--name", "a", *arguments, env=env), "holding")


def tickets(box):
    pattern = rf"@keep-gpu/{box.env['KEEP_GPU_NAMESPACE']}/(queue/.*)"
    return set(re.findall(pattern, Path("/proc/net/unix").read_text(errors="replace")))


def seconds_between(earlier, later):
    times = [datetime.strptime(each, "%Y-%m-%dT%H:%M:%SZ") for each in (earlier, later)]
    return (times[1] - times[0]).total_seconds()


def test_socket_names_and_orders(box):
    held, uuid = hold(box, "--for", "1h"), box.gpu(0)["uuid"]
    (status,) = ask(box, f"gpu/{uuid}/0", {"op": "status"})
    assert not missing(HOLD, status) + missing(HELD_GPU, status["gpus"][0])
    assert (status["name"], status["state"], status["gpus"][0]["uuid"]) == ("a", "holding", uuid)

    waiter = reaches(box.start("--gpus", "0", "--name", "b", "--wait"), "waiting")
    (name,) = until(lambda: tickets(box))
    assert re.fullmatch(rf"queue/\d{{20}}-{waiter.pid}", name)
    until(lambda: ask(box, name, {"op": "wants"})[0]["wants"] == [uuid])
    at_ns = time.monotonic_ns()
    wanted, _ = ask(box, name, {"op": "wants"}, {"op": "requeue", "uuids": [uuid], "at_ns": at_ns})
    assert wanted["shares"] is False
    until(lambda: tickets(box) == {name.replace("/", f"/{at_ns:020d}-")})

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


def test_the_messages_of_loans_side_by_side(box):
    held = box.hold("--name", "a")
    first, second = (box.gpu(index)["uuid"] for index in (0, 1))
    mark = os.urandom(8).hex()
    job = box.spawn("sleep", "170")
    # The mark's other form, which a job keeps when it clears its environment.
    limit = 2**32 + zlib.crc32(mark.encode())
    resource.prlimit(job.pid, RLIMIT_LOCKS, (limit, limit))
    one = LEND | {"uuids": [], "count": 1, "patience_seconds": 0, "in_process": False}
    named, started, left, returned, again, too_many = ask(
        box,
        SOCKET,
        one | {"mark": mark, "uuids": [second], "count": None},
        {"op": "job_started", "mark": mark},
        one | {"in_process": True},
        {"op": "return", "mark": "unused"},
        one | {"patience_seconds": 20},
        one | {"count": 3},
    )
    lent = [[gpu["uuid"] for gpu in reply["gpus"]] for reply in (named, left, again)]
    assert lent == [[second], [first], [first]]
    assert ["error" in reply for reply in (started, returned)] == [False, False]
    assert too_many["kind"] == "NeverFitsError"

    orders = [one | {"uuids": [second]}, {"op": "stop", "reason": "why"}, one]
    busy, stopped, refused = ask(box, SOCKET, *orders)
    assert (busy["kind"], busy["final"]) == ("NotObtainedError", False)
    assert (stopped["after_job"], held.status["phase"]) == (True, "draining")
    assert (refused["kind"], refused["final"]) == ("NotObtainedError", True)
    job.kill()
    assert held.code == 0


def test_a_hold_yields_to_its_owner_and_ends_with_its_caller(box):
    held = hold(box)
    assert "error" not in ask(box, SOCKET, {"op": "yield_to_owner"})[0]
    box.job()
    held.has_gpu("yielded")
    assert "error" not in ask(box, SOCKET, {"op": "end_with_caller"})[0]
    assert held.code == 0


def test_another_user_is_refused(box, two_users):
    hold(box)
    assert ask(box, SOCKET, {"op": "stop"}, user=ALICE)[0]["kind"] == "NotPermittedError"
    box.run("stop", "a", user=ALICE, expect=77)


@every_release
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


@every_release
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


@every_release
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


@every_release
def test_waiters_share_one_queue(box, versions):
    own, other = versions
    held, waiters = hold(box, env=other), []
    # The second is ready long before the first, so only the queue keeps it back.
    for name, settle, env in [("first", "1.5", own), ("second", "0.01", other)]:
        waiter = box.start("--gpus", "0", "--name", name, "--wait", "--settle", settle, env=env)
        waiters.append(reaches(waiter, "waiting"))
    held.send(signal.SIGTERM)
    until(lambda: any(each.status["state"] == "holding" for each in waiters))
    assert [each.status["state"] for each in waiters] == ["holding", "waiting"]
    waiters[0].send(signal.SIGTERM)
    reaches(waiters[1], "holding")
