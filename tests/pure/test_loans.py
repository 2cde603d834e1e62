"""Inputs in and effects out: loans, their line, draining and a hold's time."""

import pytest

from keep_gpu import (
    AllocationError,
    HoldEndedError,
    NeverFitsError,
    NotPermittedError,
    Phase,
    State,
)
from keep_gpu.hold import messages as m
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.machine.limits import Limit
from keep_gpu.machine.requests import Backlog, Extend, JobStarted, Return, Stop, StopResult
from keep_gpu.status import Cause
from keep_gpu.units import GIB
from tests.pure.rig import Rig

STOPPED = Ending(Cause.STOPPED, "stopped")


def test_a_gpu_is_lent_to_one_job_at_a_time_and_goes_straight_to_the_next():
    hold = Rig()
    calls = [hold.start(pid, count=1) for pid in (1, 2, 3)]
    assert [hold.got(each) for each in calls] == [[0], [1], []]
    hold.effects.clear()
    hold.finish(2)
    assert hold.got(calls[2]) == [1]
    assert all(each.orders.loan for each in hold.effects if isinstance(each, m.Order))
    assert (hold.count("returned"), hold.count("lent")) == (1, 1)


def test_nobody_hears_of_a_loan_before_its_memory_is_free():
    hold = Rig()
    call = hold.ask(1)
    hold.obey(0)
    hold.see(1, "AWAKE")
    assert call not in hold.replies
    hold.obey(1)
    hold.see(1, "AWAKE")
    assert hold.got(call) == [0, 1]


def test_a_small_job_does_not_overtake_a_large_one():
    hold = Rig()
    calls = [hold.start(pid, count=count) for pid, count in [(1, 1), (2, 2), (3, 1)]]
    assert ([hold.got(each) for each in calls], hold.kept) == ([[0], [], []], [1])


@pytest.mark.parametrize("how", ["it starts", "it is slow"])
def test_the_next_job_is_told_once_the_one_before_has_started(how):
    hold = Rig()
    first, second = hold.ask(1, count=1), hold.ask(2, count=1, timeout=0)
    hold.settle()
    assert (hold.got(first), second in hold.replies) == ([0], False)
    hold.say(1, JobStarted) if how == "it starts" else hold.pass_time(5)
    hold.settle()
    assert hold.got(second) == [1]


@pytest.mark.parametrize("fate", ["hangs up", "is paused", "is killed", "stops asking"])
def test_a_borrower_that_drops_out_holds_nobody_up(fate):
    hold = Rig(1)
    hold.start(1)
    second = hold.ask(2, timeout=0 if fate in ("is killed", "stops asking") else 3600)
    third = hold.ask(3)
    hold.say(1, Return)
    hold.see(1, "GONE")
    hold.pass_time(4)
    assert [loan.pid for loan in hold.book.line.values()][-1] == 3
    if fate == "is paused":
        hold.obey(0)
    {
        "hangs up": lambda: hold.send(m.HungUp(second)),
        "is paused": lambda: hold.see(2, "PAUSED"),
        "is killed": lambda: hold.see(2, "GONE"),
        "stops asking": lambda: hold.pass_time(1),
    }[fate]()
    hold.settle()
    assert (second in hold.replies, hold.got(second), hold.got(third)) == (True, [], [0])


def test_a_refused_borrower_that_asks_again_keeps_its_place():
    hold = Rig(1, most_asking=1)
    hold.start(1)
    second, third = hold.ask(2), hold.ask(3)  # too far back to be kept waiting
    assert str(hold.replies[third]).endswith("lent to job1, and has 1 request ahead")
    hold.ask(4)
    hold.finish(1)
    hold.pass_time(4)
    fourth, third = hold.ask(4), hold.ask(3)
    hold.finish(2)
    assert [hold.got(each) for each in (second, third, fourth)] == [[0], [0], []]


def test_a_pause_of_the_hold_costs_nobody_their_place():
    hold = Rig(1, most_asking=0)
    hold.start(1)
    hold.ask(2), hold.ask(3)
    hold.now += 60  # with no step on the way
    hold.ask(3), hold.ask(2)
    assert [loan.pid for loan in hold.book.line.values()] == [2, 3]


def test_a_job_whose_memory_is_not_free_yet_does_not_start_after_the_end():
    hold = Rig(1, duration=60)
    call = hold.ask(1)
    hold.pass_time(60)
    assert (type(hold.replies[call]), hold.book.life.phase) == (HoldEndedError, Phase.STOPPING)


