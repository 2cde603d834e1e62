"""When an idle GPU passes to a waiter, and when the hold asks for it again."""

import pytest

from keep_gpu.errors import NotObtainedError
from keep_gpu.hold import messages as m
from keep_gpu.hold.giving_way import allot
from keep_gpu.machine.queue import Ticket
from keep_gpu.machine.requests import Reclaim, Resize
from keep_gpu.status import Phase
from keep_gpu.units import GIB
from tests.pure.rig import Rig


def ticket(user, need, reach):
    return Ticket(user, 1, frozenset(reach), need=need, within_reach=frozenset(reach))


@pytest.mark.parametrize(
    ("tickets", "claimed", "kept", "allotted"),
    [
        ([], "ab", "", {}),
        ([("bob", 1, "ab")], "ab", "", {"a": "bob"}),
        ([("bob", 1, "ab")], "a", "", {"b": "bob"}),  # a free one goes first
        ([("bob", 1, "ab")], "ab", "a", {"b": "bob"}),
        ([("bob", 2, "ab")], "ab", "a", {}),  # one of two would not serve him
        ([("bob", 2, "ab")], "a", "", {"a": "bob", "b": "bob"}),
        ([("bob", 1, "a"), ("eve", 1, "a")], "a", "", {"a": "bob"}),
        ([("bob", 3, "ab"), ("eve", 1, "ab")], "ab", "", {"a": "eve"}),
    ],
)
def test_whom_each_gpu_would_serve(tickets, claimed, kept, allotted):
    assert allot([ticket(*each) for each in tickets], {*claimed}, {*kept}) == allotted


def idle_hold(seconds=(60, 60), **options):
    hold = Rig(**{"give_way": 60} | options)
    for index, each in enumerate(seconds):
        hold.idle(index, each)
    return hold


def gives(hold, *needs, **more):
    hold.waiters(*needs, **more)
    hold.settle()
    return sorted(int(uuid[-1]) for uuid in hold.book.given)


def asks_for(hold):
    errand = hold.book.acquiring
    return errand and (
        errand.gave_way_at is not None,
        sorted({*errand.goal.among} - {*errand.besides}),
    )


@pytest.mark.parametrize(
    ("options", "seconds", "needs", "given"),
    [
        ({}, (60, 60), [], []),
        ({}, (59, 59), [1], []),
        ({}, (59, 60), [1], [1]),
        ({}, (60, 60), [1], [0]),
        ({}, (60, 60), [1, 1], [0, 1]),
        ({}, (59, 60), [2], []),
        ({"give_way": None}, (9999, 9999), [1], []),
    ],
)
def test_a_gpu_passes_once_it_has_been_idle_for_long_enough(options, seconds, needs, given):
    assert gives(idle_hold(seconds, **options), *needs) == given


@pytest.mark.parametrize(
    "loan",
    [
        {"kind": "job"},
        {"kind": "borrow", "open_ended": True},
        {"kind": "shell", "need_bytes": GIB, "open_ended": True},
    ],
)
def test_a_gpu_with_a_loan_never_passes(loan):
    hold = Rig(1, give_way=60)
    hold.start(1, **loan)
    hold.idle(0, 9999)
    assert gives(hold, 1) == []


def test_the_hold_goes_on_and_asks_first_for_the_gpu_once_the_waiter_has_it():
    hold = idle_hold(duration=100)
    assert (gives(hold, 2), hold.book.phase, asks_for(hold)) == ([0, 1], Phase.QUEUED, None)
    hold.waiters()
    assert asks_for(hold) == (True, ["GPU-0", "GPU-1"])
    hold.get_back(1)
    assert (hold.book.phase, asks_for(hold)) == (Phase.HOLDING, (True, ["GPU-0"]))
    hold.pass_time(100)
    assert hold.book.life.is_stopping


def test_if_it_is_still_idle_it_gives_way_to_the_next_waiter_at_once():
    hold = idle_hold()
    gives(hold, 1, reach=[0])
    hold.waiters()
    hold.waiters(1, reach=[0])
    assert asks_for(hold) is None
    hold.waiters()
    hold.get_back(0)
    hold.idle(0, 0)
    assert gives(hold, 1, reach=[0]) == [0]


@pytest.mark.parametrize("sign", ["a job", "a wait"])
def test_once_the_owner_is_back_it_gives_way_no_more(sign):
    hold = idle_hold()
    gives(hold, 1, reach=[0])
    call = hold.ask(1) if sign == "a job" else hold.call(Reclaim())
    hold.waiters(1, reach=[0])
    assert (asks_for(hold), hold.got(call)) == ((True, ["GPU-0"]), [])
    hold.get_back(0)
    assert sorted(hold.got(call)) == ([0, 1] if sign == "a job" else [])
    hold.idle(0, 59)
    assert gives(hold, 1, reach=[0]) == []


def test_a_job_that_needs_more_than_is_left_waits_and_is_not_refused():
    hold = idle_hold()
    gives(hold, 1)
    assert type(hold.replies[hold.ask(1, count=2, timeout=0)]) is NotObtainedError


def test_a_resize_says_anew_what_the_hold_is_to_have():
    hold = idle_hold()
    gives(hold, 1)
    hold.waiters()
    hold.call(Resize(1))
    assert (hold.book.given, asks_for(hold)) == ({}, None)


def test_the_owner_hears_once_of_each_user_who_waits():
    hold = idle_hold(give_way=None)
    for _ in range(3):
        hold.waiters(1)
        hold.pass_time(400)
    assert hold.count("wanted") == 1
    assert "bob waits" in hold.book.outline().notices["wanted"].text
    hold.waiters()
    hold.pass_time(600)
    hold.waiters(1)
    assert hold.count("wanted") == 2


def test_the_owner_is_not_asked_for_a_gpu_on_behalf_of_a_waiter_who_is_served():
    hold = idle_hold()
    assert (gives(hold, 1), hold.count("wanted")) == ([0], 0)


def test_giving_way_does_not_undo_the_owners_shrink():
    hold = Rig(give_way=60)
    hold.start(1, count=1)
    hold.start(2, count=1)
    hold.call(Resize(1))
    (leaving,) = hold.book.leaving
    hold.finish(1 if leaving == "GPU-1" else 2)
    hold.idle(kept := 1 - int(leaving[-1]), 60)
    assert gives(hold, 1, reach=[kept]) == [kept]
    hold.waiters()
    hold.send(m.Acquiring(hold.book.acquiring, reason="it is taken"))
    assert hold.book.leaving == {leaving}
