"""Whatever comes in whichever order, a hold's book keeps its promises."""

import itertools
import math
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from keep_gpu.hold import messages as m
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.loans import LoanTrigger
from keep_gpu.machine.requests import (
    Extend,
    JobStarted,
    Lent,
    Reoccupy,
    Resize,
    Return,
    Stop,
    Vacate,
)
from keep_gpu.status import Cause, LoanKind, Phase
from keep_gpu.units import GIB
from tests.pure.rig import Rig

STOPPED = Ending(Cause.STOPPED, "stopped")
GPUS = st.integers(0, 3)
PICK = st.integers(0, 99)
RARELY = st.integers(0, 9).map(lambda number: number == 9)


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.hold = Rig(3, held=False, spare=1, most_asking=4, duration=60, give_way=30)
        self.calls, self.pids = [], itertools.count(1)
        self.working_on = {}  # the orders that each controller has begun, perhaps not its latest
        self.checked = self.claims = 0  # how many effects; how many GPUs

    def pick(self, items, pick):
        items = list(items)
        return items[pick % len(items)] if items else None

    @precondition(lambda self: self.hold.book.life.phase is Phase.LOOKING)
    @rule()
    def obtain(self):
        self.hold.obtain()
        self.claims += 3

    @rule(
        kind=st.sampled_from(["job", "job", "job", "borrow", "block", "shell"]),
        wishes=st.sampled_from([{"count": 1}, {"count": 2}, {}, {"uuids": ("GPU-1",)}]),
        timeout=st.sampled_from([3600, 20, 0]),
        need=st.sampled_from([None, None, "all", 20 * GIB, 50 * GIB]),
        open_ended=st.booleans(),
    )
    def ask(self, kind, wishes, timeout, need, open_ended):
        pid = next(self.pids)
        wishes = wishes if kind in ("job", "borrow") else {}
        terms = {"at_once": True} if need == "all" else {"need_bytes": need}
        terms["open_ended"] = open_ended and kind in ("borrow", "shell")
        self.calls.append(self.hold.ask(pid, kind, timeout, **wishes, **terms))

    @rule(count=st.integers(1, 4), among=st.sampled_from([(), ("GPU-1", "GPU-3")]))
    def resize(self, count, among):
        self.calls.append(self.hold.call(Resize(min(count, len(among) or 4), among, wait=True)))

    @precondition(lambda self: self.hold.count(m.Acquire))
    @rule(full=st.booleans())
    def hear_from_the_machine(self, full):
        """Of the last errand, which the hold may have called off since."""
        *_, errand = (each for each in self.hold.effects if isinstance(each, m.Acquire))
        taken = {*errand.besides, *self.hold.book.reports}
        free = [gpu for gpu in self.hold.gpus if gpu.uuid not in taken][: errand.count]
        granted = () if full or len(free) < errand.count else tuple(free)
        self.hold.send(m.Acquiring(errand, granted, reason="full"))
        self.claims += len(granted)
        for gpu in granted:
            self.working_on.pop(gpu.index, None)

    @rule(pick=PICK)
    def ask_again(self, pick):
        if loan := self.pick(self.hold.book.line.values(), pick):
            self.calls.append(self.hold.call(replace(loan.request, patience_seconds=20), loan.pid))

    @rule(pick=PICK)
    def hang_up(self, pick):
        if call := self.pick(self.hold.book.asking.values(), pick):
            self.hold.send(m.HungUp(call))

    @rule(pick=PICK, kind=st.sampled_from([JobStarted, Return]))
    def call(self, pick, kind):
        book = self.hold.book
        if loan := self.pick([*book.lent.values(), *book.line.values()], pick):
            self.calls.append(self.hold.say(loan.pid, kind))

    @rule(pick=PICK, kind=st.sampled_from([Vacate, Reoccupy]), index=GPUS)
    def work_comes_or_goes(self, pick, kind, index):
        if loan := self.pick(self.hold.book.lent.values(), pick):
            self.calls.append(self.hold.call(kind(loan.request.mark, f"GPU-{index}"), loan.pid))

    @rule(pick=PICK, trigger=st.sampled_from(["AWAKE", "GONE", "PAUSED", "LEFT_RUNNING"]))
    def see(self, pick, trigger):
        if loan := self.pick(self.hold.book.followed, pick):
            left = "sleep" if trigger == "LEFT_RUNNING" else ""
            self.hold.send(m.Seen(loan.id, LoanTrigger[trigger], left))

    @rule(index=GPUS, lost=RARELY)
    def hear_from_a_controller(self, index, lost):
        if index in [report.gpu.index for report in self.hold.book.active]:
            earlier = self.working_on.pop(index, None)
            self.hold.lose(index) if lost else self.hold.obey(index, earlier)
            self.working_on[index] = self.hold.orders[index]

    @rule()
    def settle(self):
        self.hold.settle()
        self.working_on.clear()

    @rule(seconds=st.sampled_from([1, 5, 30]))
    def wait(self, seconds):
        self.hold.pass_time(seconds)

    @rule(index=GPUS, needs=st.lists(st.integers(1, 2), max_size=2))
    def hear_of_waiters_while_idle(self, index, needs):
        hold, uuid = self.hold, f"GPU-{index}"
        if index in hold.kept and uuid in [each.gpu.uuid for each in hold.book.active]:
            self.working_on.pop(index, None)
            hold.idle(index, 30)
        before = hold.book
        hold.waiters(*needs)
        for uuid in hold.book.given.keys() - before.given.keys():
            assert not before.line
            assert not any(uuid in loan.uuids for loan in before.lent.values())

    @rule()
    def extend(self):
        self.calls.append(self.hold.call(Extend(30)))

    @rule(really=RARELY, drain=st.booleans())
    def end(self, really, drain):
        if really:
            self.calls.append(self.hold.call(Stop() if drain else m.End(STOPPED, drain=False)))

    @invariant()
    def a_gpu_keeps_exactly_the_memory_that_no_loan_covers(self):
        book = self.hold.book
        for report in book.active:
            orders, uuid = self.hold.orders[report.gpu.index], report.gpu.uuid
            loans = [loan.request for loan in book.lent.values() if uuid in loan.uuids]
            if book.life.ending:
                assert not any(each.open_ended for each in loans)
                assert bool(orders.stop) == (book.life.is_stopping or not loans) or book.leaving
            elif orders.stop:
                assert uuid in book.leaving
                assert all(each.kind is LoanKind.SHELL for each in loans)
            else:
                freed = [
                    loan.request.need_bytes or math.inf
                    for loan in book.lent.values()
                    if uuid in loan.uuids and uuid not in loan.awaited - loan.vacated
                ]
                lent = sum(freed) + len(freed) * GIB
                assert (orders.loan.lent_bytes if orders.loan else 0) == lent

    @invariant()
    def jobs_have_one_gpu_only_if_their_needs_fit(self):
        jobs = [loan for loan in self.hold.book.lent.values() if loan.request.waits_its_turn]
        for gpu in self.hold.gpus:
            needs = [loan.request.need_bytes or math.inf for loan in jobs if gpu.uuid in loan.uuids]
            assert len(needs) < 2 or sum(needs) + len(needs) * GIB <= gpu.total_bytes

    @invariant()
    def no_byte_is_promised_twice(self):
        for gpu in self.hold.gpus:
            loans = [loan for loan in self.hold.book.lent.values() if gpu.uuid in loan.uuids]
            assert sum(loan.request.need_bytes or 0 for loan in loans) <= gpu.total_bytes

    @invariant()
    def no_job_has_its_turn_before_an_earlier_one(self):
        """Only the loss of a GPU can send a job back behind those that were served after it."""
        book = self.hold.book
        served, waiting = (
            [loan.id for loan in loans.values() if loan.request.waits_its_turn]
            for loans in (book.lent, book.line)
        )
        assert waiting == sorted(waiting)
        assert self.hold.count(m.Unclaim) or not (served and waiting) or max(served) < min(waiting)

    @invariant()
    def what_is_lent_is_free_and_sound(self):
        new, self.checked = self.hold.effects[self.checked :], len(self.hold.effects)
        for effect in new:
            if isinstance(effect, m.Reply) and isinstance(effect.answer, Lent):
                for gpu in effect.answer.gpus:
                    assert self.hold.book.reports[gpu.uuid].status.state == "yielded"
                if effect.call.request.kind is LoanKind.JOB:
                    request = effect.call.request
                    asked = request.count or len(request.uuids)
                    assert len(effect.answer.gpus) == asked or (effect.answer.gpus and not asked)

    def teardown(self):
        """Draining ends once the jobs have, and by then every call has had its reply."""
        hold = self.hold
        hold.call(m.End(STOPPED))
        for loan in hold.book.followed:
            hold.send(m.Seen(loan.id, LoanTrigger.GONE))
        hold.settle()
        assert (hold.book.life.phase, hold.count(m.Leave)) == (Phase.STOPPING, 1)
        assert hold.count(m.Unclaim) == self.claims
        hold.send(m.Unclaimed())
        assert hold.count("ended") == 1
        assert [call for call in self.calls if call not in hold.replies] == []


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, stateful_step_count=50
)
