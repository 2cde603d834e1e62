"""A hold's book with nothing around it: the test plays the controllers, the follower and time."""

from dataclasses import replace

from keep_gpu import DeviceError, State
from keep_gpu.controller.controller import Report
from keep_gpu.gpus.base import GPU
from keep_gpu.hold import messages as m
from keep_gpu.hold.book import Book
from keep_gpu.hold.events import Event
from keep_gpu.hold.lifecycle import Expiry
from keep_gpu.hold.loans import LoanTrigger
from keep_gpu.hold.rules import step
from keep_gpu.machine import requests
from keep_gpu.machine.queue import Ticket
from keep_gpu.options import HoldSettings
from keep_gpu.status import LoanKind, LoanPhase
from keep_gpu.units import GIB


class Rig:
    def __init__(self, gpus=2, held=True, spare=0, most_asking=1000, **options):
        settings = HoldSettings.parse({"name": "exp", **options})
        self.book = Book(
            settings, Expiry(settings.duration), dedicated=True, most_asking=most_asking
        )
        self.gpus = [GPU(index, f"GPU-{index}", "card", 80 * GIB) for index in range(gpus + spare)]
        self._first = tuple(self.gpus[:gpus])
        self.now, self.effects, self.replies, self.orders = 0.0, [], {}, {}
        if held:
            self.obtain()

    def obtain(self):
        self.send(m.Claimed(self._first))
        self.settle()

    def send(self, message):
        self.book, effects = step(self.book, message, self.now)
        self.effects += effects
        for effect in effects:
            if isinstance(effect, m.Reply):
                assert effect.call not in self.replies, "a second reply"
                self.replies[effect.call] = effect.answer
            elif isinstance(effect, m.Order):
                self.orders[effect.gpu.index] = effect.orders
        return message

    def call(self, request, pid=None):
        return self.send(m.Call(request, pid, "alice"))

    def pass_time(self, seconds):
        """With a step at each deadline that the book names, and at no other time."""
        end = self.now + seconds
        while (deadline := self.book.next_deadline(self.now)) <= end:
            self.now = deadline
            self.send(None)
        self.now = end

    # The controllers

    def report(self, index, state, obeyed=None, **facts):
        report = Report.first(self.gpus[index])
        status = replace(report.status, state=state, held_bytes=70 if state.holds_memory else 0)
        obeyed = obeyed or self.orders[index].number
        self.send(report._replace(status=status, obeyed=obeyed, **facts))

    def obey(self, index, orders=None, **facts):
        orders = orders or self.orders[index]
        state = State.RELEASED if orders.stop else State.YIELDED if orders.loan else State.WORKING
        self.report(index, state, orders.number, **facts)

    def lose(self, index):
        self.report(index, State.FAILED, error=DeviceError(f"GPU {index} is lost"))

    def settle(self):
        """Every controller obeys, and every borrower is found awake."""
        while True:
            book = self.book
            late = [each.gpu for each in book.active if not book.has_obeyed((each.gpu.uuid,))]
            checked = [loan for loan in book.followed if loan.phase is LoanPhase.CHECKING]
            if late:
                self.obey(late[0].index)
            elif checked:
                self.send(m.Seen(checked[0].id, LoanTrigger.AWAKE))
            else:
                return

    # The machine's queue

    def idle(self, index, seconds):
        self.report(index, State.WORKING, idle_since="2026-01-01T00:00:00Z", unused_seconds=seconds)

    def waiters(self, *needs, reach=None, **others):
        """Each of bob's requests needs that many GPUs, of those that it could have."""
        uuids = frozenset(f"GPU-{each}" for each in reach or range(len(self.gpus)))
        tickets = tuple(Ticket("bob", 9, uuids, need=need, within_reach=uuids) for need in needs)
        self.send(m.Waiters(tickets, "alice", **others))

    def get_back(self, index):
        self.send(m.Acquiring(self.book.acquiring, (self.gpus[index],)))
        self.settle()

    # The borrowers, each known by its pid

    def ask(self, pid, kind="job", timeout=3600, **wishes):
        request = requests.Lend(
            LoanKind(kind),
            pid and f"job{pid} --token=secret",
            str(pid),
            patience_seconds=timeout,
            **wishes,
        )
        return self.call(request, pid)

    def say(self, pid, kind):
        return self.call(kind(str(pid)), pid)

    def start(self, pid, **wishes):
        """Ask, and start the job if it is served."""
        call = self.ask(pid, **wishes)
        self.settle()
        if self.got(call):
            self.say(pid, requests.JobStarted)
        return call

    def see(self, pid, trigger, leftovers=""):
        (loan,) = (each for each in self.book.followed if each.pid == pid)
        self.send(m.Seen(loan.id, LoanTrigger[trigger], leftovers))

    def finish(self, pid):
        self.say(pid, requests.Return)
        self.see(pid, "GONE")
        self.settle()

    def got(self, call):
        """The numbers of the GPUs that it was lent, if any."""
        return [int(gpu.uuid[-1]) for gpu in getattr(self.replies.get(call), "gpus", ())]

    @property
    def kept(self):
        """The GPUs that are ordered to keep their memory."""
        return [index for index, each in self.orders.items() if not (each.loan or each.stop)]

    def count(self, kind):
        """The effects of a class, or the events of a kind."""
        if isinstance(kind, str):
            return sum(each.kind == kind for each in self.effects if isinstance(each, Event))
        return sum(isinstance(each, kind) for each in self.effects)
