"""The server as a process: its start, its streams, its timeouts and its end."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from keep_gpu.system import processes
from tests.mcp_server.agent import command_after, connect
from tests.support import GIB, holds_about, until

pytestmark = pytest.mark.xdist_group("mcp")

IMPATIENT = """
from keep_gpu.mcp import arguments
arguments.ORDER_SECONDS = 1
"""
# A library that prints, and a disk that hangs.
TROUBLED = """
import os, threading
from keep_gpu.storage import history
from keep_gpu.mcp import arguments
arguments.CALL_SECONDS = 1

def records(name, since):
    os.write(1, b"noise without a newline")
    if "stuck" in name:
        threading.Event().wait()
    raise OSError("a bug")

history.records = records
"""


def test_without_the_sdk_one_line_says_how_to_get_it_and_help_still_works(make_box):
    box, command = make_box(0), command_after("import sys; sys.modules['mcp'] = None")
    refused = box.spawn(*command, "mcp")
    assert (refused.code, refused.out, refused.err.count("\n")) == (69, "", 1)
    assert 'pip install ".[mcp]"' in refused.err
    helped = box.spawn(sys.executable, "-X", "importtime", "-m", "keep_gpu", "--help")
    assert helped.code == 0
    assert "coding agents" in helped.out
    assert "pydantic" not in helped.err


def test_a_hold_obeys_the_mask_and_outlives_a_server_of_the_older_protocol(box):
    script = box.folder / "bin" / "keep-gpu"
    script.parent.mkdir()
    script.write_text("from keep_gpu.__main__ import main; main()")
    mask = {"CUDA_VISIBLE_DEVICES": "1"}
    with connect(box, mask, [sys.executable, script], mode="legacy") as agent:
        assert [gpu["index"] for gpu in agent.call("list_gpus")["gpus"]] == [0]
        started = agent.call("start_hold", gpus=[0], vram="2GiB", name="kept")
    assert started["run"] == f"{script} run --hold kept --"
    assert started["variables"]["CUDA_VISIBLE_DEVICES"] in ("1", box.gpu(1)["uuid"])
    assert box.holds()["kept"]["state"] == "holding"
    assert holds_about(box.used()[1], 2 * GIB)


def test_a_hold_outlives_a_client_that_ends_the_servers_descendants(box):
    command = command_after("import os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))")
    with connect(box, command=command) as agent:
        agent.call("start_hold", name="kept")
        ended = processes.descendants([int((box.folder / "pid").read_text())])
        for process in ended:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    until(lambda: all(process.has_ended() for process in ended))
    assert {name: hold["state"] for name, hold in box.holds().items()} == {"kept": "holding"}


def test_a_start_that_retries_and_a_stop_that_drags_on_return_early(box):
    filler = box.job(gpu=0, gib=75)
    retrying = {
        "KEEP_GPU_INTERVAL": "0.2",
        "KEEP_GPU_MAX_RETRIES": "5000",
        "KEEP_GPU_YIELD_TO": "none",
    }
    stubborn = ["sh", "-c", "trap '' TERM; echo started; exec sleep 170"]
    with connect(box, retrying, command_after(IMPATIENT)) as agent:
        started = agent.call("start_hold", gpus="0", vram="20GiB", name="full")
        assert (started["state"], started["run"]) == ("pending", None)
        agent.call("start_hold", gpus="1", name="exp")
        until(lambda: agent.call("wait", name="exp")["state"] == "ready")
        box.start("run", "--hold", "exp", "--name", "slow", "--kill-after", "2m", *stubborn).says(
            "started"
        )
        assert agent.call("stop", name="slow")["outcome"] == "stopping"
        until(lambda: "of 5001" in str(agent.call("status")))
        assert agent.call("wait", name="full", timeout_seconds=0)["state"] == "pending"
        filler.kill()
        assert agent.call("wait", name="full")["state"] == "ready"


def test_noise_a_bug_and_a_hang_each_leave_the_connection_working(make_box):
    simulated = {"KEEP_GPU_SIMULATE": "3"}
    with connect(make_box(0), simulated, command_after(TROUBLED), read_timeout_seconds=30) as agent:
        assert "unexpected OSError: a bug" in agent.error("history")
        assert "no answer in" in agent.error("history", name="stuck")
        assert [gpu["simulated"] for gpu in agent.call("list_gpus")["gpus"]] == [True] * 3


def test_a_signal_ends_it_although_stdin_is_open(make_box):
    pytest.importorskip("mcp")
    server = make_box(0).start("mcp", stdin=subprocess.PIPE)
    with server.popen.stdin as stdin:
        stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        stdin.flush()
        assert server.says('"id":1').send(signal.SIGTERM).code == 130
    assert "Traceback" not in server.err
