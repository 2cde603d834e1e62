"""Other users' sockets, tight limits, closed streams and other odd surroundings."""

import json
import signal
import sys
import time

import pytest

from keep_gpu import CudaGPUController, holds
from keep_gpu.machine.protocol import NUMBER
from keep_gpu.units import parse_time
from tests.inside import inside
from tests.sharing.test_holds import address
from tests.support import ALICE, BOB, KEEP_GPU, until

# Takes a name as soon as it is free, and gives everybody one reply.
SQUATTER = """
import socket, sys, time
print("ready", flush=True)
while True:
    try:
        listener = socket.create_server("\\0" + sys.argv[1], family=socket.AF_UNIX)
        break
    except OSError:
        time.sleep(0.001)
print("bound", flush=True)
while True:
    with listener.accept()[0] as caller:
        try: caller.recv(9999); caller.sendall(sys.argv[2].encode() + b"\\n")
        except OSError: pass
"""


def squat(box, name, reply, **options):
    argv = [sys.executable, "-c", SQUATTER, address(box, name)[1:], json.dumps(reply)]
    return box.spawn(*argv, **options).says("ready")


def shell(box, script, *arguments, **options):
    return box.spawn("bash", "-c", script, "bash", *KEEP_GPU, *arguments, **options)


def test_a_borrower_takes_no_loan_from_whoever_has_bound_its_ended_holds_name(box, two_users):
    hold = box.hold("--gpus", "0", "--name", "exp", user=ALICE)
    box.start("run", "--hold", "exp", "sleep", "170", user=ALICE)
    hold.reaches("lent")
    waiting = box.start("run", "--hold", "exp", "--wait", "touch", "ran", user=ALICE)
    waiting.reaches("queued").send(signal.SIGSTOP)  # so that the squatter is there first
    loan = {"gpus": [{"uuid": box.gpu(1)["uuid"], "context_bytes": 0, "closes_context": True}]}
    squatter = squat(box, f"hold/{ALICE}/exp", loan, user=BOB)
    hold.kill()
    squatter.says("bound")
    waiting.send(signal.SIGCONT)
    assert (waiting.code, (box.folder / "ran").exists()) == (75, False)


def test_a_squatted_name_still_allows_only_one_own_hold(box, two_users):
    squat(box, f"hold/{ALICE}/exp", {}, user=BOB).says("bound")
    box.hold("--gpus", "0", "--name", "exp", user=ALICE)
    box.run("--gpus", "1", "--name", "exp", user=ALICE, expect=2)


def test_a_ticket_that_blocks_a_card_shows_whose_it_is(box, two_users):
    wants = {"wants": [box.gpu(0)["uuid"]]}
    squat(box, "queue/0", wants, user=BOB).says("bound")
    assert f"an earlier request of {BOB}'s" in box.run("--gpus", "0", expect=75).err


def test_a_newline_in_a_reply_forges_no_line(box):
    forged = "x\nStopped exp."
    reply = {"name": "liar", "phase": "holding", "error": forged, "protocol": NUMBER}
    squat(box, "hold/0/liar", reply).says("bound")
    assert box.run("stop", "liar", expect=1).err.splitlines() == ["keep-gpu: x", "  Stopped exp."]


def test_another_users_connect_loop_does_not_lock_the_owner_out(box, two_users):
    box.hold("--name", "exp", "--for", "1h", user=ALICE)
    flood = f"""
import collections, socket
kept = collections.deque(maxlen=900)
print("flooding", flush=True)
for _ in range(3_000_000):
    kept.append(socket.socket(socket.AF_UNIX))
    kept[-1].connect({address(box, f"hold/{ALICE}/exp")!r})"""
    flooder = box.spawn(sys.executable, "-c", flood, user=BOB).says("flooding")
    for _ in range(4):
        box.run("extend", "exp", "1h", user=ALICE)
    assert flooder.alive


