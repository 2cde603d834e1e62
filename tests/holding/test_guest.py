"""The controllers as guests in somebody's Python program."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress

import pytest

from keep_gpu import (
    AllocationError,
    CudaGPUController,
    DeviceError,
    GlobalGPUController,
    ReleaseTimeoutError,
    RocmGPUController,
    SettingsError,
    State,
    UnavailableError,
)
from tests.inside import inside
from tests.support import CONTEXT, GIB, holds_about, steadily, until

every_engine = pytest.mark.parametrize(
    "engine",
    [
        pytest.param("driver", marks=pytest.mark.box(torch=True)),
        pytest.param("torch", marks=pytest.mark.box(torch=True)),
        pytest.param("auto", marks=pytest.mark.box(amd=True), id="amd"),
    ],
)


def guest(engine, rank=1, **options):
    vendor = RocmGPUController if engine == "auto" else CudaGPUController
    return vendor(rank=rank, engine=engine, **options)


def more_launches(box, gpu):
    before = box.use_of(os.getpid(), gpu)["launches"]
    until(lambda: box.use_of(os.getpid(), gpu)["launches"] > before + 10)


@inside
def test_bad_settings_raise_before_any_thread_starts(box):
    for options, words in [
        ({"vram_to_keep": 0}, "vram_to_keep"),
        ({"relu_iterations": 0}, "relu_iterations"),
        ({"rank": 2}, "there is no GPU 2"),
        ({"rank": -1}, "rank"),
        ({"gpu_ids": [1]}, "name this one's GPU with rank"),
        ({"vram": "1GiB"}, "no setting 'vram'"),
    ]:
        with pytest.raises(SettingsError, match=words):
            CudaGPUController(**options)
    with pytest.raises(SettingsError, match="iterations"):
        RocmGPUController(iterations=0)
    with pytest.raises(UnavailableError, match="no AMD driver"):
        RocmGPUController()
    assert threading.active_count() == 1


@every_engine
@inside
def test_the_host_keeps_its_random_state_device_cache_and_logging(box, engine):
    import torch

    torch.empty(GIB, dtype=torch.uint8, device="cuda:1")  # dropped at once, and so cached
    before = torch.get_rng_state(), torch.cuda.get_rng_state(1), torch.cuda.memory_reserved(1)
    with guest(engine, vram_to_keep="20GiB"):
        more_launches(box, 1)
        assert torch.cuda.current_device() == 0
    assert torch.equal(before[0], torch.get_rng_state())
    assert torch.equal(before[1], torch.cuda.get_rng_state(1))
    assert torch.cuda.memory_reserved(1) == before[2] == GIB
    assert box.used() == [0, CONTEXT + GIB]
    assert not logging.root.handlers


@every_engine
@inside
def test_a_whole_hold_fits_inside_the_hosts_graph_capture(box, engine):
    import torch

    values, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.add_(1)
        with guest(engine, rank=0) as held:
            more_launches(box, 0)
            assert held.status().state is State.WORKING
        values.add_(1)
    graph.replay()


@every_engine
@inside
def test_the_hosts_own_kernels_are_other_work(box, engine):
    import torch

    with guest(engine, rank=0, target_utilization=100) as held:
        assert "capped" in held.status().reason

        def rests_beside_a_kernel():
            torch.cuda._sleep(int(1e9))  # half a second
            torch.cuda.synchronize()
            return held.status().state is State.RESTING

        until(rests_beside_a_kernel)
        until(lambda: held.status().state is State.WORKING)


@pytest.mark.box(torch=True)
@inside
def test_iterations_cap_the_launches_of_a_torch_batch(box):
    from keep_gpu.gpus.detect import find_backend
    from keep_gpu.options import HoldSettings

    backend, counts = find_backend(), []
    for cap in (None, 2):
        settings = HoldSettings(engine="torch", relu_iterations=cap)
        engine = backend.open_engine(backend.gpus()[0], settings)
        engine.work(0.02)
        before = box.use_of(os.getpid())["launches"]
        engine.work(0.02)
        counts.append(box.use_of(os.getpid())["launches"] - before)
    assert counts[0] > counts[1] == 2


@pytest.mark.box(torch=True)
@inside
def test_the_torch_engine_frees_under_a_torch_too_old_for_pools(box):
    import torch

    torch.__version__ = type(torch.__version__)("2.7.0")
    with CudaGPUController(rank=1, vram_to_keep="20GiB", engine="torch"):
        assert holds_about(box.used()[1], 20 * GIB)
    assert box.used() == [0, CONTEXT]


@inside
def test_forked_workers_run_and_neither_delay_nor_end_the_hold(box):
    fork = multiprocessing.get_context("fork")
    with CudaGPUController(name="host") as held:
        child = fork.Process(target=lambda: sys.exit(held.release()))
        child.start()
        child.join()
        assert (child.exitcode, held.status().held_bytes) == (0, GIB)
        pool = fork.Pool(2)
        assert pool.map(abs, [-1, -2]) == [1, 2]
    assert (box.used(), box.holds()) == ([0, 0], {})
    pool.terminate()


@pytest.mark.box(torch=True)
@pytest.mark.parametrize("engine", ["driver", "torch"])
def test_a_forgotten_hold_does_not_keep_the_interpreter_alive(box, engine):
    program = f"import keep_gpu; keep_gpu.GlobalGPUController(engine={engine!r}).keep()"
    done = box.spawn(sys.executable, "-c", program)
    assert (done.code, box.used()) == (0, [0, 0])
    assert "keep_gpu" not in done.err


@inside
def test_a_failed_start_leaves_nothing_held(box):
    job = box.job(1, gib=70)
    held = GlobalGPUController(vram_to_keep="20GiB", max_allocation_retries=0, yield_to="none")
    with pytest.raises(AllocationError, match="GPU 1"):
        held.keep()
    assert [status.state for status in held.status()] == [State.RELEASED, State.FAILED]
    assert box.used() == [0, box.use_of(job.pid, 1)["bytes"]]


@inside
def test_an_interrupted_start_leaves_nothing_held(box):
    job = box.job(1, gib=70)
    held = GlobalGPUController(vram_to_keep="20GiB", interval=3600, yield_to="none")

    def interrupt():
        until(lambda: held.status()[0].held_bytes and held.status()[1].attempts)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        held.keep()
    assert box.used() == [0, box.use_of(job.pid, 1)["bytes"]]


@pytest.mark.box(torch=True)
@inside
def test_a_release_that_the_driver_delays_times_out_and_says_so(box):
    import torch

    torch.ones(1, device="cuda")
    held = CudaGPUController(target_utilization=0)
    held.keep()
    torch.cuda._sleep(int(6e9))  # a free waits for the process's kernels
    with pytest.raises(ReleaseTimeoutError, match="GPU 0: not released"):
        held.release(timeout=0.05)
    assert held.status().held_bytes == GIB
    assert held.release()
    assert held.status().state is State.RELEASED


@pytest.mark.box(torch=True)
@pytest.mark.parametrize("engine", ["driver", "torch"])
def test_the_host_survives_the_loss_of_a_held_gpu(box, engine):
    program = f"""
