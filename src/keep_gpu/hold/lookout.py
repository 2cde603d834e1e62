"""Tell a hold of the programs in its shells and notebooks that have gone to other GPUs."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing

from keep_gpu.gpus.base import HOLD_VARIABLE, Backend
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.hold.book import Book
from keep_gpu.hold.messages import Strayed
from keep_gpu.machine.strays import StrayWatch, seconds_to_next_look
from keep_gpu.status import StrayProgram
from keep_gpu.system import processes
from keep_gpu.system.text import printable
from keep_gpu.system.threads import Mailbox, best_effort_in_thread

_KEPT_SECONDS = 5  # one that finds no room is gone again before its owner's shell has looked


class Lookout:
    def __init__(
        self, backend: Backend, book: Callable[[], Book], tell: Callable[[Strayed], None]
    ) -> None:
        self._backend, self._book, self._tell = backend, book, tell
        self._wakeups: Mailbox[bool] = Mailbox(1)
        self._thread: threading.Thread | None = None
        self._seen_at: dict[StrayProgram, float] = {}

    def start(self, driver: DriverWatch) -> None:
        """May be called again."""
        if not self._thread:
            self._thread = best_effort_in_thread("looking for strays", lambda: self._run(driver))

    def wake(self) -> None:
        self._wakeups.put(True)

    def _run(self, driver: DriverWatch) -> None:
        with closing(StrayWatch(self._backend, self._works_in_the_hold)) as watch:
            while not self._book().life.is_stopping:
                self._look(watch)
                must_look = driver.program_may_come or self._seen_at
                self._wakeups.get(seconds_to_next_look(driver) if must_look else math.inf)

    def _look(self, watch: StrayWatch) -> None:
        book, now, before = self._book(), time.monotonic(), tuple(self._seen_at)
        given = [report.gpu for report in book.active]
        for stray in watch.look(book.reports):
            for pid in stray.pids:
                text = f"{printable(processes.name(pid) or 'a program')} (pid {pid})"
                words = stray.words(self._backend, given)
                self._seen_at[StrayProgram(pid, stray.gpu.uuid, f"{text} {words}")] = now
        self._seen_at = {each: at for each, at in self._seen_at.items() if now - at < _KEPT_SECONDS}
        if tuple(self._seen_at) != before:
            self._tell(Strayed(tuple(self._seen_at)))

    def _works_in_the_hold(self, pid: int) -> bool:
        book = self._book()
        if processes.name(pid) == processes.OUR_NAME:
            return False
        # /proc shows a notebook's variables as they were before it called `use`.
        is_notebooks = book.notebook_pids and book.notebook_pids & {pid, *processes.ancestors(pid)}
        return bool(is_notebooks) or (
            processes.has_variable(pid, HOLD_VARIABLE, book.name)
            and processes.owner(pid) == os.getuid()
        )
