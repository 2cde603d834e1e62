"""Turn a hold's book into the status that everybody on the machine may see."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from keep_gpu import __version__
from keep_gpu.control.controller import Report, blank_status
from keep_gpu.devices.base import GPU
from keep_gpu.hold.acquisition import Acquisition
from keep_gpu.hold.book import Book
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.status import (
    LONGEST_TEXT,
    UNRESPONSIVE,
    Asked,
    Cause,
    HeldGPU,
    HoldStatus,
    Phase,
    State,
)
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp, now_text, time_in

_STUCK_SECONDS = 30
# So that a snapshot of 64 GPUs, or of hundreds of small jobs, fits in one message.
_LONGEST_GPU_REASON = 250
_MOST_LISTED_LOANS = 100


class ForJob(NamedTuple):
    """The job that a hold is made for."""

    id: str
    command: str
    queued_at: Timestamp
    asked: Asked


class Describer:
    """Any thread may ask it for a status. It adds the wall clock's times, which the book lacks."""

    def __init__(
        self,
        candidates: Sequence[GPU],
        job: ForJob | None,
        dedicated: bool,
        coordinator: Coordinator,
        acquisition: Acquisition,
    ) -> None:
        self._candidates, self._job, self._dedicated = candidates, job, dedicated
        self._coordinator, self._acquisition = coordinator, acquisition
        self._user, self._started_at = user_name(os.geteuid()), job.queued_at if job else now_text()
        self._held_since: Timestamp | None = None
        self._growing_since: Timestamp | None = None
        self._timeout_at: Timestamp | None = None

    def note_times(self, before: Book, book: Book) -> None:
        """For each step, before anybody sees its book."""
        if book.was_held and not before.was_held:
            self._held_since = now_text()
            self._timeout_at = time_in(self._job.asked.seconds if self._job else None)
        if book.goal is not before.goal:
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
        return taken or [Report(gpu, blank_status(gpu, *untaken(gpu))) for gpu in self._candidates]

    def status(self, book: Book) -> HoldStatus:
        life, left = book.life, book.seconds_left(time.monotonic())
        commands = (loan.request.command for loan in book.lent.values())
        command = next(filter(None, commands), self._job.command if self._job else None)
        reason = self._acquisition.waiting_for.summary if life.phase is Phase.QUEUED else None
        reason = reason or book.waiting_for_more
        if life.ending:
            reason, left = life.ending.reason, left if life.ending.cause is Cause.EXPIRED else None
        due = book.due_stop
        asked = self._job.asked if self._job and not book.was_held else book.asked
        return HoldStatus(
            name=book.name,
            pid=os.getpid(),
            uid=os.geteuid(),
            user=self._user,
            phase=life.phase,
            reason=reason and printable(reason, LONGEST_TEXT),
            cause=life.ending.cause.value if life.ending else None,
            note=book.settings.note,
            command=command and printable(command, LONGEST_TEXT),
            started_at=self._started_at,
            held_since=self._held_since,
            expires_at=time_in(left),
            idle_at=time_in(book.idle_seconds_left),
            timeout_at=self._timeout_at,
            asked=asked
            and replace(asked, over_limit=bool(self._acquisition.waiting_for.over_limit)),
            due_stop=printable(due.ending.reason)
            if due and due.at <= book.expiry.deadline
            else None,
            for_job=book.for_job,
            waiting_pids=tuple(loan.pid or os.getpid() for loan in book.line.values()),
            simulated=self._candidates[0].simulated,
            gpus=tuple(self._as_seen_by_all(book, each) for each in self.reports(book)),
            version=__version__,
            loans=tuple(loan.status for loan in book.lent.values())[:_MOST_LISTED_LOANS],
            id=self._job.id if self._job else None,
            waiting_jobs=book.waiting_jobs,
            ends_when_done=book.when_done is not None,
            growth_error=book.growth_error and printable(book.growth_error, LONGEST_TEXT),
            growing_since=self._growing_since if book.goal and book.goal_is_answered else None,
        )

    def _as_seen_by_all(self, book: Book, report: Report) -> HeldGPU:
        gpu, status, size = report.gpu, report.status, book.settings.vram_to_keep
        in_use = report.has_owners_process or any(gpu.uuid in each.uuids for each in book.work)
        held = HeldGPU(
            **vars(status),
            # Of `all`, a job is promised the whole card.
            promised_bytes=size.on(gpu.total_bytes, gpu.total_bytes) if self._job else None,
            context_bytes=report.context_bytes,
            used_by_program=report.used_by_program,
            leaving=gpu.uuid in book.leaving,
            other_users=report.other_users,
            taken=bool(report.other_users) and not (status.held_bytes or in_use),
        )
        # A guest's threads also stand still while its program keeps the GIL.
        stuck = self._dedicated and self._coordinator.is_stuck(gpu, _STUCK_SECONDS)
        if stuck and status.state.holds_memory:
            return replace(held, state=UNRESPONSIVE, reason="its thread is stuck in the driver")
        return replace(held, reason=printable(status.reason, _LONGEST_GPU_REASON))
