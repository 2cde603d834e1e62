import functools
import math

import pytest

from keep_gpu.hold.lifecycle import TRANSITIONS, Cause, Ending, Expiry, Lifecycle, Trigger
from keep_gpu.status import Phase

HELD = "CLAIMED RESERVED"
STOPPED, SIGNALLED = Ending(Cause.STOPPED, "stopped"), Ending(Cause.SIGNAL, "signalled")


def after(triggers):
    return functools.reduce(
        lambda life, name: life.after(Trigger[name]), triggers.split(), Lifecycle()
    )


@pytest.mark.parametrize(
    ("triggers", "phase"),
    [
        ("", "looking"),
        ("BLOCKED", "queued"),
        ("BLOCKED CLAIMED", "allocating"),
        ("CLAIMED BLOCKED", "queued"),
        ("BLOCKED END", "stopping"),
        ("END CLAIMED RESERVED", "stopping"),
        (HELD, "holding"),
        (f"{HELD} END FREED", "ended"),
        (f"{HELD} LEND", "lent"),
        (f"{HELD} LEND ALL_RETURNED", "holding"),
        (f"{HELD} LEND END END", "draining"),
        (f"{HELD} LEND END ALL_RETURNED", "stopping"),
        (f"{HELD} LEND END ABORT", "stopping"),
        (f"{HELD} LEND ABORT", "stopping"),
    ],
)
def test_triggers_in_and_phases_out(triggers, phase):
    assert after(triggers).phase == phase


def test_only_a_hold_that_holds_and_is_not_ending_lends():
    lending = [phase for phase in Phase if Trigger.LEND in TRANSITIONS[phase]]
    assert lending == [Phase.HOLDING, Phase.STOPPING, Phase.ENDED]  # the last two ignore it
    with pytest.raises(KeyError):
        after(f"{HELD} LEND END LEND")


@pytest.mark.parametrize("phase", Phase)
def test_any_phase_can_be_ended_and_only_more_time_undoes_that(phase):
    assert Lifecycle(phase).after(Trigger.ABORT).after(Trigger.FREED).phase is Phase.ENDED
    ending = [Phase.DRAINING, Phase.STOPPING, Phase.ENDED]
    later = ending[ending.index(TRANSITIONS[phase][Trigger.END]) :]
    onward = {
        to for trigger, to in TRANSITIONS[later[0]].items() if trigger is not Trigger.EXTENDED
    }
    assert onward <= set(later)


def test_the_first_ending_is_the_one_that_is_told():
    life = after(f"{HELD} LEND").after(Trigger.END, STOPPED).after(Trigger.ABORT, SIGNALLED)
    assert life.ending is STOPPED


def test_the_clock_starts_once_the_memory_is_held():
    waiting = Expiry(60).extended(30, now=0)
    assert waiting.seconds_left(500) is None
    assert [waiting.started(500).seconds_left(now) for now in (500, 560, 999)] == [90, 30, 0]


def test_extending_adds_to_the_time_left_or_sets_an_expiry():
    assert Expiry(60).started(0).extended(100, now=50).deadline == 160
    endless = Expiry(None).started(0)
    assert (endless.seconds_left(50), endless.extended(100, now=50).deadline) == (None, 150)


def test_notice_is_due_five_minutes_before_or_halfway_and_once_for_each_deadline():
    assert [Expiry(each).started(0).notice_at for each in (3600, 60, None)] == [3300, 30, math.inf]
    told = Expiry(3600).started(0).noticed()
    assert (told.notice_at, told.extended(3600, now=3400).notice_at) == (math.inf, 6900)
