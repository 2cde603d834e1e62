"""The part of a step that moves loans through their table. Pure.

Jobs get their GPUs in the order of the line, and are told of them in the same order.
"""

import math
from dataclasses import replace
from typing import Any

from keep_gpu.errors import KeepGPUError, NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.hold import announcements
from keep_gpu.hold.book import Book
from keep_gpu.hold.loans import (
    BEFORE_GRANT,
    TRANSITIONS,
    Loan,
    LoanTrigger,
    bytes_taken,
    can_await_work,
    choose_gpus,
    spare_bytes,
)
from keep_gpu.hold.messages import Call, Effect, Reply
from keep_gpu.machine.requests import JobStarted, Lend, Lent, LentGPU, Reoccupy, Return, Vacate
from keep_gpu.status import LoanKind, LoanPhase
from keep_gpu.system.text import plural

ASK_AGAIN_SECONDS = 5  # how long a refused borrower keeps its place
START_SECONDS = 5  # how long the next job waits for the one before it to start

_LATE_SECONDS = 0.5


class Lending:
    def __init__(self, book: Book, effects: list[Effect], now: float) -> None:
        self._book, self._effects, self._now = book, effects, now

    # Inputs

    def ask(self, call: Call[Lend]) -> None:
        book, request = self._book, call.request
        book.check_not_ending()
        earlier = self._in_line(call.pid, request.mark)
        loan = Loan(earlier[0].id if earlier else book.last_loan_id + 1, request, call.pid)
        if self._renewed_by(loan):  # it has a new need, and keeps its turn
            book.line = {loan.id: loan} | book.line
        book.last_loan_id = max(book.last_loan_id, loan.id)
        self._answer(loan, NotObtainedError("it has asked again"))
        book.line[loan.id], book.asking[loan.id] = loan, call
        if request.is_next:
            book.line = dict(
                sorted(book.line.items(), key=lambda item: not item[1].request.is_next)
            )
        # Each call that waits keeps a descriptor open, so those far back must ask again instead.
        timeout = request.patience_seconds if self._ahead_of(loan) < book.most_asking else 0
        book.line[loan.id] = loan = replace(loan, deadline=self._now + timeout)
        if isinstance(chosen := self._choose(loan), NeverFitsError):
            self.move(loan, LoanTrigger.GIVEN_UP, chosen)

    def hang_up(self, call: Call[Lend]) -> None:
        for loan in self._loans_of(call.pid, call.request.mark):
            if self._book.asking.get(loan.id) is call:
                self.move(loan, LoanTrigger.GIVEN_UP)

    def job_has_started(self, call: Call[JobStarted]) -> None:
        self.move(self._lent_to(call.pid, call.request.mark), LoanTrigger.STARTED)

    def vacate(self, call: Call[Vacate]) -> None:
        loan, uuid = self._lent_to(call.pid, call.request.mark), call.request.uuid
        self._book.lent[loan.id] = replace(loan, vacated=loan.vacated | {uuid})
        self._book.awaiting[call] = (uuid,)

    def reoccupy(self, call: Call[Reoccupy]) -> None:
        loan = self._lent_to(call.pid, call.request.mark)
        self._book.lent[loan.id] = replace(loan, vacated=loan.vacated - {call.request.uuid})

    def give_back(self, call: Call[Return]) -> None:
        """Answered after one attempt to take the memory back, or once it is known to stay lent."""
        self._book.awaiting[call] = self.end_loan_of(call.pid, call.request.mark)

    def end_loan_of(self, pid: int | None, mark: str) -> tuple[str, ...]:
        """Returns the GPUs that it had."""
        loans = self._loans_of(pid, mark)
        for loan in loans:
            trigger = LoanTrigger.RETURNED if loan.may_linger else LoanTrigger.GONE
            self.move(loan, trigger, is_returned=True)
        return tuple(uuid for loan in loans for uuid in loan.uuids)

    def _loans_of(self, pid: int | None, mark: str) -> list[Loan]:
        return _of(self._book.lent, pid, mark) + self._in_line(pid, mark)

    def _renewed_by(self, loan: Loan) -> list[Loan]:
        """The loan that this one is to replace. That lasts until this one has its turn."""
        lent = _of(self._book.lent, loan.pid, loan.request.mark)
        return lent if loan.request.open_ended else []

    def _in_line(self, pid: int | None, mark: str) -> list[Loan]:
        return _of(self._book.line, pid, mark)

    def _lent_to(self, pid: int | None, mark: str) -> Loan:
        for loan in _of(self._book.lent, pid, mark):
            return loan
        raise SettingsError(f"{self._book.name} is not lent to this process")

    # The table

    def move(
        self, loan: Loan, trigger: LoanTrigger, refusal: KeepGPUError | None = None, **changes: Any
    ) -> None:
        """The one place where a loan changes its phase. `refusal` is for one that ends unserved."""
        book = self._book
        if (phase := TRANSITIONS[loan.phase].get(trigger)) is None:
            return
        moved = replace(loan, phase=phase, **changes)
        book.line.pop(loan.id, None)
        book.lent[loan.id] = moved
        match phase:
            case LoanPhase.WAITING:
                del book.lent[loan.id]
                moved = replace(moved, uuids=(), deadline=self._now)  # it is told, and asks again
                book.line = dict(sorted({**book.line, loan.id: moved}.items()))
            case LoanPhase.CHECKING if loan.pid is None:
                self.move(moved, LoanTrigger.AWAKE)
            case LoanPhase.GRANTED:
                self._effects.append(announcements.lent(book, moved))
                self._answer(
                    moved, Lent(tuple(self._describe(moved, each) for each in moved.uuids))
                )
                if loan.request.kind is not LoanKind.JOB or loan.pid is None:
                    self.move(moved, LoanTrigger.STARTED)
            case LoanPhase.OVER:
                del book.lent[loan.id]
                absent = NotObtainedError(f"{book.name} has passed over a borrower that was absent")
                self._answer(loan, refusal or absent)
                if loan.phase not in BEFORE_GRANT:
                    self._effects.append(announcements.returned(book, moved))

    def _answer(self, loan: Loan, answer: Lent | KeepGPUError) -> None:
        if call := self._book.asking.pop(loan.id, None):
            self._effects.append(Reply(call, answer))

    def _describe(self, loan: Loan, uuid: str) -> LentGPU:
        book, report = self._book, self._book.reports[uuid]
        return LentGPU(
            uuid,
            report.context_bytes or 0,
            report.closes_context and bytes_taken(loan.request, report.gpu) == math.inf,
            report.status.held_bytes,
            awaits_work=uuid in loan.awaited,
            spare_bytes=spare_bytes(report, list(book.lent.values()), book.settings),
            is_new=uuid in book.added,
        )

    # What follows from any change

    def serve_line(self) -> None:
        """Give GPUs to the loans whose turn it is, and refuse those that cannot wait."""
        book = self._book
        book.why_jobs_wait = None
        if refusal := book.life.refusal(book.name):
            for loan in [*book.line.values(), *book.lent.values()]:  # a granted one goes on
                self.move(loan, LoanTrigger.GIVEN_UP, refusal)
            for loan in [loan for loan in book.lent.values() if loan.request.open_ended]:
                self.move(loan, LoanTrigger.GONE)
            return
        overdue = [loan for loan in book.line.values() if loan.deadline <= self._now]
        for loan in overdue:
            # If this step is late, the hold was paused, and may not have read the borrower's call.
            if loan.id not in book.asking and self._now - loan.deadline < _LATE_SECONDS:
                self.move(loan, LoanTrigger.GIVEN_UP)
        for loan in [loan for loan in book.line.values() if not loan.request.waits_its_turn]:
            self._take_turn(loan)
        while book.line and self._take_turn(next(iter(book.line.values()))):
            pass
        for loan in overdue:
            if loan.id in book.line and self._renewed_by(loan):  # it has no place to lose
                self.move(loan, LoanTrigger.GIVEN_UP, self._why_it_waits(loan))
            elif loan.id in book.line:
                self._answer(loan, self._why_it_waits(loan))
                book.line[loan.id] = replace(loan, deadline=self._now + ASK_AGAIN_SECONDS)

    def _take_turn(self, loan: Loan) -> bool:
        """True if it has left the line."""
        chosen = self._choose(loan)
        if loan.id in self._book.asking:
            if isinstance(chosen, NeverFitsError):
                self.move(loan, LoanTrigger.GIVEN_UP, chosen)
            elif isinstance(chosen, tuple):
                self._begin(loan, chosen)
        if loan.id in self._book.line and not isinstance(chosen, tuple):
            self._book.why_jobs_wait = str(chosen)
        return loan.id not in self._book.line

    def _begin(self, loan: Loan, uuids: tuple[str, ...]) -> None:
        for earlier in self._renewed_by(loan):
            self.move(earlier, LoanTrigger.GONE)
        reports, deadline = self._book.reports, self._now + START_SECONDS
        awaited = frozenset(each for each in uuids if can_await_work(loan.request, reports[each]))
        self.move(loan, LoanTrigger.TURN, uuids=uuids, awaited=awaited, deadline=deadline)

    def _choose(self, loan: Loan) -> tuple[str, ...] | NotObtainedError:
        book = self._book
        if not book.was_held:
            return NotObtainedError(f"{book.name} has no GPUs yet")
        away = NotObtainedError(f"{book.name} has given way, and is first in line to have it back")
        request = loan.request
        # Such a job would silently get fewer GPUs than its hold has.
        if (
            request.waits_its_turn
            and not request.count
            and book.given.keys() & (request.uuids or book.given)
        ):
            return away
        try:
            renewed = self._renewed_by(loan)
            lent = [each for each in book.lent.values() if each not in renewed]
            return choose_gpus(loan, book.lendable, lent, book.settings)
        except NotObtainedError as error:
            return away if book.given and isinstance(error, NeverFitsError) else error

    def _ahead_of(self, loan: Loan) -> int:
        return list(self._book.line).index(loan.id)

    def _why_it_waits(self, loan: Loan) -> NotObtainedError:
        chosen, ahead = self._choose(loan), f"has {plural(self._ahead_of(loan), 'request')} ahead"
        if isinstance(chosen, tuple):
            return NotObtainedError(f"{self._book.name} {ahead}")
        return NotObtainedError(f"{chosen}, and {ahead}") if self._ahead_of(loan) else chosen

    def requeue_from(self, lost_uuid: str) -> None:
        """A job that was about to get this GPU goes back to its place, to wait for another."""
        for loan in list(self._book.lent.values()):
            if lost_uuid in loan.uuids:
                self.move(loan, LoanTrigger.GPU_LOST)

    def hand_over(self) -> None:
        """Move on the loans whose memory is free. A job waits for earlier jobs to start."""
        book, earlier_is_starting = self._book, False
        for loan in list(book.lent.values()):
            in_turn = loan.request.waits_its_turn
            if book.has_obeyed(loan.uuids) and not (in_turn and earlier_is_starting):
                self.move(loan, LoanTrigger.FREED)
            if in_turn and book.lent[loan.id].phase in (*BEFORE_GRANT, LoanPhase.GRANTED):
                earlier_is_starting |= self._now < loan.deadline


def _of(loans: dict[int, Loan], pid: int | None, mark: str) -> list[Loan]:
    return [loan for loan in loans.values() if loan.pid == pid and loan.request.mark == mark]
