"""A simulated GPU machine for one test, and the real processes that run on it."""

import compileall
import functools
import importlib.metadata
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests import forking
from tests.gpusim import gpusim

MIB, GIB = 2**20, 2**30
CONTEXT = 500 * MIB  # what gpusim charges for one
SHRUNK_CONTEXT = 236 * MIB  # the driver engine's own
ROOT = Path(__file__).resolve().parent.parent
KEEP_GPU = [sys.executable, "-m", "keep_gpu"]
UNYIELDING = ("--yield-to", "none")  # where the test's own job stands for anybody's
ALICE, BOB = 60001, 60002  # uids without accounts

# A shell starts background commands with these ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def until(condition, timeout=60, what=None):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"timed out: {what() if what else condition}"
        # A look that runs a command would otherwise keep a core busy for the whole wait.
        time.sleep(min(max(0.02, 2 * (time.monotonic() - began)), 0.15))


def steadily(condition, seconds=1):
    """Wait until `condition()` has been true at every look for this long."""
    failed_at = time.monotonic()

    def lasted():
        nonlocal failed_at
        if not condition():
            failed_at = time.monotonic()
        return time.monotonic() - failed_at >= seconds

    until(lasted)


def compile_bytecode(folder):
    """Each process would compile it anew under PYTHONDONTWRITEBYTECODE, or as another user."""
    compileall.compile_dir(folder, quiet=2)


def need_gpusim():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("gpusim needs Linux and a C compiler")


def need_torch():
    need_gpusim()
    try:
        requirements = " ".join(importlib.metadata.requires("torch") or ())
    except importlib.metadata.PackageNotFoundError:
        requirements = ""
    if "cu13" not in requirements:
        pytest.skip("gpusim needs a CUDA 13 build of torch")


@functools.cache
def _others_can_run():
    check = [sys.executable, "-c", "import typer, keep_gpu.__main__"]
    try:
        return not subprocess.run(check, user=ALICE, cwd="/", capture_output=True).returncode
    except OSError:
        return False


def need_other_users():
    if os.geteuid() != 0:
        pytest.skip("optional: only root can run processes as two users")
    if not _others_can_run():
        pytest.skip("other users cannot read this checkout or its Python")


def clean_environment():
    """Ours, without anything that would change what keep-gpu or the GPU libraries do."""
    return {
        name: value
        for name, value in os.environ.items()
        if "KEEP_GPU_" not in name
        and not name.endswith("_VISIBLE_DEVICES")
        and name not in ("CUDA_DEVICE_ORDER", "NOTIFY_SOCKET", "NO_COLOR", "SUDO_USER")
        and name not in ("COLUMNS", "LINES", "PYTHONUNBUFFERED")
        and name not in ("GPU_DEVICE_ORDINAL", "ROCM_PATH", "CUDA_MPS_PIPE_DIRECTORY")
    }


