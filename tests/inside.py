"""Run a test's body inside its box, where the simulator lies beneath the real libraries.

The simulator must be preloaded, so the body needs another process. Importing torch takes
seconds, so a server imports it once and forks for each test, before any GPU is touched.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tests.gpusim import gpusim
from tests.support import ROOT, Box

_servers = {}


def _server(box, torch):
    key = (box.env.get("LD_PRELOAD"), box.env.get("PYTHONPATH"), torch)
    if key not in _servers:
        _servers[key] = server = subprocess.Popen(
            [sys.executable, "-m", "tests.inside", *["torch"] * torch],
            cwd=ROOT,
            env=box.env | {"KEEP_GPU_NAMESPACE": "test-server"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Linux may share the cores by session, as among the commands
        )
        atexit.register(_end, server)
    return _servers[key]


def _end(server):
    os.killpg(server.pid, signal.SIGKILL)  # Ctrl-C does not reach a body that is still running
    server.communicate()


def inside(test):
    """The test takes `box`, and otherwise only plain values. `box.torch` says if it needs that."""

    @functools.wraps(test)
    def outside(box, **values):
        server = _server(box, getattr(box, "torch", False))
        log = box.folder / "inside.log"
        order = [test.__module__, test.__name__, str(box.folder), box.env, values, str(log)]
        print(json.dumps(order), file=server.stdin, flush=True)
        if json.loads(server.stdout.readline()) != 0:
            pytest.fail(log.read_text(), pytrace=False)

    outside.runs_inside = True
    return outside


def _run(module, name, folder, env, values, log):
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(env)
    state = env.get("GPUSIM_STATE")
    box = Box(Path(folder), env, gpusim.Machine(Path(state), env) if state else None)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(box, **values)
    except BaseException as error:
        frames = error.__traceback__.tb_next  # this frame has the whole environment in its locals
        shown = traceback.TracebackException(type(error), error, frames, capture_locals=True)
        for frame in shown.stack:
            frame.locals = frame.locals if frame.name == name else None
        print("".join(line[:2000] for line in shown.format()), flush=True)
        return 1
    return 0


def _serve():
    import faulthandler

    for name in [*sys.argv[1:], "keep_gpu.api.controllers", "keep_gpu.api.handles"]:
        importlib.import_module(name)
    gc.freeze()  # or each child's collections would copy all that memory
    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        else:
            faulthandler.dump_traceback_later(150, exit=True)
            os._exit(_run(*json.loads(line)))


if __name__ == "__main__":
    _serve()
