from types import SimpleNamespace

import pytest

from keep_gpu.controller.pacer import Pacer, cycle_seconds


class Rig:
    """A clock, and an engine whose batches run beside it."""

    def __init__(self):
        self.now, self.batches, self.oversleep = 0.0, [], 0.0
        self.pacer = Pacer(self.sleep, clock=lambda: self.now)

    def sleep(self, seconds):
        self.now += max(seconds, 0) + self.oversleep
        return False

    def work(self, seconds):
        self.batches.append(SimpleNamespace(start=self.now, end=self.now + seconds))
        return seconds

    def run(self, duty, seconds, period=None):
        end = self.now + seconds
        while self.now < end:
            self.pacer.run(self, duty, 0.25, cycle_seconds(duty, period))

    def busy(self, start, seconds):
        spans = [min(b.end, start + seconds) - max(b.start, start) for b in self.batches]
        return 100 * sum(span for span in spans if span > 0) / seconds


@pytest.mark.parametrize("period", [1 / 6, 0.2, 0.5, 1])
@pytest.mark.parametrize("duty", [5, 30, 90])
@pytest.mark.parametrize("known", [False, True])
def test_every_sample_sees_the_duty(period, duty, known):
    rig = Rig()
    rig.run(duty, 10, period if known else None)
    assert max(batch.end - batch.start for batch in rig.batches) <= 0.035
    if known:  # a card may measure over only half of its period
        assert [round(rig.busy(0.013 + n * period, period / 2)) for n in range(8)] == [duty] * 8
    assert [round(rig.busy(0.013 + n * period, period)) for n in range(8)] == [duty] * 8
    assert round(rig.pacer.measured_duty) == duty


def test_batches_are_as_few_as_the_card_and_the_next_glance_allow():
    per_second = [1 / cycle_seconds(30, *known) for known in [(None,), (0.2,), (0.2, 0.012)]]
    assert [round(each) for each in per_second] == [30, 10, 30]


def test_waking_late_does_not_lower_the_duty_and_a_stall_brings_no_burst():
    rig = Rig()
    rig.oversleep = 0.004
    rig.run(30, 5)
    assert abs(rig.busy(1, 3) - 30) < 1
    rig.now += 10
    resumed = rig.now
    rig.run(30, 2)
    assert rig.busy(resumed, 1) < 35


def test_a_reading_may_include_batches_for_two_seconds_after_they_stop():
    rig = Rig()
    rig.run(30, 5)
    rig.run(0, 1)
    assert [round(each) for each in rig.pacer.duty_range(rig.now)] == [0, 30]
    assert rig.pacer.duty_range(rig.now + 2) == (0, 0)