class Running:
    """A process in a session of its own, with its output in files."""

    def __init__(self, argv, folder, fork_with=None, **options):
        """With `fork_with`, a list of imports, `argv` has the arguments of a forked keep-gpu."""
        names = [tempfile.mkstemp(dir=folder, suffix=suffix) for suffix in (".out", ".err")]
        self._paths, argv = [Path(path) for _, path in names], [str(word) for word in argv]
        if fork_with is None:
            streams = {"stdin": subprocess.DEVNULL, "stdout": names[0][0], "stderr": names[1][0]}
            self.popen = subprocess.Popen(
                argv, cwd=folder, start_new_session=True, **streams | options
            )
        else:
            command = "tests.forking:be_the_command", [folder, *argv]
            self.popen = forking.Forked(*command, options["env"], self._paths, fork_with)
        self.pid = self.popen.pid
        self._namespace = options["env"]["KEEP_GPU_NAMESPACE"]
        for descriptor, _ in names:
            os.close(descriptor)

    @property
    def out(self):
        return self._paths[0].read_text(errors="replace")

    @property
    def err(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def code(self):
        """The exit code, once it has ended."""
        until(lambda: self.popen.poll() is not None, 120, lambda: self.out + self.err)
        return self.popen.returncode

    @property
    def alive(self):
        return self.popen.poll() is None

    @property
    def status(self):
        """What its hold answers now, or `None`. Starting `keep-gpu status` would be too slow."""
        pattern = rf" @(keep-gpu/{self._namespace}/hold/.*)"
        for name in set(re.findall(pattern, Path("/proc/net/unix").read_text(errors="replace"))):
            with socket.socket(socket.AF_UNIX) as connection, suppress(OSError, ValueError):
                connection.settimeout(5)
                connection.connect(f"\0{name}")
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("iII", peer)[0] == self.pid:
                    connection.sendall(b'{"op": "status"}\n')
                    with connection.makefile("rb") as reply:
                        return json.loads(reply.readline())
        return None

    def until(self, condition):
        """Wait until its hold's status meets `condition`."""

        def met():
            assert self.alive, f"it has ended:\n{self.out}{self.err}"
            return (status := self.status) and condition(status)

        until(met, what=lambda: f"{self.status}\n{self.err}")
        return self

    def reaches(self, phase):
        return self.until(lambda status: status["phase"] == phase)

    def has_gpu(self, state, index=0):
        """Wait until this GPU of its hold is in this state."""
        return self.until(
            lambda status: (
                (index, state) in [(gpu["index"], gpu["state"]) for gpu in status["gpus"]]
            )
        )

    def reason(self, index=0):
        return next(gpu["reason"] for gpu in self.status["gpus"] if gpu["index"] == index)

    def says(self, text, times=1):
        """Wait for this in its output: a job's own words, or a message that is under test."""

        def said():
            alive = self.alive
            found = (self.out + self.err).count(text) >= times
            assert found or alive, f"ended without saying {text!r}:\n{self.out}{self.err}"
            return found

        until(said, what=lambda: f"{text!r} is not in:\n{self.out}{self.err}")
        return self

    def send(self, number):
        self.popen.send_signal(number)
        return self

    def kill(self):
        if self.alive:
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Box:
    """A machine with a socket namespace of its own. Without `machine` it has no simulator."""

    def __init__(self, folder, env, machine=None):
        self.folder, self.env, self.machine = folder, env, machine
        self._started = []
        self._forks_under = self._fork_imports = None

    @classmethod
    def create(cls, gpus=2, *, faults=(), **shape):
        folder = Path(tempfile.mkdtemp(prefix="keep-gpu-test-"))
        folder.chmod(0o1777)  # for other users
        env = clean_environment() | {
            "KEEP_GPU_NAMESPACE": f"test-{os.urandom(6).hex()}",
            "XDG_STATE_HOME": str(folder),
            "XDG_CONFIG_HOME": str(folder / ".config"),
        }
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(":")))
        machine = None
        if gpus:
            machine = gpusim.Machine.create(folder, gpus, **shape)
            shutil.copy(gpusim.__file__, folder)  # other users may not reach the checkout
            paths = [machine.env.get("PYTHONPATH"), env.get("PYTHONPATH")]
            env |= machine.env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
            for fault in faults:
                machine.fault(fault)
        return cls(folder, env, machine)

    def fork_commands(self, *imports):
        """Let `run` skip Python's start and the imports, until the test changes how those go."""
        self._forks_under, self._fork_imports = forking.read_at_start(self.env), imports

    def spawn(self, *argv, env=None, user=None, **options):
        if user:
            options |= {"user": user, "group": user, "extra_groups": []}
            env = {"XDG_STATE_HOME": str(self.folder / str(user))} | (env or {})
        self._started.append(Running(argv, self.folder, env=self.env | (env or {}), **options))
        return self._started[-1]

    def start(self, *arguments, **options):
        """Start keep-gpu in a new interpreter."""
        return self.spawn(*KEEP_GPU, *arguments, **options)

    def run(self, *arguments, expect=0, **options):
        """Run keep-gpu to its end, and check its exit code.

        Any option, such as `env` or `user`, gets a new interpreter. So does `start(...).code`.
        """
        if options or forking.read_at_start(self.env) != self._forks_under:
            done = self.start(*arguments, **options)
        else:
            done = self.spawn(*arguments, fork_with=self._fork_imports)
        assert done.code == expect, done.out + done.err
        return done

    def hold(self, *arguments, **options):
        """Start a foreground hold, and wait until it has its memory."""
        return self.start(*arguments, **options).reaches("holding")

    def job_argv(self, gpu=0, gib=1, duty=0, seconds=170):
        shape = ["--gpu", gpu, "--gib", gib, "--duty", duty, "--seconds", seconds]
        return [sys.executable, self.folder / "gpusim.py", "job", *map(str, shape)]

    def job(self, gpu=0, gib=1, duty=0, seconds=170, **options):
        """Start somebody's job, and wait until it has its memory."""
        return self.spawn(*self.job_argv(gpu, gib, duty, seconds), **options).says("started")

    def holds(self, **options):
        """What `keep-gpu status` lists, by name."""
        listed = self.run("status", "--json", **options).json["holds"]
        return {hold["name"]: hold for hold in listed}

    def gpu(self, index):
        """The truth about a GPU, in the telemetry's order."""
        return self.machine.report()["gpus"][index]

    def used(self):
        return [gpu["used_bytes"] for gpu in self.machine.report()["gpus"]]

    def use_of(self, pid, gpu=0):
        return next((each for each in self.gpu(gpu)["processes"] if each["pid"] == pid), None)

    def close(self):
        """End every process started here, and those that they detached."""
        for running in self._started:
            running.kill()
        mark = f"KEEP_GPU_NAMESPACE={self.env['KEEP_GPU_NAMESPACE']}".encode()
        for environ in Path("/proc").glob("[0-9]*/environ"):
            try:
                pid = int(environ.parent.name)
                if pid != os.getpid() and mark in environ.read_bytes().split(b"\0"):
                    os.kill(pid, signal.SIGKILL)
            except OSError:
                pass


def holds_about(used, size):
    """Whether `used` is one context and `size`, to within 8 MiB."""
    return any(0 <= used - context - size <= 8 * MIB for context in (CONTEXT, SHRUNK_CONTEXT))
