"""What is foretold of a stop, or of a waiter's turn, is what then happens."""

import math
import random
from typing import NamedTuple

import pytest

from keep_gpu.machine.choice import LONGEST_KEEP_SECONDS
from keep_gpu.machine.listing import lines_of
from keep_gpu.machine.outlook import Outlook
from keep_gpu.machine.requests import Backlog, Foretell, Lent, Stop
from keep_gpu.status import Asked, HeldGPU, HoldStatus, Phase
from keep_gpu.units import GIB, parse_time
from tests.pure.rig import Rig

HOUR = 3600


def some_hold(rng):
    """With the pids of its jobs, and how many more wait in the spool and ask to be requeued."""
    hold = Rig(rng.randint(1, 4), held=rng.random() < 0.9, duration=rng.choice([None, 100, 9999]))
    shapes = [{"count": 1}, {"count": 1, "need_bytes": 30 * GIB}, {}]
    pids = range(1, rng.randint(1, 7))
    jobs = {pid: hold.start(pid, requeue=pid % 3 == 0, **rng.choice(shapes)) for pid in pids}
    spooled = rng.choice([0, 0, 10])
    hold.call(Backlog(spooled, requeued := rng.randint(0, spooled)))
    if rng.random() < 0.2:
        hold.call(Stop(when_done=rng.random() < 0.5))
    hold.pass_time(rng.choice([0, 50, 150]))
    hold.settle()
    return hold, jobs, spooled, requeued


@pytest.mark.parametrize("when_done", [False, True])
def test_a_stop_does_what_was_foretold(when_done):
    kinds = set()
    for seed in range(400):
        hold, jobs, spooled, requeued = some_hold(random.Random(seed))
        before, effects = hold.book, len(hold.effects)
        waiting = [pid for pid, call in jobs.items() if call not in hold.replies]
        foretold = hold.replies[hold.call(Foretell(when_done))]
        assert (hold.book, len(hold.effects)) == (before, effects + 1), seed

        stop = hold.call(Stop(when_done=when_done))
        hold.settle()
        gone = len(before.active) - len(hold.book.active)
        assert (foretold.gpus_now, foretold.gpus_later) == (gone, len(hold.book.active)), seed
        assert stop not in hold.replies or hold.replies[stop].outlook == foretold, seed
        refused = sum(jobs[pid] in hold.replies for pid in waiting)
        if before.life.ending or foretold.is_after_jobs:
            assert (refused, foretold.jobs_unrun, foretold.jobs_requeued) == (0, 0, 0), seed
        else:
            requeued += sum(pid % 3 == 0 for pid in waiting)
            left = refused + spooled - requeued, requeued
            assert (foretold.jobs_unrun, foretold.jobs_requeued) == left, seed
        if foretold.is_after_jobs and (waiting or spooled):
            hold.pass_time((foretold.seconds_left or 600) - 1)
            assert not hold.book.life.ending, seed
            hold.pass_time(1)
            assert bool(hold.book.life.ending) == bool(foretold.seconds_left), seed
        for pid in (pid for pid, call in jobs.items() if type(hold.replies.get(call)) is Lent):
            hold.finish(pid)
        hold.settle()
        assert not (hold.book.life.ending and hold.book.active), seed
        kinds.add((foretold.was_ending, bool(foretold.gpus_later), bool(foretold.gpus_now)))
    assert len(kinds) >= 5


@pytest.mark.parametrize(
    ("outlook", "words"),
    [
        (Outlook(2), "exp gives up 2 GPUs now."),
        (Outlook(), "exp leaves the queue."),
        (Outlook(2, 1), "exp gives up 2 GPUs now, and 1 GPU when the work there ends."),
        (
            Outlook(0, 1, True),
            "exp is ending already, and gives up 1 GPU when the work there ends.",
        ),
        (
            Outlook(1, jobs_unrun=1, jobs_requeued=2),
            "exp gives up 1 GPU now.\nThat moves 2 jobs to the machine's queue.\n"
            "That leaves 1 job not run. To run what is left: keep-gpu rerun --unfinished",
        ),
        (
            Outlook(is_after_jobs=True, seconds_left=600, requeues_then=True),
            "exp will end once its jobs have.\n"
            "Its time is up in 10 min.\nJobs waiting then move to the machine's queue, "
            "except any with --no-requeue.",
        ),
    ],
)
def test_an_outlook_in_words(outlook, words):
    assert outlook.words("exp") == words


class Request(NamedTuple):
    name: str
    uid: int
    count: int
    seconds: float


def turns_in_a_model(ends, queue, later):
    """When each is served. `ends` has each GPU's holder and end, and `later` come after all.

    A turn, at its start and at its end, puts a user's other requests behind everybody's.
    """
    ends, queue, served, now = dict(ends), [*queue, *later], {}, 0

    def had_turn(uid):
        queue.sort(key=lambda request: request.uid == uid)

    while queue:
        for uid, end in ends.values():
            if end == now:
                had_turn(uid)
        while True:
            free = [gpu for gpu, (_, end) in ends.items() if end <= now]
            for request in queue:
                if len(free) >= request.count:
                    break
                free = [gpu for gpu in free if now - ends[gpu][1] > LONGEST_KEEP_SECONDS]
            else:
                break
            served[request.name] = now
            ends |= dict.fromkeys(free[: request.count], (request.uid, now + request.seconds))
            queue.remove(request)
            had_turn(request.uid)
        now += 60
    return served


def test_a_waiter_is_served_by_the_time_that_was_promised():
    promises = 0
    for seed in range(300):
        rng = random.Random(seed)
        ends = {f"GPU-{n}": (rng.randrange(6), rng.choice([1, 1, 2, 5]) * HOUR) for n in range(3)}
        requests = [
            Request(f"r{n}", rng.randrange(6), rng.choice([1, 1, 2]), rng.choice([1, 8]) * HOUR)
            for n in range(8)
        ]
        queue, later = requests[:5], requests[5:]
        holds = [HoldStatus(uid=uid, phase=Phase.HOLDING) for uid, _ in ends.values()] + [
            HoldStatus(
                name=request.name,
                uid=request.uid,
                phase=Phase.QUEUED,
                queue_position=place,
                asked=Asked(request.count, None, request.seconds),
                gpus=tuple(HeldGPU(uuid=uuid) for uuid in ends),
            )
            for place, request in enumerate(queue, 1)
        ]
        (line,) = lines_of(holds, {uuid: end for uuid, (_, end) in ends.items()}, 0)
        served = turns_in_a_model(ends, queue, later)
        for waiter in line.waiters:
            promised = parse_time(waiter.served_by) if waiter.served_by else math.inf
            assert served[waiter.name] <= promised, seed
            promises += promised < math.inf
        assert [waiter.place for waiter in line.waiters] == [1, 2, 3, 4, 5]
    assert promises > 200
