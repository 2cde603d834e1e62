from dataclasses import replace

import pytest

from keep_gpu.gpus.base import GPU, GPUProcess, Reading
from keep_gpu.machine.choice import Demand, Rules, assess, choose, sight, wants
from keep_gpu.machine.queue import Ticket
from keep_gpu.occupancy import view
from keep_gpu.status import HeldGPU, HoldStatus, Phase
from keep_gpu.system.processes import Identity
from keep_gpu.units import Size, format_time
from tests.support import GIB

ME = {"uid": 1, "pid": 10}
NOW = 1_800_000_000
ALICES_JOB, OWN_JOB = GPUProcess(4711, 61 * GIB), GPUProcess(5, None)
KNOWN = {
    4711: Identity(2, "alice", "python", format_time(NOW - 3 * 3600), frozenset({4700})),
    5: Identity(1, "me", "python", format_time(NOW), frozenset()),
}


def card(index=0, used=0, processes=(), holds=(), **reading):
    reading = {"utilization": 0, "free_bytes": (80 - used) * GIB, "processes": processes} | reading
    return view(GPU(index, f"GPU-{index}", "card", 80 * GIB), Reading(**reading), holds, KNOWN, NOW)


def look(request, cards, now=0, before=None):
    lasts = before or [None] * len(cards)
    return [sight(request, each, last, now) for each, last in zip(cards, lasts, strict=True)]


def chosen(request, sightings, ahead=(), now=0):
    return [gpu.index for gpu in choose(request, sightings, waiters(ahead), now).gpus]


def waiters(wants):
    return [Ticket("bob", 7, frozenset(each)) for each in wants]


def test_a_waiter_says_why():
    request = Demand(
        Rules(**ME, own_jobs=False, size=Size("bytes", 20 * GIB - 520 * 2**20)), need=2
    )
    cards = [card(0, 61, [ALICES_JOB]), card(1), card(2, 66, [OWN_JOB])]
    assert choose(request, look(request, cards), waiters([{"GPU-0"}, {"GPU-9"}]), 0).reason == (
        "1 of 3 GPUs is taken by alice; GPU 2: 6 GiB short"
    )


@pytest.mark.parametrize(
    ("reading", "in_use"),
    [
        ({"used": 2}, True),
        ({"used": 2, "graphics": (GPUProcess(3, 2 * GIB),), "utilization": 40}, False),
        ({"used": 2, "graphics": (GPUProcess(3, None),)}, False),
        ({"utilization": 90}, False),  # the list and the memory say that it has just ended
    ],
)
def test_use_that_no_process_explains(reading, in_use):
    assert bool(assess(card(**reading), Rules(**ME)).obstacle) == in_use
    named = assess(card(**reading), Rules(**ME, unknown_use=False))
    assert (named.obstacle, bool(named.warning)) == (None, in_use)


def test_without_a_process_list_utilization_counts():
    unlisted = card(utilization=90, processes=None)
    assert "90% busy" in assess(unlisted, Rules(**ME)).obstacle.text


def test_the_emptiest_are_taken_first():
    request = Demand(Rules(**ME, share=True), need=2, emptiest_first=True)
    assert chosen(request, look(request, [card(0, 30), card(1, 10), card(2, 20)])) == [1, 2]


def test_a_gap_between_two_runs_is_not_taken_for_free():
    request, seen = Demand(Rules(**ME), need=1, settle_seconds=5), None
    busy, empty = [card(0, 61, [ALICES_JOB])], [card()]
    for now, cards in [(0, busy), (1, empty), (5, empty), (5.5, busy), (6, empty), (10.9, empty)]:
        seen = look(request, cards, now, seen)
        assert chosen(request, seen, now=now) == []
    assert chosen(request, look(request, empty, 11, seen), now=11) == [0]
    assert chosen(request, look(request, empty)) == [0]
    assert chosen(request, look(request, [card(utilization=80)])) == []


def test_a_large_request_keeps_a_free_gpu_for_ten_minutes_at_most():
    large, small = Demand(Rules(**ME), need=2), Demand(Rules(**ME), need=1)
    cards = [card(0, 61, [ALICES_JOB]), card(1)]
    assert wants(look(large, cards), 600) == ["GPU-0", "GPU-1"]
    assert wants(look(large, cards), 601) == ["GPU-0"]
    # A later waiter also keeps the time itself, whatever the earlier one says.
    assert chosen(small, look(small, cards), [{"GPU-1"}], now=600) == []
    assert chosen(small, look(small, cards), [{"GPU-1"}], now=601) == [1]


def test_a_card_that_is_kept_for_a_waiter_says_whose_turn_it_is():
    demand = Demand(Rules(**ME), need=1)
    assert (
        "request of bob's" in choose(demand, look(demand, [card()]), waiters([{"GPU-0"}]), 0).reason
    )


def test_a_hold_counts_once_and_its_age_is_its_time_on_the_card():
    hold = HoldStatus(name="exp", pid=4711, uid=2, held_since=format_time(NOW - 7200))
    seen = card(0, 61, [ALICES_JOB], [hold, replace(hold, name="lr1", pid=6, borrows_from="exp")])
    assert assess(seen, Rules(**ME)).obstacle.text == "hold exp (pid 4711) has used 61 GiB for 2 h"


@pytest.mark.parametrize(
    ("promised", "obstacle"),
    [(61, None), (70, "1.02 GiB short"), (None, "does not say how much it was promised")],
)
def test_a_sharing_request_leaves_a_job_what_it_was_or_may_have_been_promised(promised, obstacle):
    job = HoldStatus(name="job", pid=4700, uid=2)
    if promised:
        held = HeldGPU(uuid="GPU-0", held_bytes=0, promised_bytes=promised * GIB)
        job = replace(job, phase=Phase.LENT, for_job=True, gpus=(held,))
    rules = Rules(**ME, share=True, size=Size("bytes", 10 * GIB))
    found = assess(card(0, 61, [ALICES_JOB], [job]), rules).obstacle
    assert found.text.endswith(obstacle) if obstacle else found is None
