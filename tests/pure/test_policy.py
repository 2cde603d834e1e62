import math

import pytest

from keep_gpu import State
from keep_gpu.controller.policy import Facts, LoanTerms, Memory, Plan, Step, decide
from keep_gpu.gpus.base import GPUProcess, Reading
from keep_gpu.options import HoldSettings

HELD = Memory(context_open=True, held_bytes=1, wanted_bytes=1, ever_held=True, has_tried=True)
GIVEN_UP = HELD._replace(held_bytes=0)


def plan(total=0, own=0, *, memory=HELD, last=None, now=0, settings=None, reading=None, **facts):
    if "loan" in facts and facts["loan"].lent_bytes == math.inf:
        memory = memory._replace(wanted_bytes=0)
    seen = Facts(memory, reading or Reading(utilization=total), (own, own), **facts)
    return decide(HoldSettings.parse(settings or {}), last or Plan(), seen, now)


@pytest.mark.parametrize(
    ("total", "own", "settings", "duty"),
    [
        (0, 0, {}, 30),
        (30, 30, {}, 30),  # our own batches are not other work
        (10, 0, {}, 20),
        (24, 0, {}, 6),
        (25, 0, {}, 0),
        (100, 30, {}, 0),
        (0, 0, {"target_utilization": 0}, 0),
        (20, 0, {"target_utilization": 15}, 0),
        (100, 30, {"busy_threshold": -1}, 30),
        (0, 0, {"busy_threshold": -1, "target_utilization": 100}, 100),
        (0, 0, {"target_utilization": 100}, 70),
    ],
)
def test_batches_top_utilization_up(total, own, settings, duty):
    decided = plan(total, own, settings=settings)
    assert (decided.duty, decided.state) == (duty, State.WORKING if duty else State.RESTING)


@pytest.mark.parametrize("threshold", [1, 10, 25, 50, 90])
@pytest.mark.parametrize("target", [10, 30, 60, 90, 100])
def test_no_target_hides_a_job_that_fills_the_card(threshold, target):
    settings = {"busy_threshold": threshold, "target_utilization": target}
    idle = plan(settings=settings)
    assert idle.capped == (idle.duty < target) == ("capped" in idle.reason)
    assert plan(100, idle.duty, settings=settings, last=idle).state is State.RESTING


def test_per_process_figures_lift_the_cap_and_reveal_the_job():
    settings = {"target_utilization": 100}
    assert plan(100, 100, settings=settings, others_share=0).duty == 100
    assert plan(100, 100, settings=settings, others_share=50).state is State.RESTING


@pytest.mark.parametrize("lag", [1, 3, 6])
@pytest.mark.parametrize("other", [5, 12, 20])
def test_the_duty_settles_without_overshoot_however_late_readings_are(lag, other):
    last, duties = Plan(), [30.0] * 7
    for _ in range(30):
        recent = duties[-7:]
        facts = Facts(HELD, Reading(utilization=duties[-lag] + other), (min(recent), max(recent)))
        last = decide(HoldSettings(), last, facts, 0)
        duties.append(last.duty)
    assert duties == sorted(duties, reverse=True)
    assert abs(duties[-1] + other - 30) <= 1


@pytest.mark.parametrize(("pids", "duty"), [([7], 30), ([7, 8], 0), ([], 0)])
def test_without_utilization_batches_run_only_when_we_are_seen_to_be_alone(pids, duty):
    listed = tuple(GPUProcess(pid, None) for pid in pids)
    assert plan(reading=Reading(processes=listed)).duty == duty
    assert plan(reading=Reading(machine_pids=tuple(pids))).duty == duty


def test_a_long_interval_slows_only_the_checks_at_rest():
    assert plan(0, settings={"interval": 300}).pause <= 0.5
    assert plan(100, settings={"interval": 300}).pause == 300


def test_retries_are_spaced_and_bounded():
    settings = {"max_allocation_retries": 2, "interval": 10}
    assert plan(100, memory=Memory(), settings=settings).step is Step.RESERVE
    failed = Memory(attempts=2, attempted_at=100, problem="1 GiB short")
    waiting = plan(memory=failed, settings=settings, now=104)
    assert (waiting.step, waiting.pause) == (Step.STAY, 6)
    assert waiting.reason == "attempt 2 of 3: 1 GiB short"
    assert plan(memory=failed, settings=settings, now=110).step is Step.RESERVE
    assert plan(memory=failed._replace(attempts=3), settings=settings).step is Step.GIVE_UP


def test_the_filler_goes_on_beside_the_owners_program_and_the_memory_is_taken_back_at_once():
    assert plan(yielded_to="pid 7").step is Step.FREE
    light, busy = (plan(total, memory=GIVEN_UP, yielded_to="pid 7") for total in (10, 90))
    assert [(each.state, each.duty) for each in (light, busy)] == [
        (State.YIELDED, 20),
        (State.YIELDED, 0),
    ]
    assert plan(memory=GIVEN_UP, last=busy).step is Step.RESERVE


def test_after_a_stranger_the_memory_is_taken_back_once_the_settle_time_is_over():
    crowded = plan(yielded_to="pid 7", yields_to_stranger=True, now=100)
    assert (crowded.state, crowded.step) == (State.YIELDED, Step.FREE)
    clear = plan(memory=GIVEN_UP, last=crowded, now=104)
    assert (clear.state, clear.step) == (State.YIELDED, Step.STAY)
    assert plan(memory=GIVEN_UP, last=clear, now=105).step is Step.RESERVE


def test_memory_is_not_taken_back_from_under_another_user():
    assert plan(other_users_process="pid 7").state is State.WORKING
    assert plan(memory=GIVEN_UP, other_users_process="pid 7").step is Step.STAY
    assert (
        plan(memory=GIVEN_UP, other_users_process="pid 7", settings={"share": True}).step
        is Step.RESERVE
    )


def test_taking_back_is_never_given_up():
    decided = plan(memory=GIVEN_UP._replace(attempts=1000), now=10)
    assert (decided.state, decided.step) == (State.YIELDED, Step.RESERVE)


def test_a_loan_frees_first_and_runs_batches_only_if_asked():
    assert plan(loan=LoanTerms("job", alone=True)).step is Step.FREE
    assert plan(memory=GIVEN_UP, loan=LoanTerms("job", alone=True)).step is Step.CLOSE
    assert plan(memory=GIVEN_UP, loan=LoanTerms("job")).duty == 0
    assert plan(memory=GIVEN_UP, loan=LoanTerms("job", target=40)).duty == 40


@pytest.mark.parametrize(
    ("context_open", "others_present", "step"),
    [
        (True, True, Step.CLOSE),
        (True, False, Step.STAY),
        (False, True, Step.STAY),
        (False, False, Step.OPEN),
        (False, None, Step.STAY),
    ],
)
def test_our_context_is_on_a_lent_card_just_while_nobody_elses_is(
    context_open, others_present, step
):
    facts = {
        "memory": GIVEN_UP._replace(context_open=context_open),
        "others_present": others_present,
    }
    assert plan(loan=LoanTerms("job", vacate=True), **facts).step is step
    assert plan(loan=LoanTerms("job", alone=True), **facts).step is not Step.OPEN