def test_a_loan_lasts_while_the_job_has_processes_and_says_which():
    hold = Rig(1)
    hold.start(1)
    returned = hold.say(1, Return)
    assert returned not in hold.replies
    hold.see(1, "LEFT_RUNNING", "sleep (pid 7)")
    hold.settle()
    assert (returned in hold.replies, hold.kept) == (True, [])
    assert hold.orders[0].loan.reason == "kept for sleep (pid 7), left running by job1"
    hold.see(1, "GONE")
    assert (hold.kept, hold.book.life.phase) == ([0], Phase.HOLDING)


def test_a_block_overlaps_a_job_and_keeps_the_next_one_off():
    hold = Rig()
    hold.start(1, count=1)
    block, job = hold.ask(None, "block"), hold.ask(2, count=1)
    hold.settle()
    hold.finish(1)
    assert (hold.got(block), hold.got(job), hold.kept) == ([0, 1], [], [])
    hold.say(None, Return)
    hold.settle()
    assert (hold.got(job), hold.kept) == ([0], [1])


def test_jobs_run_beside_a_shell_but_a_trial_passes_over_its_program():
    hold = Rig()
    shell = hold.start(1, kind="shell")
    hold.obey(0, yielded_to=(None,))
    assert (hold.got(shell), hold.got(hold.start(2, count=1))) == ([0, 1], [1])
    hold.finish(2)
    assert hold.kept == []


@pytest.mark.parametrize(
    ("there", "wishes", "served"),
    [
        ({"other_users_process": "bob's pid 7"}, {}, False),
        ({"yielded_to": (7,)}, {}, True),
        ({"yielded_to": (7,)}, {"count": 1}, False),
        ({"yielded_to": (1,)}, {"count": 1}, True),  # it is the borrower's own context
    ],
)
def test_who_is_in_a_jobs_way_on_a_yielded_gpu(there, wishes, served):
    hold = Rig(1)
    hold.report(0, State.YIELDED, **there)
    call = hold.start(1, **wishes)
    assert bool(hold.got(call)) == served
    hold.obey(0)
    hold.settle()
    assert hold.got(call) == [0]


def test_a_job_whose_gpu_is_lost_on_the_way_waits_for_a_sound_one():
    hold = Rig()
    hold.start(1, count=1)
    second, third = hold.ask(2, count=1), hold.ask(3, count=2)
    hold.lose(1)
    second = hold.ask(2, count=1)
    hold.finish(1)
    assert (hold.got(second), type(hold.replies[third])) == ([0], NeverFitsError)


def test_jobs_line_up_before_the_hold_has_its_gpus():
    hold = Rig(1, held=False)
    assert "no GPUs yet" in str(hold.replies[hold.ask(1, timeout=0)])
    second, first = hold.ask(2), hold.ask(1)
    hold.obtain()
    assert (hold.got(first), hold.got(second)) == ([0], [])


@pytest.mark.parametrize("ending", ["stop", "expiry"])
def test_draining_lets_idle_gpus_go_refuses_the_line_and_ends_with_the_job(ending):
    hold = Rig(duration=60)
    hold.start(1, count=1)
    waiting = hold.ask(2, count=2)
    hold.call(m.End(STOPPED)) if ending == "stop" else hold.pass_time(60)
    hold.settle()
    assert (hold.book.life.phase, hold.count("draining")) == (Phase.DRAINING, 1)
    assert [each.gpu.index for each in hold.effects if isinstance(each, m.Unclaim)] == [1]
    for call in (waiting, hold.ask(3)):
        assert isinstance(hold.replies[call], HoldEndedError)
    hold.finish(1)
    assert (hold.book.life.phase, hold.count(m.Leave)) == (Phase.STOPPING, 1)


def test_each_claim_goes_with_its_own_controller_and_after_the_turn_has_ended():
    hold = Rig()
    hold.effects.clear()
    hold.call(m.End(STOPPED))
    hold.obey(1)
    errands = [each for each in hold.effects if isinstance(each, m.Errand)]
    assert errands == [m.EndTurn(("GPU-0", "GPU-1")), m.Unclaim(hold.gpus[1])]


