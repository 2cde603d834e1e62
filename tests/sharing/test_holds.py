"""Seeing and ending holds, between processes and between users."""

import json
import math
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from keep_gpu import CudaGPUController, NotObtainedError, State, __version__
from keep_gpu.machine.protocol import NUMBER
from keep_gpu.units import parse_time
from tests.inside import inside
from tests.support import (
    ALICE,
    BOB,
    GIB,
    KEEP_GPU,
    MIB,
    SHRUNK_CONTEXT,
    UNYIELDING,
    holds_about,
    until,
)
from tests.terminal import Terminal


def address(box, name):
    return f"\0keep-gpu/{box.env['KEEP_GPU_NAMESPACE']}/{name}"


def test_start_status_extend_and_stop(box):
    note = "eval run, back at 3 [red]\x1b[2J"
    started = box.run("start", "--job-id", "exp", "--gpus", "1", "--for", "1h", "--note", note)
    assert started.out == "exp\n"
    assert holds_about(box.used()[1], GIB)
    log = box.folder / "keep-gpu/exp.log"
    assert "keep-gpu stop exp" in started.err

    hold = box.holds()["exp"]
    assert (hold["note"], hold["uid"]) == (note, os.getuid())
    assert hold["pid"] == box.gpu(1)["processes"][0]["pid"]
    assert 3600 <= parse_time(hold["expires_at"]) - parse_time(hold["started_at"]) < 3660
    assert (hold["phase"], hold["queue_position"]) == ("holding", None)
    assert hold["started_at"] <= hold["held_since"] < hold["expires_at"]
    until(lambda: 25 <= box.holds()["exp"]["gpus"][0]["own_utilization"] <= 35)
    varying = {"reason": "", "own_utilization": 30, "other_utilization": 0, "idle_since": None}
    assert hold["gpus"][0] | varying == {
        "index": 1,
        "uuid": box.gpu(1)["uuid"],
        "state": "working",
        "reason": "",
        "held_bytes": GIB,
        "engine": "driver",
        "attempts": 0,
        "shortfall_bytes": None,
        "own_utilization": 30,
        "other_utilization": 0,
        "promised_bytes": GIB,
        "context_bytes": SHRUNK_CONTEXT + 2 * MIB,
        "used_by_program": False,
        "other_users": [],
        "taken": False,
        "leaving": False,
        "idle_since": None,
        "gives_way": False,
        "expects_owner": False,
        "simulated": False,
    }
    detail = box.run("status", "exp").out
    assert r"back at 3 [red]\x1b[2J" in detail
    assert (hold["version"], __version__ in detail) == (__version__, True)
    for mask, index in [("1", 0), ("0", None)]:
        assert box.holds(env={"CUDA_VISIBLE_DEVICES": mask})["exp"]["gpus"][0]["index"] == index
    listed = box.run("list-gpus", "--json").json["gpus"][1]
    assert [(each["user"], each["hold"]) for each in listed["processes"]] == [(hold["user"], "exp")]

    box.run("extend", "exp", "2h")
    moved = parse_time(box.holds()["exp"]["expires_at"]) - parse_time(hold["expires_at"])
    assert abs(moved - 7200) <= 1
    assert "already have a hold or job named" in box.run("start", "--name", "exp", expect=2).err
    assert "did you mean 'exp'" in box.run("stop", "ex", expect=2).err

    box.run("stop", "exp")
    assert (box.used(), box.holds()) == ([0, 0], {})
    assert "released: stopped by" in log.read_text()


def test_start_fails_with_the_holds_own_message_and_code(box):
    job = box.job(0, gib=70)
    options = ["--gpus", "all", "--vram", "20GiB", "--max-retries", "0", *UNYIELDING]
    failed = box.run("start", *options, expect=75)
    assert "keep-gpu: GPU 0: attempt 1 of 1: 11.16 GiB short" in failed.err
    assert not list(box.folder.glob("keep-gpu/*.log"))
    assert (failed.out, box.used()) == ("", [box.use_of(job.pid)["bytes"], 0])


