"""Processes that are forked from a server which has done the slow imports once.

Starting Python and importing keep-gpu takes most of a short command's time, and importing torch
takes seconds. A server never touches a GPU, so its children still find the driver unstarted.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

# What a process reads as it starts, so that a forked one cannot have other values than its server.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ")
# keep-gpu loads these only on demand, and a child must be able to tell whether it has.
_NOT_PRELOADED = (
    "torch",
    "pyrsmi",
    "ray",
    "mcp",
    "httpx",
    "dotenv",
    "starlette",
    "uvicorn",
    "prometheus_client",
)

_idle_servers = defaultdict(list)


def read_at_start(env):
    return tuple(sorted(item for item in env.items() if item[0].startswith(_READ_AT_START)))


def _start_server(env, imports):
    server = subprocess.Popen(
        [sys.executable, "-m", __name__, *imports],
        cwd=Path(__file__).parents[1],
        env=env | {"KEEP_GPU_NAMESPACE": "test-server"},  # or it would end with the first box
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # Linux may share the cores by session, as among the commands
    )
    atexit.register(server.communicate)  # it ends with its input
    return server


class Forked:
    """Calls `module:function` in a new process, whose exit code is what that returns.

    It has the part of `Popen` that waiting needs. `imports` are loaded beforehand, with keep-gpu.
    """

    def __init__(self, function, arguments, env, outputs, imports=()):
        self._idle = _idle_servers[read_at_start(env), tuple(imports)]
        try:
            self._server = self._idle.pop()
        except IndexError:
            self._server = _start_server(env, imports)
        order = json.dumps([function, arguments, env, outputs], default=os.fspath)
        self._server.stdin.write(f"{order}\n".encode())
        self.pid, self.returncode = int(self._server.stdout.readline()), None

    def poll(self):
        if self.returncode is None and select.select([self._server.stdout], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            try:
                self.returncode = int(self._server.stdout.readline())
            except BaseException:  # Ctrl-C and pytest's timeout do not reach the child
                os.killpg(self.pid, signal.SIGKILL)
                raise
            self._idle.append(self._server)
        return self.returncode


def be_the_command(folder, *arguments):
    """As `python -m keep_gpu` in that folder."""
    os.chdir(folder)
    sys.path[0], sys.argv[1:] = folder, arguments
    runpy.run_module("keep_gpu", run_name="__main__", alter_sys=True)


def _import_keep_gpu():
    import keep_gpu

    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))
    for module in pkgutil.walk_packages(keep_gpu.__path__, "keep_gpu.", onerror=lambda name: None):
        if module.name != "keep_gpu.__main__":
            with suppress(ImportError, keep_gpu.UnavailableError):
                importlib.import_module(module.name)
    for name in _NOT_PRELOADED:
        del sys.modules[name]


def _be_the_child(function, arguments, env, outputs):
    os.setsid()
    print(os.getpid(), flush=True)
    for number, path in enumerate([os.devnull, *outputs]):
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.environ.clear()
    os.environ.update(env)
    os._exit(pkgutil.resolve_name(function)(*arguments) or 0)


def _serve():
    gc.disable()
    _import_keep_gpu()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # or each child's collections would copy all that memory
    gc.enable()
    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        else:
            _be_the_child(*json.loads(line))


if __name__ == "__main__":
    _serve()
