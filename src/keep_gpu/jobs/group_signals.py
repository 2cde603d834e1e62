"""Tell a signal sent to us alone from one that our whole process group got.

The job shares our group, so that the terminal works for it as usual. Ctrl-C, a shell's hang-up
and `kill %1` therefore reach it directly, and must not be passed on a second time. An idle child
in the same group, with those signals blocked, shows which came that way: they stay pending.
"""

import signal
import subprocess
import time
from collections.abc import Collection

from keep_gpu.system import processes

_STRAGGLER_SECONDS = 0.05  # a service manager signals one process after another


class GroupSignals:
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
