"""Start a process of ours in the background, out of reach of the terminal and of logout.

It is spawned, not forked, so the caller may have threads and a GPU driver loaded. It runs one
function, which can send messages back for as long as the parent listens.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.system import console, marks, processes, signals

_MODULE = "keep_gpu.system.detach"


def is_detached(pid: int) -> bool:
    """Whether the process is a `Child`, which never counts as part of the job that started it."""
    return processes.read(pid, "cmdline").split(b"\0")[1:3] == [b"-m", _MODULE.encode()]


class Launch(NamedTuple):
    """The Python to start, the folders that it imports from, and the environment to run in."""

    python: str
    path: Sequence[str]
    environment: Mapping[str, str]

    @classmethod
    def like_ours(cls) -> "Launch":
        return cls(sys.executable, [os.path.abspath(each) for each in sys.path], dict(os.environ))

    @property
    def starting_environment(self) -> dict[str, str]:
        """For `python -m`, started in `/`. In our own folder, it would import the files there."""
        return {**self.environment, "PYTHONPATH": os.pathsep.join(self.path)}


class Child:
    """The parent's side."""

    def __init__(
        self,
        main: str,
        name: str,
        task: object,
        log: Path,
        launch: Launch | None = None,
        stay: bool = False,
    ) -> None:
        """Run `main`, given as `module:function`, with the task and a `Parent` as its arguments.

        Its output is appended to `log`, and `ps` shows `name`. With `stay`, its stdin stays open
        for `tell`, until `hang_up` or our end.
        """
        self._log, launch = log, launch or Launch.like_ours()
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise SettingsError(
                f"cannot write the log {log}: {error.strerror}; set XDG_STATE_HOME to a folder of "
                "yours"
            ) from None
        try:
            starter = subprocess.Popen(
                [launch.python, "-m", _MODULE, name],
                cwd="/",
                env=launch.starting_environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        finally:
            os.close(output)
        assert starter.stdin is not None
        assert starter.stdout is not None
        self._messages, self._pipe = starter.stdout, starter.stdin
        # Without its task it leaves again, and of its death `receive` tells.
        try:
            starter.wait()
            self._process = processes.find(self.receive())
            self.tell(
                pickle.dumps((f"/proc/{os.getpid()}/cwd", dict(launch.environment), main, task))
            )
        finally:
            if not stay:
                self.hang_up()

    def tell(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._pipe.write(data)
            self._pipe.flush()

    def hang_up(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.close()

    def receive(self) -> Any:
        try:
            return pickle.load(self._messages)
        except EOFError:
            raise KeepGPUError(f"the background process died at once; see {self._log}") from None

    def end(self) -> None:
        if self._process and not self._process.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)
        self.wait()

    def wait(self) -> None:
        while self._process and not self._process.has_ended():
            time.sleep(0.005)
        self.let_go()

    def let_go(self) -> None:
        self._messages.close()


class Parent:
    """The child's side."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        os.dup2(2, 1)

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError), open(self._pipe, "wb", closefd=False) as pipe:
            pickle.dump(message, pipe)


def _be_the_child() -> None:
    parent = Parent()
    if pid := os.fork():  # so that it is nobody's descendant: some programs end all of theirs
        parent.send(pid)
        return
    folder, environment, main, task = pickle.load(sys.stdin.buffer)
    with suppress(OSError):  # as under sudo, where we could read nothing there either
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    marks.shed()
    signals.interrupt()
    pkgutil.resolve_name(main)(task, parent)


if __name__ == "__main__":
    console.run_as_main(_be_the_child)
