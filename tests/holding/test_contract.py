"""What every backend and engine promises, on the simulator and on real hardware alike."""

import contextlib
import dataclasses
import logging
import threading

import pytest

import keep_gpu
from keep_gpu import AllocationError, GlobalGPUController, NeverFitsError, State
from keep_gpu.gpus.base import SEED_VALUES
from keep_gpu.gpus.detect import find_backend
from keep_gpu.machine import snapshot
from keep_gpu.options import HoldSettings
from tests.holding import kernels
from tests.inside import inside
from tests.support import GIB, MIB, steadily, until


def on(name, options, *marks, **shape):
    return pytest.param(options, id=name, marks=[pytest.mark.box(**shape), *marks])


everywhere = pytest.mark.parametrize(
    "options",
    [
        on("pretend", {"simulate": 1}, gpus=0),
        on("nvidia-driver", {"engine": "driver"}),
        on("nvidia-torch", {"engine": "torch"}, torch=True),
        on("amd", {}, amd=True),
        on("hardware-auto", {}, pytest.mark.gpu, gpus=0),
        on("hardware-torch", {"engine": "torch"}, pytest.mark.gpu, gpus=0),
    ],
)


def card(options):
    return snapshot.take(find_backend(options.get("simulate"))).gpus[0]


def controller(options, vram="1GiB", **more):
    return GlobalGPUController([0], vram_to_keep=vram, **options, **more)


def state(held):
    return held.status()[0].state


@everywhere
@inside
def test_holds_the_size_to_within_8_mib_and_gives_it_back(box, options):
    for size in [1, 3 * MIB, 11 * MIB, GIB + 1, 5 * GIB]:  # the last is past 2**32 elements
        with controller(options, size, target_utilization=0) as held:
            free_while_held = card(options).free_bytes
            assert held.status()[0].held_bytes == size
            with held.released():
                assert (state(held), held.status()[0].held_bytes) == (State.YIELDED, 0)
                assert abs(card(options).free_bytes - free_while_held - size) <= 8 * MIB
            assert abs(card(options).free_bytes - free_while_held) <= 8 * MIB
        assert card(options).free_bytes >= free_while_held + size - 2 * MIB


@everywhere
@inside
def test_a_partial_loan_frees_its_need_and_the_hold_keeps_the_rest(box, options):
    with controller(options, "8GiB", name="exp", target_utilization=0) as held:
        free_while_held, hold = card(options).free_bytes, keep_gpu.attach("exp")

        def has_lent(size):
            freed = card(options).free_bytes - free_while_held
            return abs(freed - size) <= 8 * MIB and held.status()[0].held_bytes == 8 * GIB - size

        with hold.borrow(need="2GiB"):
            assert has_lent(3 * GIB)  # with room for a context
            with hold.borrow(need="1GiB"):
                assert has_lent(5 * GIB)
            assert has_lent(3 * GIB)
        assert has_lent(0)


@everywhere
@inside
def test_batches_show_as_utilization_and_stop_at_release(box, options):
    with controller(options, target_utilization=40) as held:
        steadily(lambda: state(held) is State.WORKING and 30 <= card(options).utilization <= 50)
        until(lambda: 35 <= held.status()[0].own_utilization <= 45)
    until(lambda: card(options).utilization == 0)


@everywhere
@inside
def test_release_is_idempotent_and_a_controller_can_be_kept_again(box, options):
    held = GlobalGPUController([0], count=1, **options)  # its own context must not look occupied
    assert held.release() is False
    for _ in range(2):
        held.keep()
        held.keep()
        assert state(held).holds_memory
        with pytest.raises(dataclasses.FrozenInstanceError):
            held.status()[0].held_bytes = 0
        assert [held.release(), held.release()] == [True, False]
        assert (state(held), held.allocation_status()) == (State.RELEASED, None)
    until(lambda: not [each for each in threading.enumerate() if "keep-gpu" in each.name])


@everywhere
@inside
def test_retries_are_bounded_and_each_names_its_shortfall(box, options):
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("keep_gpu").addHandler(handler)
    with controller(options, "60%"):
        late = controller(options, "60%", max_allocation_retries=2, interval=0.01)
        with pytest.raises(AllocationError, match="attempt 3 of 3") as caught:
            late.keep()
        total = card(options).total_bytes
        assert 0.19 * total < caught.value.shortfall_bytes < 0.2 * total + 2 * GIB
        assert (state(late), late.status()[0].attempts) == (State.FAILED, 3)
        assert late.allocation_status() is caught.value
    attempts = [line.split(": ")[1] for line in said if " short " in line]
    assert attempts == ["attempt 1 of 3", "attempt 2 of 3", "attempt 3 of 3"]


@everywhere
@inside
def test_a_release_during_retries_is_prompt_and_no_error(box, options):
    with controller(options, "60%"):
        late = controller(options, "60%", interval=3600)
        late.keep(block=False)
        until(lambda: late.status()[0].attempts)
        assert (state(late), late.status()[0].held_bytes) == (State.ALLOCATING, 0)
        assert late.release()
        assert (state(late), late.allocation_status()) == (State.RELEASED, None)


@everywhere
@inside
def test_a_size_beyond_the_card_fails_at_once(box, options):
    with pytest.raises(NeverFitsError, match="can never fit"):
        controller(options, "4TiB", interval=3600).keep()


@everywhere
@inside
def test_memory_that_is_gone_after_a_released_block_is_taken_back_later(box, options):
    rival = controller(options, "60%")
    with controller(options, "60%", interval=0.05, max_allocation_retries=0) as held:
        with held.released():
            rival.keep()
        assert state(held) is State.YIELDED
        assert held.allocation_status().shortfall_bytes > 0
        rival.release()
        until(lambda: state(held).holds_memory)
        assert held.allocation_status() is None


@everywhere
@inside
def test_a_batch_computes_relu(box, options):
    backend = find_backend(options.get("simulate"))
    engine = backend.open_engine(backend.gpus()[0], HoldSettings.parse(options))
    assert engine.values() == SEED_VALUES
    with kernels.computed(engine) if box.machine else contextlib.nullcontext():
        assert 0.005 < engine.work(0.01) < 0.02
    assert engine.values() == [0.0] * 17 + list(range(1, 16))
    engine.close()


@everywhere
@inside
def test_all_is_not_taken_back_as_a_token_amount(box, options):
    rival = controller(options, "all")
    with controller(options, "all", interval=0.05) as held:
        size = held.status()[0].held_bytes
        with held.released():
            rival.keep()
        assert (state(held), held.status()[0].held_bytes) == (State.YIELDED, 0)
        rival.release()
        until(lambda: held.status()[0].held_bytes > size / 2)
