"""What is news to someone who waits for a hold. These need no Ray."""

from keep_gpu.ray.fit import Delay, Node, Resources, fit
from keep_gpu.ray.ray_records import RayGPUStatus, RayHoldStatus, Shape


def delay(state, *, reason="in the keeper's words", gpus=(), free=None):
    """For a hold of two GPUs, on a node with four."""
    bundles = [RayGPUStatus(bundle=n, state=each, reason="") for n, each in enumerate(gpus)]
    status = RayHoldStatus(name="exp", state=state, reason=reason, gpus=tuple(bundles))
    return Delay.of(status, lambda: fit(Shape(2), [Node("a", Resources(4, 8), free)]))


def test_other_amounts_are_the_same_delay():
    before, after = delay("pending", free=Resources(0, 8)), delay("pending", free=Resources(1, 5))
    assert before == after
    assert "2 GPUs needed, 1 free" in after.reason


def test_another_cause_is_another_delay():
    gpus_busy, cpus_busy, fits = Resources(1, 8), Resources(4, 1), Resources(4, 8)
    assert len({delay("pending", free=free) for free in (gpus_busy, cpus_busy, fits, None)}) == 4


def test_allocating_is_news_when_a_gpu_is_held_and_not_when_it_is_reworded():
    neither = delay("allocating", gpus=["allocating", "allocating"])
    assert neither == delay("allocating", gpus=["allocating", "allocating"], reason="attempt 2")
    assert neither != delay("allocating", gpus=["working", "allocating"])


def test_a_group_that_may_fit_gets_more_time_than_one_that_does_not():
    busy = delay("pending", free=Resources(0, 8)).usual_seconds
    assert delay("pending", free=Resources(4, 8)).usual_seconds > busy
    assert delay("pending", free=None).usual_seconds > busy


def test_a_hold_that_was_obtained_has_no_delay():
    assert [delay(state) for state in ("holding", "lent", "degraded")] == [None] * 3
