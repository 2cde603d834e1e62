"""Run a function of ours in a new process, out of reach of the terminal and of logout.

It is spawned, not forked, so the caller may have threads and a GPU driver loaded.
`multiprocessing` would not do, as it runs the main module of a user's program again.

There is one handshake: the function sends messages for as long as the parent listens, and the
error that it raises is raised in the parent.
"""

import logging
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.system import console, processes, signals

T = TypeVar("T")
Send = Callable[[object], None]

_MODULE = "keep_gpu.system.spawn"

log = logging.getLogger(__name__)


def is_detached(pid: int) -> bool:
    """Whether the process is a `Child`, which never counts as part of the job that started it."""
    return processes.read(pid, "cmdline").split(b"\0")[1:3] == [b"-m", _MODULE.encode()]


@dataclass(frozen=True)
class Install:
    """A Python, and the folders that it imports from. By default, this process's own."""

    python: str = sys.executable
    path: tuple[str, ...] = field(default_factory=lambda: tuple(map(os.path.abspath, sys.path)))

    def starting(self, environment: Mapping[str, str]) -> dict[str, str]:
        """For `python -m`, started in `/`. In our own folder, it would import the files there."""
        return {**environment, "PYTHONPATH": os.pathsep.join(self.path)}


class Child:
    """The parent's side."""

    def __init__(
        self,
        main: str,
        name: str,
        task: object,
        log: Path | None,
        environment: Mapping[str, str] = os.environ,
        install: Install | None = None,
    ) -> None:
        """Run `main`, given as `module:function`, with the task and a `Send` as its arguments.

        Its output is appended to `log`, or else goes to our stderr. `ps` shows `name`.
        """
        self._log, install = log, install or Install()
        with ExitStack() as opened:
            starter = subprocess.Popen(
                [install.python, "-m", _MODULE, name],
                cwd="/",
                env=install.starting(environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=opened.enter_context(_open(log)) if log else None,
                start_new_session=True,
            )
        assert starter.stdin is not None
        assert starter.stdout is not None
        self._messages = starter.stdout
        self._process: processes.Process | None = None
        # Without its task it leaves again, and of its death `receive` tells.
        with suppress(BrokenPipeError), starter.stdin as pipe:
            starter.wait()
            self._process = processes.find(self.receive())
            pickle.dump((f"/proc/{os.getpid()}/cwd", dict(environment), main, task), pipe)

    def receive(self) -> Any:
        """Its next message. If this raises, the child has ended."""
        try:
            message = pickle.load(self._messages)
        except EOFError:
            self.let_go()
            see = f"; see {self._log}" if self._log else ""
            raise KeepGPUError(f"a background process of keep-gpu's has died{see}") from None
        except BaseException:
            self.terminate()
            self.wait()
            raise
        if isinstance(message, KeepGPUError):
            self.wait()
            raise message
        return message

    def terminate(self) -> None:
        if self._process and not self._process.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)

    def wait(self) -> None:
        while self._process and not self._process.has_ended():
            time.sleep(0.005)
        self.let_go()

    def let_go(self) -> None:
        self._messages.close()


def _open(log: Path) -> IO[bytes]:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        return open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab")
    except OSError as error:
        raise SettingsError(
            f"cannot write the log {log}: {error.strerror}; set XDG_STATE_HOME to a folder of yours"
        ) from None


def call(function: Callable[[], T], variables: Mapping[str, str] = {}) -> T:
    """For what a process can do only once. `variables` are set for the function alone."""
    child = Child(f"{_MODULE}:_answer", "helper", function, None, {**os.environ, **variables})
    result: T = child.receive()
    child.wait()
    return result


def _answer(function: Callable[[], object], send: Send) -> None:
    try:
        send(function())
    except Exception as error:  # it shares its parent's stderr, and the parent will say it
        send(console.as_our_error(error))


def _be_the_child() -> None:
    to_parent = os.dup(1)
    os.dup2(2, 1)

    def send(message: object) -> None:
        with suppress(BrokenPipeError), open(to_parent, "wb", closefd=False) as pipe:
            pickle.dump(message, pipe)

    if pid := os.fork():  # so that it is nobody's descendant: some programs end all of theirs
        send(pid)
        return
    folder, environment, main, task = pickle.load(sys.stdin.buffer)
    with suppress(OSError):  # as under sudo, where we could read nothing there either
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    processes.shed_mark()
    signals.interrupt()
    try:
        pkgutil.resolve_name(main)(task, send)
    except Exception as error:
        send(console.as_our_error(error))
        raise


def _soft_limits() -> dict[str, int]:
    return {name: soft for name, (soft, _) in processes.resource_limits().items()}


@dataclass(frozen=True)
class Inheritance:
    """What `nice`, `taskset` and `ulimit` have set, to pass to a process that is not our child."""

    nice: int = field(default_factory=lambda: os.getpriority(os.PRIO_PROCESS, 0))
    cpus: tuple[int, ...] = field(default_factory=lambda: tuple(os.sched_getaffinity(0)))
    limits: dict[str, int] = field(default_factory=_soft_limits)

    def apply(self) -> None:
        """Before any thread starts. The kernel may refuse to give back what has been given up."""
        _try("nice value", os.setpriority, os.PRIO_PROCESS, 0, self.nice)
        _try("CPUs", os.sched_setaffinity, 0, self.cpus)
        for name in self.limits.keys() & set(dir(resource)):
            number = getattr(resource, name)
            soft = resource.RLIM_INFINITY if self.limits[name] < 0 else self.limits[name]
            _try(name, resource.setrlimit, number, (soft, resource.getrlimit(number)[1]))


def _try(what: str, call: Callable[..., None], *arguments: object) -> None:
    try:
        call(*arguments)
    except (OSError, ValueError) as error:
        log.warning("the job cannot have the %s that it was submitted with: %s", what, error)


if __name__ == "__main__":
    console.run_as_main(_be_the_child)