def test_a_started_hold_outlives_its_terminal_and_holds_no_pipe(box):
    script = 'name=$("$@" start); echo "got $name"; sleep 170'
    terminal = Terminal(box, "sh", "-c", script, "sh", *KEEP_GPU).shows("got hold-")
    terminal.hang_up()
    assert terminal.process.code == -signal.SIGHUP
    assert [hold["state"] for hold in box.holds().values()] == ["holding"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_start_leaves_nothing_and_is_no_success(box, number):
    job = box.job(1, gib=70)
    options = ["--gpus", "all", "--vram", "20GiB", "--interval", "3600", *UNYIELDING]
    starting = box.start("start", *options)
    until(lambda: box.used()[0] > 20 * GIB)
    assert starting.send(number).code == 128 + number
    assert (box.used(), box.holds()) == ([0, box.use_of(job.pid, 1)["bytes"]], {})


def test_a_start_that_is_stopped_before_it_holds_is_no_success(box):
    box.job(0, gib=70)
    options = ["--gpus", "all", "--vram", "20GiB", "--interval", "3600", *UNYIELDING]
    starting = box.start("start", "--name", "exp", *options)
    until(lambda: "exp" in box.holds())
    box.run("stop", "exp")
    assert (starting.code, starting.out) == (75, "")


def test_a_started_hold_has_our_folder_but_imports_nothing_from_it(box):
    (box.folder / "work").mkdir()
    (box.folder / "work/pickle.py").write_text("raise SystemExit(9)")
    main = "import os, keep_gpu.__main__ as m, sys; del sys.path[0]; os.chdir('work'); m.main()"
    assert box.spawn(sys.executable, "-c", main, "start", "--notify", "touch here").code == 0
    until((box.folder / "work/here").exists)


def test_start_works_from_a_folder_that_its_user_cannot_enter(box, two_users):
    (box.folder / "private").mkdir(0o700)
    as_alice = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups", *KEEP_GPU]
    env = {"XDG_STATE_HOME": str(box.folder / "alice")}
    assert box.spawn("env", "-C", "private", *as_alice, "start", env=env).code == 0


def test_namespaces_do_not_meet(box):
    box.hold("--name", "ours")
    assert box.holds(env={"KEEP_GPU_NAMESPACE": box.env["KEEP_GPU_NAMESPACE"] + " /x" * 50}) == {}


def test_only_the_owner_and_root_may_stop_or_extend(box, two_users):
    box.run("start", "--name", "exp", "--gpus", "0", "--for", "1h", user=ALICE)
    before = box.holds(user=BOB)["exp"]
    assert before["user"] == str(ALICE)
    for order in (["stop", "exp"], ["extend", "exp", "1h"], ["run", "--hold", "exp", "true"]):
        assert f"{ALICE}'s hold" in box.run(*order, user=BOB, expect=77).err
    box.run("start", "--name", "exp", "--gpus", "1", user=BOB)  # names are per user
    assert f"{ALICE}/exp or {BOB}/exp" in box.run("stop", "exp", expect=2).err
    box.run("stop", "--all")
    box.run("stop", "--all", user=BOB)
    assert box.holds()["exp"]["expires_at"] == before["expires_at"]
    box.run("stop", f"{ALICE}/exp")
    assert box.used() == [0, 0]


@pytest.mark.parametrize("occupant", ["job", "hold"])
def test_another_users_gpu_is_refused_skipped_or_shared(box, two_users, occupant):
    theirs = (
        box.job(0, 10, user=ALICE)
        if occupant == "job"
        else box.hold("--gpus", "0", "--vram", "10GiB", user=ALICE)
    )
    refused = box.run("--gpus", "0,1", user=BOB, expect=75).err
    assert f"1 of 2 GPUs is taken by {ALICE}" in refused
    why = box.run("list-gpus", "--json", user=BOB).json["gpus"][0]["reason"]
    assert all(words in why for words in (f"{ALICE}'s", f"pid {theirs.pid}", "used 10."))
    skipping = box.run("start", "--gpus", "all", "--name", "rest", user=BOB)
    assert "skipping GPU 0" in skipping.err
    assert [gpu["index"] for gpu in box.holds()["rest"]["gpus"]] == [1]
    box.hold("--gpus", "0", "--share", user=BOB)
    box.hold("--gpus", "0", "--share", user=ALICE)


def test_a_claim_outlasts_the_first_of_two_holds_and_needs_no_process_list(box, two_users):
    box.machine.fault("no-processes")
    first, _ = (
        box.hold("--gpus", "0", user=ALICE),
        box.hold("--gpus", "0", "--name", "second", user=ALICE),
    )
    first.kill()
    assert f"taken by {ALICE}" in box.run("--gpus", "0", user=BOB, expect=75).err


@pytest.mark.parametrize(
    "blindness", ["host-pids", "no-processes", pytest.param(None, marks=pytest.mark.box(amd=True))]
)
def test_where_owners_are_unknown_a_named_gpu_is_warned_of_and_others_skipped(box, blindness):
    if blindness:
        box.machine.fault(blindness)
    box.job(0, gib=10)
    assert "warning: GPU 0: " in box.run("--gpus", "0", "--for", "0.1s").err
    hold = box.hold()
    hold.says("skipping GPU 0")
    assert [bool(box.use_of(hold.pid, gpu)) for gpu in (0, 1)] == [False, True]


@inside
def test_a_context_manager_is_listed_can_be_stopped_and_follows_the_rules(box):
    with CudaGPUController(rank=0, name="notebook", note="preprocessing") as held:
        assert box.holds()["notebook"]["pid"] == os.getpid()
        with pytest.raises(NotObtainedError, match="GPU 0 is taken by you"):
            CudaGPUController(rank=0, wait_timeout=0.1).keep()
        CudaGPUController(rank=0, wait_timeout=0.1, share=True, duration=0.01).keep()
        box.run("stop", "notebook")
        assert held.status().state is State.RELEASED


@inside
def test_holding_works_without_sockets(box):
    def refuse(*_):
        raise OSError(97, "Address family not supported by protocol")

    socket.socket = refuse
    with CudaGPUController(wait=True) as held:
        assert held.status().held_bytes == GIB


def test_stopped_holders_show_as_unresponsive_with_their_gpus(box):
    holds = [box.hold("--gpus", str(gpu), "--name", f"h{gpu}", "--target", "0") for gpu in (0, 1)]
    holds[0].send(signal.SIGSTOP)
    listed = box.holds()
    assert [listed[name]["state"] for name in ("h0", "h1")] == ["unresponsive", "holding"]
    assert (listed["h0"]["pid"], listed["h0"]["gpus"][0]["index"]) == (holds[0].pid, 0)
    assert "kill -CONT" in box.run("stop", "--all", expect=1).err
    assert (holds[0].alive, holds[1].code) == (True, 0)


def test_bad_requests_harm_nobody(box):
    hold = box.hold("--name", "target")
    messages = [b"\xff\x00\n", b"[]\n", b"[" * 9999 + b"\n", b"x" * 10**6, b'{"op": "sta', b""]
    orders = [{"op": "extend", "seconds": math.nan}, {"op": ["lend"]}, {"op": "lend"}]
    orders = [order | {"protocol": NUMBER} for order in orders] + [{"op": "stop"}]
    messages += [f"{json.dumps(order)}\n".encode() for order in orders]
    with ExitStack() as open_sockets:
        for message in messages + [b"{"] * 200:
            client = open_sockets.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(address(box, f"hold/{os.getuid()}/target"))
            with suppress(OSError):
                client.sendall(message)
        assert (box.holds()["target"]["state"], box.holds()["target"]["expires_at"]) == (
            "holding",
            None,
        )
    box.run("stop", "target")
    assert (hold.code, "Traceback" in hold.err) == (0, False)


def test_bad_replies_harm_nobody(box):
    lies = {"name": "liar\x1b[2J", "phase": "holding", "pid": 1, "user": "somebody", "note": 5}
    lies |= {"protocol": NUMBER}
    lies |= {"expires_at": "9999-99-99T00:00:00Z", "gpus": [7, {"uuid": [], "held_bytes": 10**400}]}
    program = f"""
import socket, threading
def serve(name, reply):
    listener = socket.create_server({address(box, "")!r} + name, family=socket.AF_UNIX)
    def answer(kept=[]):
        while True:
            kept.append(listener.accept()[0])
            try: kept[-1].sendall(reply)
            except OSError: pass
    threading.Thread(target=answer).start()
lies = {json.dumps(lies).encode()!r} + b"\\n"
for number, reply in enumerate([b"\\xff\\n", b"x" * 10**6, b"{{", lies]):
    for folder in ("hold/0", "queue", "gpu/elsewhere"):
        serve(f"{{folder}}/{{number}}", reply)
print("ready", flush=True)"""
    impostor = box.spawn(sys.executable, "-c", program).says("ready")
    box.hold("--name", "honest", "--wait")
    listed = box.holds()
    assert [hold["state"] for hold in listed.values()].count("unresponsive") == 3
    liar = listed["liar\x1b[2J"]
    assert (liar["pid"], liar["user"]) == (impostor.pid, listed["honest"]["user"])
    assert (liar["note"], liar["expires_at"], liar["gpus"][0]["held_bytes"]) == (None, None, None)
    assert "\x1b" not in box.run("status").out


def test_a_forked_child_does_not_keep_a_dead_hold_listed(box):
    program = """
import os, time, keep_gpu
keep_gpu.CudaGPUController(name="parent").keep()
if not os.fork():
    print(os.getpid(), "forked", flush=True)
time.sleep(170)"""
    parent = box.spawn(sys.executable, "-c", program).says("forked")
    assert parent.send(signal.SIGKILL).code == -signal.SIGKILL
    assert Path("/proc", parent.out.split()[0]).exists()
    assert box.holds() == {}
    box.hold("--count", "2")
