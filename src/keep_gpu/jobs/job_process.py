"""The job's processes: start them, pass signals on, and end them all."""

import ctypes
import errno
import functools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from keep_gpu.jobs.intake import CannotRunError
from keep_gpu.system import processes
from keep_gpu.system.processes import Process
from keep_gpu.system.spawn import is_detached

CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*CANCELLING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)

_PR_SET_CHILD_SUBREAPER = 36
_KILL_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 0.1

_STRAGGLER_SECONDS = 0.05  # a service manager signals one process after another


def inherited_descriptors() -> list[int]:
    """Those beyond stderr that our caller passed, such as a shell's `<(...)`."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


class JobProcess:
    """Everything below this process is the job, except `helpers` and what they start."""

    def __init__(self, helpers: Callable[[], Collection[int]]) -> None:
        # Orphans come to us instead of init, so that none slips out of the job.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._helpers = helpers
        self._group_signals = GroupSignals(FORWARDED)
        self._terminated: set[Process] = set()
        self._paused: list[Process] = []
        self._pausing, self._closed = threading.Lock(), False

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        mark: str,
        stdout: int | None,
        stderr: int,
        descriptors: list[int],
    ) -> None:
        env = {**env, processes.MARK_VARIABLE: mark}
        spawn = functools.partial(
            subprocess.Popen, env=env, stdout=stdout, stderr=stderr, pass_fds=descriptors
        )
        try:
            with processes.mark_passed_on(mark):
                try:
                    self._main = spawn(argv)
                except OSError as error:
                    if error.errno != errno.ENOEXEC:
                        raise
                    # A script without a #! line. A shell runs it itself, as it would at a prompt.
                    self._main = spawn(["/bin/sh", "-c", 'exec "$0" "$@"', *argv])
        except OSError as error:
            raise CannotRunError(argv[0], error.errno) from None

    @property
    def exit_code(self) -> int | None:
        """As a shell gives it, once the command itself has ended."""
        code = self._main.poll()
        return code if code is None or code >= 0 else 128 - code

    def forward(self, number: int) -> None:
        with suppress(OSError):
            to_the_group = self._group_signals.saw(number)
            if to_the_group and number == signal.SIGTERM:
                self._terminated.update(
                    each for each in self.members() if each.group == os.getpgrp()
                )
            if not to_the_group or os.getpgid(self._main.pid) != os.getpgrp():
                self._main.send_signal(number)

    def members(self) -> list[Process]:
        """The job's running processes. Orphans that have ended are reaped on the way."""
        found = self._descendants()
        for each in found:
            if each.zombie and each.parent == os.getpid() and each.pid != self._main.pid:
                with suppress(ChildProcessError):
                    os.waitpid(each.pid, os.WNOHANG)
        return [each for each in found if not each.zombie]

    def _descendants(self) -> list[Process]:
        """Waits out a failure to read /proc, which must not pass for the job's end."""
        helpers = {*self._helpers(), *self._group_signals.pids}
        while True:
            with suppress(OSError):
                return processes.descendants(
                    [os.getpid()], lambda pid: pid in helpers or is_detached(pid)
                )
            time.sleep(_RETRY_SECONDS)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Parents stop first and go on last, so that no shell takes its child for suspended."""
        try:
            with self._pausing:
                while not self._closed and (running := self._still_running()):
                    for member in running:
                        self._paused.append(member)
                        member.send(signal.SIGSTOP)
            yield
        finally:
            self._resume()

    def _still_running(self) -> list[Process]:
        return [each for each in self.members() if not (each.stopped or each in self._paused)]

    def _resume(self) -> None:
        with self._pausing:
            while self._paused:
                self._paused.pop().send(signal.SIGCONT)

    def terminate(self) -> None:
        """Send TERM to each process that has not had it."""
        for member in self.members():
            if member not in self._terminated:
                self._terminated.add(member)
                member.send(signal.SIGTERM)
                member.send(signal.SIGCONT)  # a stopped process would not act on it

    def kill(self) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while (members := self.members()) and time.monotonic() < deadline:
            for member in members:
                member.send(signal.SIGKILL)
            time.sleep(0.01)

    def close(self) -> None:
        self._closed = True
        self._resume()  # we may exit before a pause is over
        self._group_signals.close()


class GroupSignals:
    """Tells a signal sent to us alone from one that our whole process group got.

    The job shares our group, so that the terminal works for it as usual. Ctrl-C, a shell's hang-up
    and `kill %1` therefore reach it directly, and must not be passed on a second time. An idle
    child in the same group, with those signals blocked, shows which came that way: they stay
    pending.
    """

    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers = numbers
        self._seen: set[int] = set()
        self._child = self._spawn()

    @property
    def pids(self) -> set[int]:
        return {self._child.pid} if self._child else set()

    def _spawn(self) -> "subprocess.Popen[bytes] | None":
        before = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        try:
            nowhere = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        except OSError:
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _pending(self) -> set[int]:
        bits = self._child and processes.status_field(self._child.pid, "ShdPnd")
        return {number for number in self._numbers if int(bits or "0", 16) >> (number - 1) & 1}

    def saw(self, number: int) -> bool:
        """Whether the signal that we have just received went to the whole group."""
        if number not in self._seen | self._pending():
            time.sleep(_STRAGGLER_SECONDS)
        successor = self._spawn()  # a pending signal cannot be cleared, and none may go unseen
        self._seen |= self._pending()
        self.close()
        self._child = successor
        seen = number in self._seen
        self._seen.discard(number)
        return seen

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None