@pytest.mark.parametrize("wait", [False, True])
def test_a_start_is_all_or_nothing(wait):
    hold = Rig(held=False, wait=wait)
    hold.send(m.Claimed(tuple(hold.gpus)))
    hold.obey(0)
    hold.report(1, State.FAILED, error=AllocationError("too little"))
    assert hold.orders[0].stop
    hold.obey(0)
    assert (hold.count(m.QueueAgain), hold.book.life.is_stopping) == (wait, not wait)
    assert (hold.count(m.Unclaim), hold.count("obtained")) == (0 if wait else 2, 0)


def test_idle_time_is_what_every_gpu_has_been_seen_unused_for():
    hold = Rig(idle_timeout=60)
    hold.obey(0, unused_seconds=100)
    hold.pass_time(3600)  # with no word from the other GPU
    for unused, warnings in [(29, 0), (30, 1), (59, 1), (0, 1), (45, 2)]:
        hold.obey(1, unused_seconds=unused)
        assert (hold.count("idle"), hold.book.life.ending) == (warnings, None)
    hold.obey(1, unused_seconds=60)
    assert hold.book.life.ending.cause is Cause.IDLE


def test_time_is_added_within_the_limit_and_the_end_is_announced_once():
    hold, limit = Rig(duration=600), Limit(1200, "max-duration", "limits.toml")
    assert isinstance(hold.replies[hold.call(Extend(601, limit))], NotPermittedError)
    assert hold.replies[hold.call(Extend(600, limit))] is None
    hold.pass_time(1199)
    assert (hold.count("expiring"), hold.book.life.ending) == (1, None)
    hold.pass_time(1)
    assert hold.book.life.ending.cause is Cause.EXPIRED


def test_a_hold_that_is_to_end_when_done_waits_for_jobs_that_it_has_only_been_told_of():
    hold = Rig(gpus=1)
    hold.start(1)
    hold.call(Backlog(1))
    stop = hold.call(Stop(when_done=True))
    assert hold.replies[stop].result is StopResult.DRAINING
    hold.finish(1)
    assert hold.book.life.ending is None
    hold.start(2, spooled=True)
    hold.call(Backlog(0))
    assert hold.book.life.ending is None
    hold.finish(2)
    assert hold.book.life.ending == Ending(Cause.STOPPED, "stopped by alice")


def test_the_jobs_that_a_hold_leaves_are_counted_once_and_stay_counted():
    hold = Rig(gpus=1)
    hold.start(1)
    hold.ask(2, spooled=True)
    hold.ask(3)
    hold.call(Backlog(30))
    hold.call(m.End(STOPPED))
    hold.call(Backlog(0))
    assert hold.book.waiting_jobs == 31


def test_an_open_ended_loan_keeps_its_turn_when_its_need_changes():
    hold = Rig(1)
    hold.start(1, kind="borrow", open_ended=True, need_bytes=20 * GIB)
    job = hold.start(2)
    too_large = hold.start(1, kind="borrow", open_ended=True, need_bytes=90 * GIB)
    assert isinstance(hold.replies[too_large], NeverFitsError)
    assert hold.orders[0].loan.lent_bytes == 21 * GIB
    larger = hold.ask(1, "borrow", open_ended=True, need_bytes=30 * GIB)
    hold.settle()
    assert (hold.got(larger), hold.got(job), hold.orders[0].loan.lent_bytes) == ([0], [], 31 * GIB)


@pytest.mark.parametrize("driver", ["lets go", "hangs"])
def test_a_stop_is_answered_once_the_memory_is_free_or_with_the_gpu_that_is_stuck(driver):
    hold = Rig()
    stop = hold.call(Stop())
    hold.obey(0)
    assert stop not in hold.replies
    if driver == "hangs":
        hold.pass_time(30)
        assert str(hold.replies[stop]).startswith("GPU 1: not released after 25 s")
    else:
        hold.obey(1)
        hold.send(m.Unclaimed())
        assert hold.replies[stop].result is StopResult.STOPPED


@pytest.mark.parametrize("idle_gpu_has_gone", [False, True])
def test_only_an_expiry_is_taken_back_by_more_time(idle_gpu_has_gone):
    hold = Rig(duration=60)
    hold.start(1, count=1)
    hold.pass_time(60)
    if idle_gpu_has_gone:
        hold.settle()
    assert hold.replies[hold.call(Extend(60, None))] is None
    hold.settle()
    assert (hold.book.life.phase, list(hold.book.reports)) == (Phase.LENT, ["GPU-0"])
    hold.pass_time(60)
    hold.call(m.End(STOPPED))
    assert isinstance(hold.replies[hold.call(Extend(60, None))], HoldEndedError)
