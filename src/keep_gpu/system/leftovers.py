"""Find the processes that a job or a shell has left running, whatever became of their parents."""

from keep_gpu.system import processes
from keep_gpu.system.processes import Process
from keep_gpu.system.spawn import is_detached


class Leftovers:
    """They are known by the mark that they have inherited."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._found: list[Process] = []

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

    def _search(self, runner: Process | None) -> list[Process]:
        marked = [each for each in processes.marked(self._mark) if not is_detached(each.pid)]
        roots = [each.pid for each in (*marked, runner) if each]
        found = {*marked, *processes.descendants(roots, is_detached)}
        return [each for each in found if not each.zombie]
