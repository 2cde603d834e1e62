"""The process that follows a shell's hold, so that the shell has only a small file to read.

The file has no name. The shell reads it as /proc/PID/fd/N, which no other user can open, and which
goes with the watcher. Its first line has a secret, lest a later process with that pid be believed,
and the number of the latest change. The other lines are data for the hooks, and never code:

    NUMBER set NAME VALUE
    NUMBER unset NAME [ENTRIES THAT THE USER MAY SET IT TO]
    NUMBER label - TEXT
    NUMBER say - TEXT
"""

import functools
import math
import os
import select
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.gpus import containers
from keep_gpu.gpus.amd.rocm_masks import CUDA, HIP
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.gpus.masks import ENDED_VARIABLE, NO_GPU
from keep_gpu.machine import sockets
from keep_gpu.machine.handle import Handle
from keep_gpu.options import MaskStyle, parse_name
from keep_gpu.shell import workspace
from keep_gpu.shell.workspace import Variables
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system import processes, spawn
from keep_gpu.system.processes import Process
from keep_gpu.system.text import plural, printable

_NONE = NO_GPU | {containers.GPUS_VARIABLE: None}
_LOOK_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 0.01  # should the hold hang up at once


@dataclass(frozen=True)
class Task:
    shell: Process
    hold: Handle
    style: MaskStyle
    variables: Variables
    prompt: bool
    kind: str  # bash, zsh or fish
    terminal: str
    opener: bytes  # the process's command line until it becomes the shell


def start(
    hold: Handle, style: MaskStyle, variables: Variables, prompt: bool, kind: str
) -> Variables:
    """Watch until this process ends. Returns the variables that lead a hook to the file."""
    shell = processes.find(os.getpid())
    assert shell
    name = parse_name(hold.seen.name)  # so no character of it means anything in a prompt
    # It is no program in the hold, and must not be taken for one.
    outside = processes.environment_with({HOLD_VARIABLE: None, processes.MARK_VARIABLE: None})
    terminal, opener = os.path.realpath("/proc/self/fd/2"), processes.read(shell.pid, "cmdline")
    child = spawn.Child(
        f"{__name__}:watch",
        f"watching {name} for shell {shell.pid}",
        Task(shell, hold, style, variables, prompt, kind, terminal, opener),
        Path(os.devnull),
        outside,
    )
    try:
        address: Variables = child.receive()
    except KeepGPUError as error:
        raise KeepGPUError(f"this shell cannot follow {name}: {error}") from None
    child.let_go()
    return address


def watch(task: Task, send: spawn.Send) -> None:
    os.chdir("/")
    watcher = _Watcher(task)
    send(watcher.news.address)
    threading.Thread(target=_exit_with, args=(task,), daemon=True).start()
    while True:
        with suppress(OSError, KeepGPUError):  # unknown, so nothing changes
            if not watcher.ended:
                _pause(task.hold)
                watcher.look()
            watcher.news.publish()
        time.sleep(_LOOK_SECONDS if watcher.ended else _LEAST_PAUSE_SECONDS)


def _pause(hold: Handle) -> None:
    """The hold's end cuts it short, so that the prompt after a `stop` knows of that already."""
    with suppress(OSError), sockets.connect(str(hold.socket)) as silent:
        select.select([silent], [], [], _LOOK_SECONDS)


def _exit_with(task: Task) -> None:
    """On a thread of its own, as a look lasts for as long as the hold is silent."""
    successor = None
    while not task.shell.has_ended():
        with suppress(OSError):
            if not successor and (successor := _successor(task)):
                _warn_of(successor, task)
        time.sleep(_LOOK_SECONDS)
    os._exit(0)


def _successor(task: Task) -> str | None:
    """The program that the shell has become by `exec`, if it has."""
    pid = task.shell.pid
    if processes.read(pid, "cmdline") in (b"", task.opener) or not (name := processes.name(pid)):
        return None
    # By name too, as fish reads its config while the hooks' variable is still set.
    return name if task.kind not in name or workspace.follows_a_hold(pid) is False else None


def _warn_of(successor: str, task: Task) -> None:
    name = task.hold.seen.name
    text = (
        f"`exec` has replaced this shell with {printable(successor)}, "
        f"which does not follow {name} and may have another mask.\r\n"
        f"To follow it, set SHELL to the shell that you want, and type: keep-gpu shell {name}"
    )
    _interrupt_with(text, task)


