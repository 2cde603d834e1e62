"""The part of a step that changes which GPUs a hold has, and how much of each. Pure.

A hold grows first and shrinks afterwards, so a refusal leaves it as it was. New GPUs are `joining`
until all of them are reserved. Those that are `leaving` take no new loan, and go with their last.
"""

from collections.abc import Collection
from dataclasses import replace

from keep_gpu.controller.controller import Report
from keep_gpu.controller.reservation import NOT_ALL_OF_THE_SYSTEM, check_fit
from keep_gpu.errors import KeepGPUError, NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.hold import announcements, events
from keep_gpu.hold import messages as m
from keep_gpu.hold.book import Book
from keep_gpu.machine.requests import Resize
from keep_gpu.status import State
from keep_gpu.system.text import first_line, plural
from keep_gpu.units import Size


class Resizing:
    def __init__(self, book: Book, effects: list[m.Effect]) -> None:
        self._book, self._effects = book, effects

    # Inputs

    def ask(self, call: m.Call[Resize]) -> None:
        book, wanted = self._book, call.request
        if not book.dedicated:
            raise SettingsError(
                f"{book.name} lives in a program, which has chosen its GPUs and size"
            )
        book.check_not_ending()
        if not book.was_held:
            raise NotObtainedError(f"{book.name} has no GPUs yet; stop it, and start it anew")
        if wanted.size:
            self._check_size(wanted.size, wanted.among)
        if wanted.count and min(wanted.count, len(self._staying(wanted.among))) < len(book.active):
            self._check_can_give_back()
        if wanted.count is None:
            self._set_size(wanted)
            book.awaiting[call] = tuple(book.reports)
        else:
            self._give_up(NotObtainedError("a later resize has taken this one's place"))
            book.goal, book.goal_is_answered, book.growth_error = call, False, None

    def reclaim(self, uuids: Collection[str]) -> None:
        """Queue for any one of these GPUs, in place of the last such goal."""
        book = self._book
        staying = [each.gpu.uuid for each in book.active if each.gpu.uuid not in book.leaving]
        goal = Resize(len(staying) + 1, (*staying, *sorted(uuids)), wait=True) if uuids else None
        if goal != (book.goal and book.goal.request):
            self._give_up(None)
            if goal:
                book.goal, book.goal_is_answered, book.is_reclaiming = m.Call(goal), True, True
                self.pursue()

    def _check_size(self, size: Size, among: tuple[str, ...]) -> None:
        for report in self._staying(among):
            if size.kind == "all" and report.gpu.integrated:
                raise SettingsError(NOT_ALL_OF_THE_SYSTEM)
            check_fit(report.gpu, size, report.context_bytes or 0)

    def _check_can_give_back(self) -> None:
        for report in self._book.active:
            if report.gpu.exclusive and not report.closes_context:
                raise SettingsError(
                    "its GPUs take one process each, and the torch engine cannot leave one; stop "
                    "the hold, and start a smaller one"
                )

    def hear(self, news: m.Acquiring) -> None:
        book, goal = self._book, self._book.goal
        if goal is None or news.errand is not book.acquiring:  # it has been called off since
            self._effects += map(m.Unclaim, news.claimed)
        elif news.error:
            self._fail(news.error)
        elif news.claimed:
            book.acquiring, book.waiting_for_more = None, None
            book.reports |= {gpu.uuid: Report.first(gpu) for gpu in news.claimed}
            book.joining = frozenset(gpu.uuid for gpu in news.claimed)
        else:
            book.waiting_for_more = f"{plural(news.errand.count, 'more GPU')} wanted: {news.reason}"
            if not book.is_reclaiming:  # the owner has changed their mind about an earlier shrink
                book.leaving = frozenset(self._being_freed())
            words = book.outline().queued_words(None, book.waiting_for_more)
            self._effects.append(events.Event("queued", words))
            self._accept(goal)

    def forget_if_unwanted(self, report: Report) -> bool:
        """For a GPU whose controller has ended. False if the hold has lost one that it wants."""
        book, uuid, error = self._book, report.gpu.uuid, report.error
        if uuid in book.joining:  # then none of them joins
            book.leaving, book.joining = book.leaving | book.joining, frozenset()
            may_pass = isinstance(error, NotObtainedError) and not isinstance(error, NeverFitsError)
            if may_pass and book.goal and book.goal.request.wait:
                book.waiting_for_more = "more GPUs wanted: their memory was not to be had"
                self._accept(book.goal)
            elif error:
                self._fail(error)
        elif error and uuid not in book.leaving:  # one that was to be given back takes its place
            book.leaving -= {*sorted(book.leaving - {*self._being_freed()})[:1]}
        if unwanted := uuid in book.leaving:
            self._forget(uuid)
        return unwanted

    def forget_those_let_go(self) -> None:
        """For a hold that goes on after all. It gave its idle GPUs back when its time was up."""
        book = self._book
        book.leaving |= {each.gpu.uuid for each in book.active if book.orders[each.gpu.uuid].stop}
        for uuid in [
            uuid for uuid, each in book.reports.items() if each.status.state is State.RELEASED
        ]:
            self._forget(uuid)

    def _forget(self, uuid: str) -> None:
        book = self._book
        del book.reports[uuid], book.orders[uuid]
        book.leaving -= {uuid}
        for loan in book.lent.values():
            others = tuple(each for each in loan.uuids if each != uuid)
            book.lent[loan.id] = replace(loan, uuids=others)

    # What follows from any change

    def pursue(self) -> None:
        book = self._book
        if refusal := book.life.refusal(book.name):
            self._give_up(refusal)
            return
        if any(book.reports[uuid].status.state is State.ALLOCATING for uuid in book.joining):
            return
        if book.joining:
            self._let_join()
        if (call := book.goal) is None or (goal := call.request).count is None:
            return
        staying = self._staying(goal.among)
        if len(staying) >= goal.count:
            self._keep(sorted(staying, key=self._use_of, reverse=True)[: goal.count])
            self._accept(call)
            self._give_up(None)
        elif book.acquiring is None and not self._being_freed():
            lacking, is_retry = goal.count - len(staying), book.waiting_for_more is not None
            gave_way_at = book.gave_way_at if book.is_reclaiming else None
            book.acquiring = m.Acquire(
                lacking, goal, book.size_to_join, tuple(book.reports), is_retry, gave_way_at
            )
            self._effects.append(book.acquiring)

    def _staying(self, among: tuple[str, ...]) -> list[Report]:
        """The GPUs that could stay, among these."""
        return [
            each
            for each in self._book.active
            if each.gpu.uuid in (among or self._book.reports)
            and each.gpu.uuid not in self._being_freed()
        ]

    def _being_freed(self) -> list[str]:
        return [uuid for uuid in self._book.leaving if not self._book.delaying(uuid)]

    def _use_of(self, report: Report) -> tuple[int, bool, bool]:
        """Idle GPUs are given back first, and of those, the ones that others have come to."""
        loans = self._book.delaying(report.gpu.uuid)
        return len(loans), report.has_owners_process, not report.other_users

    def _let_join(self) -> None:
        book, new = self._book, tuple(sorted(self._book.joining))
        for loan in book.lent.values():
            if not loan.request.waits_its_turn:  # a shell's room is on all of its hold's GPUs
                book.lent[loan.id] = replace(loan, uuids=loan.uuids + new)
        book.given = {uuid: gpu for uuid, gpu in book.given.items() if uuid not in new}
        book.added, book.joining = book.added | book.joining, frozenset()
        self._effects.append(m.EndTurn(new))

    def _keep(self, kept: list[Report]) -> None:
        book = self._book
        for report in book.failed:
            self._forget(report.gpu.uuid)
        book.leaving = frozenset(book.reports) - {each.gpu.uuid for each in kept}

    def _set_size(self, wanted: Resize) -> None:
        if wanted.size:
            self._book.settings = replace(self._book.settings, vram_to_keep=wanted.size)

    def _accept(self, goal: m.Call[Resize]) -> None:
        book = self._book
        if not book.goal_is_answered:
            book.given = {}  # the owner has said anew what the hold is to have
            self._set_size(goal.request)
            book.awaiting[goal], book.goal_is_answered = tuple(book.reports), True

    def _fail(self, error: KeepGPUError) -> None:
        if self._book.goal and self._book.goal_is_answered:  # it was queued, so nobody is asking
            self._book.given = {}
            self._book.growth_error = first_line(error)
            self._effects.append(
                events.remark(f"{self._book.name} cannot grow: {first_line(error)}")
            )
        self._give_up(type(error)(first_line(error)))  # admission's advice is for a new hold

    def _give_up(self, error: KeepGPUError | None) -> None:
        """Have no goal, and no place in the queue."""
        book = self._book
        if book.goal and not book.goal_is_answered:
            self._effects.append(m.Reply(book.goal, error))
        if book.acquiring:
            self._effects.append(m.StopAcquiring())
        book.goal = book.acquiring = book.waiting_for_more = None
        book.is_reclaiming = False

    def announce(self) -> None:
        """Tell of a new shape once every GPU has it."""
        book = self._book
        shape = (frozenset(book.reports), book.settings.vram_to_keep)
        settled = not (book.joining or book.life.ending) and book.has_obeyed(tuple(book.reports))
        if book.was_held and shape != book.announced and settled:
            has_given_way = book.announced and (book.announced[0] - shape[0]) & book.given.keys()
            if book.announced and not has_given_way:  # which has been told as such
                self._effects.append(announcements.resized(book))
            book.announced = shape