def test_idle_connections_do_not_lock_out_an_owner_with_few_descriptors(box, two_users):
    low = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *KEEP_GPU, "--gpus", "0", "--name", "exp"]
    box.spawn(*low, user=ALICE).reaches("holding")
    connect = f"""
import socket, time
kept = [socket.socket(socket.AF_UNIX) for _ in range(400)]
[each.connect({address(box, f"hold/{ALICE}/exp")!r}) for each in kept]
print("connected", flush=True)
time.sleep(170)"""
    box.spawn(sys.executable, "-c", connect, user=BOB).says("connected")
    box.run("extend", "exp", "1h", user=ALICE)


@pytest.mark.box(gpus=0)
def test_a_low_limit_on_open_files_hides_no_hold(box):
    program = """
import time, keep_gpu
kept = [keep_gpu.GlobalGPUController(simulate=1, target_utilization=0) for _ in range(70)]
print([each.keep() for each in kept] and "held", flush=True)
time.sleep(170)"""
    box.spawn(sys.executable, "-c", program).says("held")
    assert shell(box, 'ulimit -n 40; "$@" stop --all').code == 0
    assert box.holds() == {}


@pytest.mark.box(gpus=0)
def test_a_waiter_for_64_gpus_behind_a_long_name_still_answers(box):
    box.hold("--simulate", "64", "--target", "0", "--name", "实验" * 8, "--note", "实" * 500)
    waiting = box.start("--simulate", "64", "--wait", "--name", "प्रयोग", "--note", "😀" * 500)
    waiting.reaches("queued")
    assert len(box.holds()["प्रयोग"]["gpus"]) == 64
    box.run("stop", "प्रयोग")


def test_closed_streams_harm_neither_a_hold_nor_a_job(box):
    assert shell(box, '"$@" --for 0.1s >&- <&-').code == 0
    job = "echo noise >&2; readlink /proc/$PPID/fd/2"
    done = shell(box, '"$@" 2>&-', "run", "sh", "-c", job)
    assert (done.code, done.out) == (0, "/dev/null\n")


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_output_that_cannot_be_written_is_a_failure(box, redirection):
    done = shell(box, f'env -u PYTHONUNBUFFERED "$@" status --json {redirection}')
    assert (done.code, "cannot write the output" in done.err) == (1, True)


def test_without_a_home_no_folder_is_made_up(box, two_users):
    done = shell(box, 'env -u HOME -u XDG_STATE_HOME "$@" start', user=ALICE)
    assert (done.code, "XDG_STATE_HOME" in done.err, (box.folder / "~").exists()) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    "text",
    ["gpus = " + "[" * 5000 + "]" * 5000, "count = " + "9" * 5000, "count = 0x" + "f" * 5000],
    ids=["nested", "decimal", "hexadecimal"],
)
def test_an_absurd_config_is_exit_2(box, text):
    (box.folder / "hold.toml").write_text(text)
    assert "hold.toml" in box.run("--config", "hold.toml", expect=2).err


@pytest.mark.parametrize(
    "line",
    [
        "--config ~nosuch/x",
        "run --report ~nosuch/x true",
        "runpod pods --env-file ~nosuch/x",
        "usage --ledger ~nosuch/x",
        "serve --port 0 --ledger ~nosuch/x",
    ],
)
def test_an_unknown_home_is_exit_2(box, line):
    assert "~nosuch" in box.run(*line.split(), expect=2).err


def test_a_notify_command_is_ended_even_after_its_hold(box):
    program = """
import keep_gpu.__main__, keep_gpu.system.notify as notify
notify.TIMEOUT_SECONDS = 3
keep_gpu.__main__.main()"""
    command = "grep -q ended && { sleep 170 & echo $! > draft; mv draft pid; wait; }"
    assert box.spawn(sys.executable, "-c", program, "--for", "0.1s", "--notify", command).code == 0
    until((box.folder / "pid").exists)
    command_line = f"/proc/{int((box.folder / 'pid').read_text())}/cmdline"
    until(lambda: box.spawn("grep", "-qs", "sleep", command_line).code)


@inside
def test_a_step_of_the_clock_leaves_the_time_left_right(box):
    with CudaGPUController(duration="1h"):
        time.time = lambda now=time.time: now() + 86400
        assert 3500 < parse_time(holds()[0].expires_at) - time.time() <= 3600
