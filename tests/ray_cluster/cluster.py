"""A real Ray cluster on loopback, whose nodes each see their own GPUs of one simulated machine.

This process never imports Ray: every Ray process is a child with the settings below.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from keep_gpu.system import processes
from tests.support import Box, until

HERE = Path(__file__).parent

_LOOPBACK_ONLY = [
    "unshare",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && echo ready && exec "$@"',
    "-",
]
_WITHOUT_KEEP_GPU = """
import sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name == "keep_gpu":
            raise ModuleNotFoundError("No module named 'keep_gpu'", name=name)

sys.meta_path.insert(0, Absent())
"""


@functools.cache
def _may_unshare():
    return all(map(shutil.which, ["unshare", "nsenter", "ip"])) and not (
        subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True).returncode
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_home(folder, token=None):
    """A HOME for Ray. Without a bootstrap file in it, a head asks cloud metadata services."""
    home = Path(tempfile.mkdtemp(prefix="home-", dir=folder))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    if token is not None:
        (home / ".ray").mkdir(mode=0o700)
        (home / ".ray/auth_token").touch(mode=0o600)
        (home / ".ray/auth_token").write_text(token)
    return str(home)


def keep_on_loopback(box):
    """Left alone, Ray probes for a route out, asks cloud metadata services and posts a report."""
    box.env = {name: value for name, value in box.env.items() if not name.startswith("RAY_")} | {
        "HOME": make_home(box.folder, token=os.urandom(16).hex()),
        "RAY_TMPDIR": str(box.folder),
        "RAY_ADDRESS": f"127.0.0.1:{free_port()}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_worker_prestart": "0",  # idle workers only cost time
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",  # and so do figures that nobody reads
        "RAY_task_events_report_interval_ms": "0",
        "RAY_worker_niceness": "0",  # or other tests starve our actors
        "RAY_memory_monitor_refresh_ms": "0",  # or other tests' memory use kills our actors
        "no_proxy": "*",
    }
    return box


class Cluster(Box):
    """A head without resources. Its commands run in a network namespace where that is allowed."""

    _enter = ()

    def begin(self, auth_mode="token", **head):
        keep_on_loopback(self)
        # For nodes and consoles only. Like a user's, our commands have nothing but the token file.
        self._auth = {"RAY_AUTH_MODE": auth_mode}
        # Each process ends when its stdin closes, so none outlasts a test run that is killed.
        if _may_unshare():
            anchor = self.spawn(*_LOOPBACK_ONLY, "cat", stdin=subprocess.PIPE).says("ready")
            self._enter = ["nsenter", f"--net=/proc/{anchor.pid}/ns/net"]
        self.nodes = {}
        self._start_node("head", **head)
        self.console = self.open_console()

    def spawn(self, *argv, user=None, **options):
        if user:  # it could not enter our namespace; only jobs, which use no network, need this
            return super().spawn(*argv, user=user, **options)
        return super().spawn(*self._enter, *argv, **options)

    def add_nodes(self, **nodes):
        """`add_nodes(a={"gpus": [0], "cpus": 4})`, where `gpus` are the simulated machine's."""
        for name, shape in nodes.items():  # in turn, or they would pick the same socket names
            self._start_node(name, **shape)
        until(lambda: set(nodes) <= set(self.console("living_nodes()")))

    def _start_node(self, name, gpus=(), cpus=0, installed=True):
        env = self._auth | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
        if not installed:
            (site := self.folder / f"site-{name}").mkdir()
            (site / "sitecustomize.py").write_text(_WITHOUT_KEEP_GPU)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), self.env["PYTHONPATH"]]))
        self.nodes[name] = self.spawn(
            sys.executable, HERE / "node.py", name, len(gpus), cpus, env=env, stdin=subprocess.PIPE
        )
        self.nodes[name].says(" is up")

    def kill_node(self, name):
        """As a power cut would: all its processes at once, with no goodbye."""
        node = self.nodes.pop(name)
        family = processes.descendants([node.pid])
        node.kill()
        for process in family:
            with contextlib.suppress(ProcessLookupError):
                if not process.has_ended():
                    os.kill(process.pid, signal.SIGKILL)

    def remove_node(self, name):
        self.kill_node(name)
        until(lambda: name not in self.console("living_nodes()"))

    @contextlib.contextmanager
    def one_test(self):
        """End the commands and jobs that a test leaves running."""
        earlier = len(self._started)
        yield
        for running in self._started[earlier:]:
            if running not in self.nodes.values():
                running.kill()

    def open_console(self):
        program = [sys.executable, HERE / "console.py"]
        return Console(self.spawn(*program, env=self._auth, stdin=subprocess.PIPE))

    def ray(self, *arguments, **options):
        """Run `keep-gpu ray` to its end."""
        return self.run("ray", *arguments, **options)

    def hold_exp(self, *options):
        """Run `keep-gpu ray hold --name exp` in the console, which saves starting Ray once more."""
        self.console(f"hold('--name=exp', *{options!r})")

    def discoverable(self):
        """Record the head as `ray start` does, and return the variables that make Ray look for it.

        Without that record, Ray would pick any cluster whose processes it sees on this machine.
        """
        (self.folder / "ray/ray_current_cluster").write_text(self.env["RAY_ADDRESS"])
        return {"RAY_ADDRESS": ""}

    def reads(self, name, state):
        """Wait until the hold has this state, and return its status."""
        seen = []

        def reached():
            seen[:] = [self.console(f"status({name!r})")]
            return seen[0] and seen[0]["state"] == state

        until(reached, what=lambda: f"{name} is not {state}: {seen}")
        return seen[0]

    def leftovers(self):
        return self.console("leftovers()") + [f"{used} bytes" for used in self.used() if used]

    def becomes_empty(self):
        until(lambda: not self.leftovers(), what=self.leftovers)

    def close(self):
        for name in list(getattr(self, "nodes", ())):
            self.kill_node(name)
        super().close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Console:
    """A user's Python session on the cluster. Call it with code; it returns the last value."""

    def __init__(self, process):
        self.process = process
        self._calls = 0

    def __call__(self, code):
        self._calls += 1
        mark = f"answer {self._calls}: "
        self.process.popen.stdin.write(json.dumps([mark, code]).encode() + b"\n")
        self.process.popen.stdin.flush()
        self.process.says(mark)
        value, failure = json.loads(self.process.out.partition(mark)[2].partition("\n")[0])
        assert failure is None, failure
        return value
