"""Carry on in the background, out of reach of the terminal and of logout."""

import fcntl
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import KeepGPUError, SettingsError


def log_path(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "keep-gpu", f"{name}.log").absolute()


class Parent:
    """The process that is waiting to hear how the start went."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe

    def tell(self, exit_code: int, message: str) -> None:
        """Only the first word counts: after it, nobody is listening."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            with suppress(OSError), open(pipe, "w") as file:
                json.dump([exit_code, message], file)


class Child:
    def __init__(self, pid: int, pipe: int) -> None:
        self.pid = pid
        self._pipe = pipe

    def hear(self) -> tuple[int, str]:
        """The exit code and message that the child sends."""
        with open(self._pipe) as file:
            said = file.read()
        if not said:
            raise KeepGPUError("the hold's process died while it was starting")
        exit_code, message = json.loads(said)
        return int(exit_code), str(message)


def _above_stderr(descriptor: int) -> int:
    """If the caller closed a standard stream, a new descriptor takes its number."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(descriptor)
    return moved


def fork(log: Path) -> Parent | Child:
    """Each side gets the other. Call it before any thread starts or any driver loads."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise SettingsError(
            f"cannot write the log {log}: {error.strerror}; set XDG_STATE_HOME to a folder of yours"
        ) from None
    output, reading, writing = map(_above_stderr, (output, *os.pipe()))
    sys.stdout.flush()
    if pid := os.fork():
        os.close(writing)
        os.close(output)
        return Child(pid, reading)
    os.setsid()
    nothing = _above_stderr(os.open(os.devnull, os.O_RDONLY))
    for source, target in [(nothing, 0), (output, 1), (output, 2)]:
        os.dup2(source, target)
    # An inherited pipe or lock would keep the caller's pipeline or `flock` waiting for days.
    os.closerange(3, writing)
    os.closerange(writing + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    return Parent(writing)
