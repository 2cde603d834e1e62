"""Start a process of ours in the background, out of reach of the terminal and of logout.

It is spawned, not forked, so the caller may have threads and a GPU driver loaded. It runs one
function, which can send messages back for as long as the parent listens.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.system import console, marks, processes, signals

T = TypeVar("T")

_MODULE = "keep_gpu.system.detach"


def environment_for_our_modules() -> dict[str, str]:
    """The environment in which `python -m`, started in `/`, imports the same modules as we do.

    Started in our working directory, it would put the files there before the standard library.
    """
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def is_detached(pid: int) -> bool:
    """Whether the process is a `Child`, which never counts as part of the job that started it."""
    return processes.read(pid, "cmdline").split(b"\0")[1:3] == [b"-m", _MODULE.encode()]


class Child:
    """The parent's side."""

    def __init__(self, main: Callable[[T, "Parent"], None], name: str, task: T, log: Path) -> None:
        """Have `main(task, parent)` run, with its output appended to `log`. `ps` shows `name`."""
        self._log = log
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise SettingsError(
                f"cannot write the log {log}: {error.strerror}; set XDG_STATE_HOME to a folder of "
                "yours"
            ) from None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _MODULE, name],
                cwd="/",
                env=environment_for_our_modules(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        finally:
            os.close(output)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._messages = self._process.stdout
        with suppress(BrokenPipeError), self._process.stdin as pipe:  # `receive` tells of its death
            pickle.dump((f"/proc/{os.getpid()}/cwd", dict(os.environ), main, task), pipe)

    def receive(self) -> Any:
        try:
            return pickle.load(self._messages)
        except EOFError:
            raise KeepGPUError(f"the background process died at once; see {self._log}") from None

    def end(self) -> None:
        self._process.terminate()
        self.wait()

    def wait(self) -> None:
        self._process.wait()
        self._messages.close()

    def let_go(self) -> None:
        self._messages.close()
        threading.Thread(target=self._process.wait, daemon=True).start()  # or it stays a zombie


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
    folder, environment, main, task = pickle.load(sys.stdin.buffer)
    with suppress(PermissionError):  # as under sudo, where we could read nothing there either
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    marks.shed()
    signals.interrupt()
    main(task, parent)


if __name__ == "__main__":
    console.run_as_main(_be_the_child)
