"""The part of a step that minds who waits for a GPU that the hold keeps idle. Pure.

Its owner hears of them. With `give_way`, such a GPU passes to a waiter: that is a shrink, and then
a growth at the front of the queue. For as long as the owner has not come back, the hold asks only
for the GPUs that would serve no other waiter.
"""

from collections.abc import Collection, Sequence

from keep_gpu.hold import announcements
from keep_gpu.hold import messages as m
from keep_gpu.hold.book import AWAY_SECONDS, Book
from keep_gpu.hold.resize_rules import Resizing
from keep_gpu.machine.queue import Ticket


def allot(
    tickets: Sequence[Ticket], claimed: Collection[str], kept: Collection[str]
) -> dict[str, str]:
    """The user whom each GPU would serve. All holds find the same, so two can serve one."""
    allotted: dict[str, str] = {}
    for ticket in tickets:
        possible = [uuid for uuid in ticket.within_reach if uuid not in (*kept, *allotted)]
        if len(possible) >= ticket.need:
            possible.sort(key=lambda uuid: (uuid in claimed, uuid))  # free ones first
            allotted |= dict.fromkeys(possible[: ticket.need], ticket.user)
    return allotted


class GivingWay:
    def __init__(self, book: Book, effects: list[m.Effect], resizing: Resizing, now: float) -> None:
        self._book, self._effects, self._resizing, self._now = book, effects, resizing, now

    def hear(self, waiters: m.Waiters) -> None:
        book = self._book
        ours = {report.gpu.uuid for report in book.active} - book.leaving
        kept = waiters.kept | (ours - book.giving_way)
        book.allotted = allot(waiters.tickets, waiters.claimed | ours, kept)
        if passing := book.giving_way & book.allotted.keys():
            book.gave_way_at = book.gave_way_at if book.given else self._now
            book.given |= {uuid: book.reports[uuid].gpu for uuid in passing}
            book.leaving, book.still_idle = book.leaving | passing, book.still_idle | passing
            self._effects.append(announcements.gave_way(book, tuple(sorted(passing))))
        self._tell_owner(waiters)

    def _tell_owner(self, waiters: m.Waiters) -> None:
        book = self._book
        idle = {report.gpu.uuid for report in book.idle}
        others = [each for each in waiters.tickets if each.user != waiters.own_user]
        unserved = [each for each in others if each.user not in book.allotted.values()]
        book.wanted_by = tuple(
            dict.fromkeys(each.user for each in unserved if each.within_reach & idle)
        )
        told = {user for user, at in book.wanted_at.items() if self._now - at < AWAY_SECONDS}
        if {*book.wanted_by} - told:
            self._effects.append(announcements.wanted(book))
        still_waiting = told & {each.user for each in others}
        book.wanted_at |= dict.fromkeys({*book.wanted_by, *still_waiting}, self._now)

    def welcome_owner(self) -> None:
        self._book.still_idle = frozenset()

    def pursue(self) -> None:
        book = self._book
        if (
            book.line
            or book.backlog
            or any(
                each.has_owners_process for each in book.active if each.gpu.uuid in book.still_idle
            )
        ):
            self.welcome_owner()
        if book.life.ending:
            book.given, book.wanted_by = {}, ()
        elif not book.joining and (book.is_reclaiming or not book.goal):
            left_to_others = book.still_idle & book.allotted.keys()
            self._resizing.reclaim(book.given.keys() - book.reports.keys() - left_to_others)
