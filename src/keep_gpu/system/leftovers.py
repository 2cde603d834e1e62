"""Find the processes that a job or a shell has left running, whatever became of their parents."""

import os
import signal
import time

from keep_gpu.system import processes
from keep_gpu.system.processes import Process
from keep_gpu.system.spawn import is_detached

DORMANT_SECONDS = 120

_DRIVER_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
_KILL_AFTER_SECONDS = 10


class Leftovers:
    """They are known by the mark that they have inherited."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._found: list[Process] = []
        self._active_at: float | None = None

    def look(self, runner: Process | None = None) -> str:
        """Names them, or is empty if there are none. Orphans go to a `runner` that still lives."""
        self._found = [
            each for each in self._found if not (each.has_ended() or is_detached(each.pid))
        ] or self._search(runner)
        return processes.describe(self._found)

    def look_or(self, if_unknown: str) -> str:
        try:
            return self.look()
        except OSError:
            return if_unknown

    def are_dormant(self) -> bool:
        """After a look. A new process may be on its way to the GPU, so its start counts too."""
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        if self._active_at is None:
            latest = max((each.start_ticks for each in self._found), default=0)
            self._active_at = latest / os.sysconf("SC_CLK_TCK")
        family = [*self._found, *processes.descendants(each.pid for each in self._found)]
        if any(processes.has_open(each.pid, path) for each in family for path in _DRIVER_DEVICES):
            self._active_at = now
        return now - self._active_at > DORMANT_SECONDS

    def end(self) -> None:
        """With TERM, and with KILL for those that stay."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            found, deadline = self._search(None), time.monotonic() + _KILL_AFTER_SECONDS
            for each in found:
                each.send(number)
            while time.monotonic() < deadline and not all(each.has_ended() for each in found):
                time.sleep(0.02)

    def _search(self, runner: Process | None) -> list[Process]:
        marked = [each for each in processes.marked(self._mark) if not is_detached(each.pid)]
        roots = [each.pid for each in (*marked, runner) if each]
        found = {*marked, *processes.descendants(roots, is_detached)}
        return [each for each in found if not each.zombie]