import gc, time, keep_gpu
with keep_gpu.CudaGPUController(engine={engine!r}, target_utilization=0, interval=0.05) as held:
    print("holding", flush=True)
    while not held.allocation_status():
        time.sleep(0.02)
print(held.status().state, type(held.allocation_status()).__name__)
del held
gc.collect()"""
    host = box.spawn(sys.executable, "-c", program).says("holding")
    box.machine.fault("lost", 0)
    assert (host.code, host.out) == (0, "holding\nfailed DeviceError\n")


@every_engine
@inside
def test_no_stream_of_the_hosts_is_ours(box, engine):
    import torch

    values = torch.ones(8, device="cuda")
    with guest(engine, rank=0):
        for _ in range(33):  # torch deals its streams from a pool of 32
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                values.add_(1)
                launches = box.use_of(os.getpid())["launches"]  # a captured launch does not count
                until(lambda before=launches: box.use_of(os.getpid())["launches"] > before, 20)


@pytest.mark.box(torch=True, faults=["host-pids"])
@inside
def test_the_hosts_own_context_is_not_a_strangers_in_a_container(box):
    import torch

    kept = torch.empty(10 * GIB, dtype=torch.uint8, device="cuda:0")
    box.job(1)
    with GlobalGPUController() as held:
        assert [status.index for status in held.status()] == [kept.device.index]


@pytest.mark.box(torch=True)
@inside
def test_an_interrupt_on_the_way_into_released_leaves_the_memory_held(box):
    import torch

    torch.ones(1, device="cuda")
    with CudaGPUController(target_utilization=0) as held:
        torch.cuda._sleep(int(4e9))  # the free waits for this
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt), held.released():
            pass
        torch.cuda.synchronize()
        steadily(lambda: held.status().held_bytes == GIB, 0.3)


@pytest.mark.box(faults=["telemetry-hangs"])
@inside
def test_hung_telemetry_does_not_hold_up_a_release_during_the_start(box):
    held = GlobalGPUController()
    held.keep(block=False)
    assert held.release(timeout=1.5)  # the telemetry is given up on only after 2 s


@inside
def test_a_release_that_the_driver_fails_says_so(box):
    held = CudaGPUController(target_utilization=0, interval=3600)
    held.keep()
    box.machine.fault("lost", 0)
    with pytest.raises(DeviceError, match="GPU 0"):
        held.release()
    assert (held.status().state, box.used()) == (State.FAILED, [0, 0])


@inside
def test_a_program_can_give_its_hold_an_expiry(box):
    with CudaGPUController() as held:
        held.extend("10ms")
        until(lambda: held.status().reason == "its time is up")


@inside
def test_the_filler_goes_on_when_the_program_shuts_nvml_down(box):
    import pynvml

    with CudaGPUController():
        until(lambda: box.gpu(0)["utilization"] > 20)
        with suppress(pynvml.NVMLError_Uninitialized):
            while True:  # as often as it has been started
                pynvml.nvmlShutdown()
        steadily(lambda: box.gpu(0)["utilization"] > 20, 1.5)
