"""The spool in, and the dispatcher's actions out."""

import math

import pytest

from keep_gpu.storage.spool import Entry, Stage
from keep_gpu.sweeps.planning import (
    Attempt,
    ConcludeSweep,
    Drop,
    LeaveHold,
    SpoolState,
    StartRunner,
    TellEnd,
    next_deadline,
    step,
)

A, B, C = "1-a-a", "2-b-b", "3-c-c"
NOW = 100


def on(hold, job_id, stage="waiting", **more):
    return Entry(job_id, hold, hold, stage=Stage(stage), **more)


def in_line(line, job_id, stage="waiting"):
    return Entry(job_id, line, stage=Stage(stage))


HASTY = {"wait_seconds": 60, "give_up_at": NOW}
GAVE_UP = "gave up after waiting 1 min"
CASES = {
    "nothing waits": ([], {}, []),
    "only the first of a line gets a runner": ([on("x", A), on("x", B)], {}, [StartRunner(A)]),
    "each line has its own": (
        [on("x", A), in_line("small", B), in_line("large", C)],
        {},
        [StartRunner(A), StartRunner(B), StartRunner(C)],
    ),
    "one runner is enough": ([on("x", A), on("x", B)], {"attendants": {"1-a": {"runner"}}}, []),
    "also if a requeued job is older": (
        [on("x", A), on("x", B)],
        {"attendants": {"2-b": {"runner"}}},
        [],
    ),
    "the next follows once the first is taken": (
        [on("x", A, "taken"), on("x", B)],
        {"attendants": {"1-a": {"runner"}}},
        [StartRunner(B)],
    ),
    "a runner that starts slowly": ([on("x", A)], {"attempts": {A: Attempt(1, 0, True)}}, []),
    "a runner that was killed": (
        [on("x", A)],
        {"attempts": {A: Attempt(1, NOW, False)}},
        [StartRunner(A)],
    ),
    "another so soon after": ([on("x", A)], {"attempts": {A: Attempt(4, NOW - 3, False)}}, []),
    "however many have failed, the job is tried again": (
        [on("x", A), on("x", B)],
        {"attempts": {A: Attempt(5000, NOW - 15, False)}},
        [StartRunner(A)],
    ),
    "a later submission does not hold the first up": (
        [on("x", A), on("x", B)],
        {"attendants": {"2-b": {"submitter"}}},
        [StartRunner(A)],
    ),
    "a cancel that found no room": ([on("x", A, "cancelled")], {}, [TellEnd(A, Stage.CANCELLED)]),
    "a wait times out anywhere in line": (
        [on("x", A), on("x", B, **HASTY)],
        {"attendants": {"1-a": {"runner"}}},
        [Drop(B, GAVE_UP, 75)],
    ),
    "and gets no runner": (
        [on("x", A, **HASTY), on("x", B)],
        {},
        [Drop(A, GAVE_UP, 75), StartRunner(B)],
    ),
    "a hold's end empties its line alone": (
        [on("x", A), on("x", B), on("y", C)],
        {"ended_holds": {"x"}, "attendants": {"3-c": {"runner"}}},
        [LeaveHold(A, "x"), LeaveHold(B, "x")],
    ),
    "once its runner has left": (
        [on("x", A), on("x", B)],
        {"ended_holds": {"x"}, "attendants": {"1-a": {"runner"}}},
        [],
    ),
    "and leaves a job that runs": (
        [on("x", A, "taken")],
        {"ended_holds": {"x"}, "attendants": {"1-a": {"runner"}}},
        [],
    ),
    "a silent hold keeps its jobs": ([on("x", A)], {"silent_holds": {"x"}}, [StartRunner(A)]),
    "a taken job that nobody attends": ([on("x", A, "taken")], {}, [TellEnd(A)]),
    "a sweep ends with its last job": (
        [on("x", A, "ended"), on("x", B, "ended"), on("y", C, "taken")],
        {"attendants": {"3-c": {"runner"}}},
        [ConcludeSweep("x", (A, B))],
    ),
    "but not before its hold has heard": ([on("x", A, "ended")], {"silent_holds": {"x"}}, []),
    "the machine's lines are one sweep": (
        [in_line("small", A, "ended"), in_line("large", B)],
        {"attendants": {"2-b": {"runner"}}},
        [],
    ),
}


@pytest.mark.parametrize(("entries", "state", "actions"), CASES.values(), ids=CASES)
def test_step(entries, state, actions):
    assert step(SpoolState(entries, NOW, **state)) == actions


@pytest.mark.parametrize(
    ("entry", "attempts", "deadline"),
    [
        (on("x", A), {}, math.inf),
        (on("x", A, give_up_at=130), {}, 130),
        (on("x", A, "taken", give_up_at=130), {}, math.inf),
        (on("x", A, give_up_at=130), {A: Attempt(4, NOW, False)}, NOW + 3.5),
    ],
)
def test_time_alone_matters_for_a_timeout_and_a_retry(entry, attempts, deadline):
    assert next_deadline(SpoolState([entry], NOW, attempts=attempts)) == deadline
