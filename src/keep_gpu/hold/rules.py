"""What a hold does about each input. Pure: no I/O, threads or clock.

A step first enters its input in the book. Then it derives all that follows from the book alone:
who is served, the hold's phase, each GPU's orders, and the replies that are due. So the invariant
holds after any input: a GPU is ordered to keep exactly the memory that no loan covers.
"""

import math
from dataclasses import replace
from typing import Any

from keep_gpu.controller.controller import Orders, Report
from keep_gpu.errors import (
    DeviceError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.hold import announcements, events
from keep_gpu.hold import messages as m
from keep_gpu.hold.book import AWAY_SECONDS, Book, Visit
from keep_gpu.hold.giving_way import GivingWay
from keep_gpu.hold.lifecycle import DueStop, Ending, Trigger
from keep_gpu.hold.loan_rules import Lending
from keep_gpu.hold.loans import awaits_work, terms_for
from keep_gpu.hold.resize_rules import Resizing
from keep_gpu.machine import limits, requests
from keep_gpu.machine.requests import Stopped, StopResult
from keep_gpu.status import Cause, LoanPhase, Phase, State, notice_after
from keep_gpu.units import format_duration

STOP_SECONDS = 25  # less than a client waits for its reply
_SAME_PROGRAM_SECONDS = 5


def step(book: Book, message: m.Input, now: float) -> tuple[Book, list[m.Effect]]:
    """The next book, and what must be done to the world. `now` is on a monotonic clock."""
    if isinstance(message, m.Call) and isinstance(message.request, requests.Foretell):
        stop = m.Call(requests.Stop(when_done=message.request.when_done))
        return book, [m.Reply(message, step(book, stop, now)[0].outlook(book, now))]
    current = _Step(book, now)
    try:
        current.enter(message)
    except KeepGPUError as refusal:
        assert isinstance(message, m.Call)
        current.effects.append(m.Reply(message, refusal))
    current.derive()
    return current.book, current.effects


class _Step:
    def __init__(self, before: Book, now: float) -> None:
        self.book, self._before, self._now = before.copy(), before, now
        self.effects: list[m.Effect] = []
        self._new_stop: m.Call[requests.Stop] | None = None
        self._lending = Lending(self.book, self.effects, now)
        self._resizing = Resizing(self.book, self.effects)
        self._giving_way = GivingWay(self.book, self.effects, self._resizing, now)

    # Entering the input

    def enter(self, message: m.Input) -> None:
        """Raises the refusal of a call, and then has changed nothing."""
        book, lending = self.book, self._lending
        match message:
            case m.Blocked(reason, place) if not book.life.is_stopping:
                self._advance(Trigger.BLOCKED)
                words = book.outline().queued_words(place, reason)
                self.effects.append(events.Event("queued", words))
            case m.Claimed(gpus, vacant) if not book.life.is_stopping:
                self._advance(Trigger.CLAIMED)
                book.found_vacant = vacant
                book.reports = {gpu.uuid: Report.first(gpu) for gpu in gpus}
            case m.Acquiring():
                self._resizing.hear(message)
            case Report():
                self._take_report(message)
            case events.Event(text=text) if text not in book.remarks:  # each GPU may say the same
                book.remarks |= {text}
                self.effects.append(message)
            case m.Unclaimed():
                self._advance(Trigger.FREED)
                self.effects.append(announcements.ended(book))
            case m.Seen(loan_id, trigger, leftovers) if loan := book.loan(loan_id):
                lending.move(loan, trigger, leftovers=leftovers)
            case m.Strayed(programs):
                self.effects += [
                    events.remark(each.words) for each in programs if each not in book.strays
                ]
                book.strays = programs
            case m.Waiters():
                self._giving_way.hear(message)
            case m.HungUp(call):
                lending.hang_up(call)
            case m.Call():
                self._obey(message)

    def _obey(self, call: m.Call[Any]) -> None:
        """These are answered later, by whatever part of a step sees them through."""
        match call.request:
            case requests.Lend():
                self._giving_way.welcome_owner()
                self._lending.ask(call)
            case requests.Vacate():
                self._lending.vacate(call)
            case requests.Return():
                self._lending.give_back(call)
            case requests.Resize():
                self._resizing.ask(call)
            case requests.YieldToOwner():
                self._giving_way.welcome_owner()
                self._start_yielding(call)
            case requests.Stop():
                self._stop(call)
            case _:
                self._obey_at_once(call)
                self.effects.append(m.Reply(call))

    def _obey_at_once(self, call: m.Call[Any]) -> None:
        book = self.book
        match call.request:
            case requests.JobStarted():
                self._lending.job_has_started(call)
            case requests.Reoccupy():
                self._lending.reoccupy(call)
            case requests.Reclaim():
                self._giving_way.welcome_owner()
            case m.End(ending, drain):
                self._end(ending, Trigger.END if drain else Trigger.ABORT)
            case requests.Backlog(count, to_requeue):
                book.check_not_ending()
                book.backlog, book.to_requeue = count, to_requeue
            case requests.Extend(seconds, limit):
                if not book.life.can_be_extended:
                    book.check_not_ending()
                extended = book.expiry.extended(seconds, self._now)
                if book.due_stop and extended.deadline > book.due_stop.at:
                    raise NotPermittedError(self._is_due(book.due_stop))
                # Rounded, so that the clock's fractions cannot carry an exact request over.
                limits.within(limit, round(extended.total_seconds(), 3), "a hold")
                book.expiry = extended
                if book.life.ending:
                    self._advance(Trigger.EXTENDED)
                    book.backlog = book.to_requeue = 0  # they have left
                    self._resizing.forget_those_let_go()
            case m.CapTime(seconds):
                book.expiry = book.expiry.capped(seconds, self._now)
            case request:
                raise SettingsError(f"a hold does not take the order {request.op!r}")

    def _stop(self, call: m.Call[requests.Stop]) -> None:
        book, stop = self.book, call.request
        ending = Ending(Cause.STOPPED, stop.words(call.user))
        if stop.in_seconds:
            book.check_not_ending()
            if (due := book.due_stop) and due.by_admin and not call.by_admin:
                raise NotPermittedError(self._is_due(due))
            book.due_stop = DueStop(self._now + stop.in_seconds, ending, call.by_admin)
            self.effects.append(announcements.stop_is_due(book, stop.in_seconds, ending.reason))
            self.effects.append(m.Reply(call, Stopped(StopResult.SCHEDULED)))
            return
        if stop.when_done:
            book.when_done = ending
        else:
            self._end(ending, Trigger.END)
        self._new_stop = call

    def _is_due(self, due: DueStop) -> str:
        who = "root" if due.by_admin else "`keep-gpu stop --in`"
        left = format_duration(due.at - self._now)
        return f"{self.book.name} is to be stopped in {left}, and only {who} can change that"

    def _start_yielding(self, call: m.Call[requests.YieldToOwner]) -> None:
        book = self.book
        book.check_not_ending()
        if not book.was_held:
            raise NotObtainedError(f"{book.name} has no GPUs yet")
        for report in book.active:
            if report.gpu.exclusive:
                raise SettingsError(
                    "in exclusive-process mode, no process can arrive during a hold"
                )
            if report.why_blind and book.settings.yield_to != "anyone":
                raise SettingsError(report.why_blind)
        book.yields_to_owner = True
        self._lending.end_loan_of(None, requests.STANDING_ROOM)
        book.awaiting[call] = tuple(book.reports)

    def _take_report(self, report: Report) -> None:
        book, uuid, status = self.book, report.gpu.uuid, report.status
        earlier, book.reports[uuid] = book.reports[uuid], report
        before = earlier.status
        self._notice_other_users(earlier, report)
        if status.state is not before.state or status.attempts > before.attempts:
            self.effects.append(announcements.gpu_changed(book, before, report))
        if status.state.ended:
            # A start that may queue again keeps its claims until it is back at its place.
            if book.was_held or book.life.is_stopping or not book.settings.wait:
                context_stays = uuid in book.leaving and not earlier.closes_context
                self.effects.append(m.Unclaim(report.gpu, context_stays))
            self._lending.requeue_from(uuid)
            unwanted = self._resizing.forget_if_unwanted(report)
            if report.error and book.was_held and not (unwanted or book.life.is_stopping):
                self.effects.append(announcements.lost(book, report))

    def _notice_other_users(self, before: Report, report: Report) -> None:
        """Tell of each visit once, however many programs it has."""
        told_of, now = self.book.told_of, self._now
        told_of |= {visit: now for visit in _visits(before) if visit in told_of}
        new = [
            each for each in _visits(report) if now - told_of.get(each, -math.inf) > AWAY_SECONDS
        ]
        told_of |= dict.fromkeys(new, now)
        # A program on several GPUs comes to them all at once.
        if any(
            now - told_of.get(each._replace(uuid=""), -math.inf) > _SAME_PROGRAM_SECONDS
            for each in new
        ):
            told_of |= {each._replace(uuid=""): now for each in new}
            self.effects.append(announcements.taken(self.book))

    # Deriving the rest

    def derive(self) -> None:
        book, before = self.book, self._before
        if book.life.phase is Phase.ALLOCATING and book.reports:
            self._conclude_start()
        elif book.was_held and not (book.active or book.awaits_gpus or book.life.is_stopping):
            errors = "; ".join(str(report.error) for report in book.failed) or book.growth_error
            self._end(Ending.of(DeviceError(errors or "it has no GPU left")), Trigger.ABORT)
        if book.due_stop and self._now >= book.due_stop.at and not book.life.ending:
            self._end(book.due_stop.ending, Trigger.END)
        if book.was_held and not book.life.ending:
            self._keep_time()
        self._resizing.pursue()
        self._giving_way.pursue()
        self._lending.serve_line()
        if book.when_done and not (book.life.ending or book.backlog or book.line or book.work):
            self._end(book.when_done, Trigger.END)
        if book.work and book.life.phase is Phase.HOLDING:
            self._advance(Trigger.LEND)
        elif not book.work and book.life.phase in (Phase.LENT, Phase.DRAINING):
            self._advance(Trigger.ALL_RETURNED)
        self._give_orders()
        self._lending.hand_over()
        self._resizing.announce()
        self._answer_awaiting()
        self._answer_stops()
        if book.followed != before.followed:
            self.effects.append(m.Follow(book.followed))
        if _is_emptied(book) and not _is_emptied(before):
            self.effects.append(m.Leave())

    def _conclude_start(self) -> None:
        """All GPUs are reserved, or none stays so."""
        book = self.book
        if not book.failed:
            if all(report.status.state is not State.ALLOCATING for report in book.active):
                self._begin_holding()
        elif not book.active and (error := book.failed[0].error):
            may_pass = isinstance(error, NotObtainedError) and not isinstance(error, NeverFitsError)
            if may_pass and book.settings.wait:
                self.effects.append(m.QueueAgain(tuple(book.failed)))
                book.reports, book.orders = {}, {}
            else:
                self._end(Ending.of(error), Trigger.ABORT)

    def _begin_holding(self) -> None:
        book = self.book
        self._advance(Trigger.RESERVED)
        book.expiry, book.found_vacant = book.expiry.started(self._now), frozenset()
        for report in book.active:
            if report.gpu.exclusive and not book.for_job:
                how_long = "during the hold" if report.closes_context else "until this one exits"
                text = f"is in exclusive-process mode: no other process can start on it {how_long}"
                self.effects.append(events.remark(f"{report.gpu} {text}"))
        self.effects += [m.EndTurn(tuple(book.reports)), announcements.obtained(book)]

    def _keep_time(self) -> None:
        book, timeout, unused = self.book, self.book.settings.idle_timeout, self.book.unused_seconds
        if self._now >= book.expiry.notice_at:
            book.expiry = book.expiry.noticed()
            self.effects.append(announcements.expiring(book, self._now))
        if timeout and self._before.unused_seconds < notice_after(timeout) <= unused:
            self.effects.append(announcements.idle(book, max(0, timeout - unused)))
        if self._now >= book.expiry.deadline:
            self._end(Ending(Cause.EXPIRED, "its time is up"), Trigger.END)
        elif timeout and unused >= timeout and not book.work:
            reason = f"it was not used for {format_duration(timeout)}"
            self._end(Ending(Cause.IDLE, reason), Trigger.END)

    def _end(self, ending: Ending, trigger: Trigger) -> None:
        was_lent = self.book.life.phase is Phase.LENT
        if not self.book.life.ending:
            waiting = [loan.request for loan in self.book.line.values()]
            self.book.to_requeue += sum(each.requeue and not each.spooled for each in waiting)
            self.book.backlog = self.book.waiting_jobs
        self._advance(trigger, ending)
        if was_lent and self.book.life.phase is Phase.DRAINING:
            self.effects.append(announcements.draining(self.book))

    def _advance(self, trigger: Trigger, ending: Ending | None = None) -> None:
        book = self.book
        was_stopping, book.life = book.life.is_stopping, book.life.after(trigger, ending)
        if book.was_held and book.life.is_stopping and not was_stopping:
            self.effects.append(m.EndTurn(tuple(book.reports)))

    def _give_orders(self) -> None:
        book, lent = self.book, list(self.book.lent.values())
        for report in book.active:
            last, stop = book.orders.get(report.gpu.uuid), None
            terms = terms_for(report, lent, book.settings, ending=book.life.ending is not None)
            if book.life.ending and (book.life.is_stopping or not terms):
                stop = book.life.ending.reason
            elif report.gpu.uuid in book.leaving and not book.delaying(report.gpu.uuid):
                stop = "given back by a resize"
            elif book.failed and not book.was_held:
                stop = "another GPU of the hold was not to be had"
            is_joining = report.gpu.uuid in book.joining
            size = book.size_to_join if is_joining else book.settings.vram_to_keep
            yields = book.yields_to_owner or awaits_work(report.gpu, lent)
            was_vacant = last.was_vacant if last else report.gpu in book.found_vacant
            orders = Orders(last.number if last else 0, size, terms, yields, stop, was_vacant)
            if orders != last and not (last and last.stop):
                book.orders[report.gpu.uuid] = orders = replace(orders, number=orders.number + 1)
                self.effects.append(m.Order(report.gpu, orders))

    def _answer_awaiting(self) -> None:
        book = self.book
        unsettled = {
            uuid
            for loan in book.lent.values()
            if loan.phase is LoanPhase.LINGERING and not loan.leftovers and book.active
            for uuid in loan.uuids
        }
        for call, uuids in list(book.awaiting.items()):
            if book.has_obeyed(uuids) and unsettled.isdisjoint(uuids):
                del book.awaiting[call]
                is_resize = isinstance(call.request, requests.Resize)
                answer = requests.Resized(book.has_given_masks) if is_resize else None
                self.effects.append(m.Reply(call, answer))

    def _answer_stops(self) -> None:
        book = self.book
        if self._new_stop:
            outlook = book.outlook(self._before, self._now)
            book.stops[self._new_stop] = self._now + STOP_SECONDS, outlook
        for call, (deadline, outlook) in list(book.stops.items()):
            answer: Stopped | KeepGPUError
            if book.life.phase is Phase.ENDED:
                answer = Stopped(exiting=book.dedicated, outlook=outlook)
            elif not book.life.is_stopping:
                answer = Stopped(StopResult.DRAINING, outlook=outlook)
            elif self._now >= deadline:
                answer = book.release_timeout(STOP_SECONDS)
            else:
                continue
            del book.stops[call]
            self.effects.append(m.Reply(call, answer))


def _visits(report: Report) -> list[Visit]:
    users = report.other_users if report.other_user_has_stayed else ()
    return [Visit(each.uid, report.gpu.uuid, not report.status.held_bytes) for each in users]


def _is_emptied(book: Book) -> bool:
    return book.life.is_stopping and not book.active
