"""Holds in processes of their own, from Python."""

import ctypes
import os
import signal
import sys
import threading

import pytest

import keep_gpu
from keep_gpu import HoldEndedError, NotObtainedError, Phase, SettingsError
from tests.inside import inside
from tests.support import GIB, until


@inside
def test_start_borrow_extend_and_look(box):
    with keep_gpu.start(count=2, vram_to_keep="70GiB", name="nb", duration="1h") as hold:
        assert (box.use_of(os.getpid()), box.gpu(0)["processes"][0]["boost"]) == (None, False)
        box.spawn("sleep", "170")  # a child that is no part of the block
        with hold.borrow(gpu_ids=[1]) as gpus, keep_gpu.attach("nb").borrow(count=1) as others:
            assert (gpus, others, max(box.used()) < GIB) == ([1], [0], True)
            with pytest.raises(NotObtainedError, match="gave up"), hold.borrow(timeout=0.1):
                pass
        status = hold.status()
        assert [gpu.held_bytes for gpu in status.gpus] == [70 * GIB] * 2
        assert (status.phase, status.waiting_pids) == (Phase.HOLDING, ())
        hold.extend("1h")
        assert keep_gpu.holds()[0].expires_at > status.expires_at
        assert [gpu.free for gpu in keep_gpu.list_gpus()] == [False, False]
    assert (box.used(), keep_gpu.holds()) == ([0, 0], [])
    assert [(each.name, each.outcome) for each in keep_gpu.history()] == [("nb", "stopped")]
    with pytest.raises(HoldEndedError):
        hold.status()


@inside
def test_start_works_from_any_thread_and_waits_or_raises_as_the_command_does(box):
    started = []
    thread = threading.Thread(target=lambda: started.append(keep_gpu.start(count=2)))
    thread.start()
    thread.join()
    with pytest.raises(NotObtainedError):
        keep_gpu.start(count=1)
    with pytest.raises(SettingsError, match="vram_to_keep"):
        keep_gpu.start(vram_to_keep="lots")
    late = keep_gpu.start(count=1, wait=True, settle=0.1)
    with pytest.raises(NotObtainedError):
        late.wait(timeout=0.1)
    assert (late.status().queue_position, started[0].stop()) == (1, True)
    assert late.wait().phase is Phase.HOLDING


@pytest.mark.parametrize(("line", "survives"), [("with {}: ", False), ("{}; ", True)])
def test_only_as_a_context_manager_does_it_end_with_its_program(box, line, survives):
    program = "import os, keep_gpu\n" + line.format("keep_gpu.start()") + "os.kill(os.getpid(), 9)"
    assert box.spawn(sys.executable, "-c", program).code == -signal.SIGKILL
    until(lambda: bool(box.holds()) == survives)


@pytest.mark.box(gpus=1)
@inside
def test_a_notebooks_own_context_does_not_keep_it_from_borrowing_again(box):
    hold = keep_gpu.start(name="nb", yield_to="me")
    with hold.borrow(count=1):
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 1)
    until(lambda: f"pid {os.getpid()}" in hold.status().gpus[0].reason)
    with hold.borrow(count=1, timeout=20) as gpus:
        assert gpus == [0]


@pytest.mark.parametrize("amd", [False, True], ids=["nvidia", "amd"])
def test_looking_leaves_the_program_free_to_set_its_mask(make_box, amd):
    program = """
import ctypes, os, keep_gpu
held = keep_gpu.start(gpu_ids=[1]).wait().gpus
print(held[0].index, len(keep_gpu.list_gpus()), keep_gpu.holds()[0].gpus[0].index)
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
print(ctypes.CDLL(None).gpusim_card(0))
"""
    done = make_box(amd=amd).spawn(sys.executable, "-c", program)
    assert (done.code, done.out) == (0, "1 2 1\n1\n"), done.err


@inside
def test_a_block_borrows_only_what_it_needs(box):
    hold = keep_gpu.start(count=1, vram_to_keep="70GiB")
    with hold.borrow(need="20GiB"), hold.borrow(need="20GiB", timeout=20):
        assert 25 < box.used()[0] / GIB < 40
    with pytest.raises(SettingsError, match="need"), hold.borrow(need="lots"):
        pass


@inside
def test_a_handle_shows_itself_whatever_has_become_of_its_hold(box):
    hold = keep_gpu.start(count=2, vram_to_keep="2GiB", name="nb")
    assert repr(hold) == "<hold nb: 2 GPUs, 4 GiB held>"
    assert repr(keep_gpu.start(count=1, wait=True, name="late")) == "<hold late: queued>"
    pid = hold.status().pid
    os.kill(pid, signal.SIGSTOP)
    until(lambda: repr(hold) == "<hold nb: no answer>")
    os.kill(pid, signal.SIGKILL)
    until(lambda: repr(hold) == "<hold nb: ended>")


@inside
def test_a_handle_resizes_its_hold(box):
    with keep_gpu.start([0], name="exp") as hold:
        grown = hold.resize(count=2, vram_to_keep="2GiB")
        assert [(gpu.index, gpu.held_bytes) for gpu in grown.gpus] == [(0, 2 * GIB), (1, 2 * GIB)]
        assert [gpu.index for gpu in hold.resize([1]).gpus] == [1]


@inside
def test_a_handle_never_reaches_a_later_hold_of_its_name_in_the_same_process(box):
    with keep_gpu.CudaGPUController(name="same"):
        handle = keep_gpu.attach("same")
    with keep_gpu.CudaGPUController(name="same") as later:
        assert handle.stop() is True
        for call in (handle.status, lambda: handle.extend("1h")):
            with pytest.raises(keep_gpu.HoldEndedError):
                call()
        assert later.status().held_bytes


def test_stop_gives_one_state_for_a_hold_that_has_ended(box):
    box.hold("--name", "exp")
    (stopped,) = box.run("stop", "exp", "--json").json["stopped"]
    assert (stopped["phase"], stopped["state"]) == ("ended", "ended")
