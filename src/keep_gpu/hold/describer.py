"""Turn a hold's book into the status that everybody on the machine may see."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from keep_gpu import __version__
from keep_gpu.controller.controller import Report, blank_status
from keep_gpu.gpus.base import GPU
from keep_gpu.hold.acquisition import Acquisition
from keep_gpu.hold.book import Book
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.status import UNRESPONSIVE, Cause, HeldGPU, HoldStatus, Phase, State
from keep_gpu.system.processes import user_name
from keep_gpu.units import Timestamp, now_text, time_in

_STUCK_SECONDS = 30
_AWAY = "it has given way, and is first in line to have it back"


class Describer:
    """Any thread may ask it for a status. It adds the wall clock's times, which the book lacks."""

    def __init__(
        self,
        hold_id: str,
        candidates: Sequence[GPU],
        coordinator: Coordinator,
        acquisition: Acquisition,
    ) -> None:
        self._id, self._candidates = hold_id, candidates
        self._coordinator, self._acquisition = coordinator, acquisition
        self._user, self._started_at = user_name(os.geteuid()), now_text()
        self._held_since: Timestamp | None = None
        self._growing_since: Timestamp | None = None

    def note_times(self, before: Book, book: Book) -> None:
        """For each step, before anybody sees its book."""
        if book.was_held and not before.was_held:
            self._held_since = now_text()
        if not before.given and (book.given or book.goal is not before.goal):
            self._growing_since = now_text()

    def reports(self, book: Book) -> list[Report]:
        """Of the GPUs that were taken or, until then, of the candidates."""

        def untaken(gpu: GPU) -> tuple[State, str]:
            if ending := book.life.ending:
                return State.FAILED if ending.error else State.RELEASED, ending.reason
            if book.life.phase is not Phase.QUEUED:
                return State.ALLOCATING, "looking at the GPUs"
            obstacle = self._acquisition.waiting_for.passed_over.get(gpu)
            return State.WAITING, obstacle.text if obstacle else "free"

        taken = [self._coordinator.latest(report) for report in book.reports.values()]
        away = [gpu for uuid, gpu in book.given.items() if uuid not in book.reports]
        taken += [Report(gpu, blank_status(gpu, State.WAITING, _AWAY)) for gpu in away]
        return taken or [Report(gpu, blank_status(gpu, *untaken(gpu))) for gpu in self._candidates]

    def status(self, book: Book) -> HoldStatus:
        reports, waiting_for = self.reports(book), self._acquisition.waiting_for
        hold, ending = book.outline(reports), book.life.ending
        keeps_its_time = ending is None or ending.cause is Cause.EXPIRED
        asked = book.asked
        return replace(
            hold,
            id=self._id,
            pid=os.getpid(),
            uid=os.geteuid(),
            user=self._user,
            version=__version__,
            reason=(hold.phase is Phase.QUEUED and waiting_for.summary) or hold.reason,
            started_at=self._started_at,
            held_since=self._held_since,
            expires_at=time_in(book.seconds_left(time.monotonic()) if keeps_its_time else None),
            idle_at=time_in(book.idle_seconds_left),
            growing_since=self._growing_since
            if book.given or (book.goal and book.goal_is_answered)
            else None,
            asked=asked and replace(asked, over_limit=bool(waiting_for.over_limit)),
            waiting_pids=tuple(loan.pid or os.getpid() for loan in book.line.values()),
            gpus=tuple(
                self._completed(book, *each) for each in zip(hold.gpus, reports, strict=True)
            ),
        )

    def _completed(self, book: Book, held: HeldGPU, report: Report) -> HeldGPU:
        gpu = report.gpu
        # A guest's threads also stand still while its program keeps the GIL.
        stuck = book.dedicated and self._coordinator.is_stuck(gpu, _STUCK_SECONDS)
        if stuck and report.status.state.holds_memory:
            return replace(held, state=UNRESPONSIVE, reason="its thread is stuck in the driver")
        return held