def _interrupt_with(warning: str, task: Task) -> None:
    """For what cannot wait for the next prompt."""
    with open(os.open(task.terminal, os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
        terminal.write(os.fsencode(f"\r\nkeep-gpu: warning: {warning}\r\n"))


class _News:
    """The file, which has one line for each topic."""

    def __init__(self) -> None:
        self._secret, self._latest, self._written = os.urandom(16).hex(), 0, ""
        self._lines: dict[str, tuple[int, str]] = {}
        self._descriptor = os.open(os.devnull, os.O_RDONLY)
        self.address: Variables = {
            "_KEEP_GPU_NEWS": f"/proc/{os.getpid()}/fd/{self._descriptor}",
            "_KEEP_GPU_SECRET": self._secret,
        }

    def put(self, topic: str, line: str, new: bool = True) -> None:
        """Unless it is `new`, this only rewords the line for a shell that has yet to read it."""
        self._latest += new
        self._lines[topic] = (self._latest if new else self._lines[topic][0], printable(line))

    def drop(self, topic: str) -> None:
        self._lines.pop(topic, None)

    def set(self, variables: Variables) -> None:
        for name, value in variables.items():
            free = (name == HIP and variables.get(CUDA)) or ""  # the two number GPUs alike
            self.put(name, f"unset {name} {free}" if value is None else f"set {name} {value}")

    def publish(self) -> None:
        lines = [(self._secret, self._latest), *sorted(self._lines.values())]
        text = "".join(f"{first} {rest}\n" for first, rest in lines)
        if text != self._written:
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(os.fsencode(text))
                os.dup2(file.fileno(), self._descriptor, inheritable=False)  # in one step
            self._written = text


class _Watcher:
    def __init__(self, task: Task) -> None:
        self._task, self._name, self.ended = task, task.hold.seen.name, False
        self._uuids = [gpu.uuid for gpu in task.hold.seen.usable_gpus]
        self._told: dict[str, tuple[object, str]] = {}  # by topic: the fact, and its sentence
        self._strays = {*task.hold.seen.strays}
        self.news = _News()
        self.news.set(task.variables)
        self._label(self._name)
        self.news.publish()

    def look(self) -> None:
        try:
            # One connection for a whole silence, since a stopped hold's backlog has an end.
            status = self._task.hold.status(math.inf)
        except HoldEndedError:
            self._end(None)
            return
        if status.has_gpus or status.phase is Phase.QUEUED:
            self._follow_gpus(status)
            self._follow_notices(status)
            new, self._strays = {*status.strays} - self._strays, {*status.strays}
            for stray in new:
                _interrupt_with(printable(stray.words), self._task)
        elif status.phase in (Phase.STOPPING, Phase.ENDED):
            self._end(status.reason)

    def _label(self, text: str) -> None:
        if self._task.prompt:
            self.news.put("label", f"label - [{text}]")

    def _tell(self, topic: str, fact: object, sentence: str) -> None:
        """Each fact is said once, in its latest wording."""
        self.news.put(topic, f"say - {sentence}", new=self._told.get(topic, (None,))[0] != fact)
        self._told[topic] = fact, sentence

    def _forget(self, topic: str) -> None:
        self.news.drop(topic)
        self._told.pop(topic, None)

    def _follow_gpus(self, status: HoldStatus) -> None:
        uuids = [gpu.uuid for gpu in status.usable_gpus]
        if uuids == self._uuids or not (uuids or status.is_waiting):  # then it is about to end
            return
        sentence = f"{self._name} has {plural(len(uuids), 'GPU')} now, which new programs will see"
        if status.has_given_way:
            sentence += f". It has given way to a waiter; `keep-gpu wait {self._name}` gets it back"
        found: Variables = dict(_NONE)
        try:  # apart, as on ROCm a backend would cost this process half a gigabyte for good
            if uuids:
                found = spawn.call(functools.partial(workspace.variables, status, self._task.style))
        except KeepGPUError as error:
            sentence = f"{self._name}'s GPUs have changed, and new programs see none: {error}"
        self._uuids = uuids
        self.news.set(workspace.present() | found | {HOLD_VARIABLE: self._name})
        self._tell("gpus", uuids, sentence)

    def _follow_notices(self, status: HoldStatus) -> None:
        numbers = {gpu.uuid: index for index, gpu in enumerate(status.usable_gpus)}
        notices = replace(status, gpus=status.usable_gpus).numbered(numbers).notices
        for topic, notice in notices.items():
            self._tell(topic, *notice)
        for uuid in (numbers.keys() & self._told.keys()) - notices.keys():
            self.news.put(uuid, f"say - earlier, but no longer: {self._told.pop(uuid)[1]}", False)
        for topic in {"end", "wanted"} - notices.keys():
            self._forget(topic)

    def _end(self, reason: str | None) -> None:
        self.ended = True
        self.news.set(_NONE | {HOLD_VARIABLE: None, ENDED_VARIABLE: self._name})
        self._label(f"{self._name} ended")
        self._forget("gpus")
        self._tell("end", "ended", f"{self._name} has ended{f': {reason}' if reason else ''}")
        self._tell("advice", "ended", "new programs here see no GPU; leave this shell with `exit`")
