"""Handing a hold to Ray tasks and actors."""

import re

import pytest

from tests.support import GIB, ROOT, holds_about, until

pytestmark = pytest.mark.xdist_group("ray-hold")


def test_a_block_gets_the_memory_and_the_holders_return(cluster):
    cluster.hold_exp("--count=2", "--vram=70GiB")
    cluster.console("slots = borrow('exp')")
    assert not any(cluster.used())
    hold = cluster.console("status('exp')")
    assert hold["state"] == "lent"
    assert f"pid {cluster.console.process.pid}" in hold["reason"]
    assert [(gpu["state"], gpu["held_bytes"]) for gpu in hold["gpus"]] == [("yielded", 0)] * 2
    assert cluster.console("ray.available_resources().get('GPU', 0)") == 0  # still reserved

    kinds, message = cluster.console("error_of(lambda: borrow('exp'))")
    assert "NotObtainedError" in kinds
    assert "already lent" in message

    ran = cluster.console("ray.get([train.options(**slot.options).remote(70) for slot in slots])")
    assert sorted(ran) == [[0, "0"], [0, "1"]]
    cluster.console("loan.close()")
    assert all(holds_about(used, 70 * GIB) for used in cluster.used()[:2])

    failure = cluster.console("""
        def fail():
            with keep_gpu.ray.attach("exp").lend():
                1 / 0
        error_of(fail)
    """)
    assert "ZeroDivisionError" in failure[0]
    assert all(holds_about(used, 70 * GIB) for used in cluster.used()[:2])


def test_cpu_actors_never_take_the_cpu_that_a_gpu_actor_needs(cluster):
    """Unpinned and started in this order, the last of these actors would wait for ever."""
    cluster.hold_exp("--count=2", "--cpu-bundles=2")
    shapes = cluster.console("slots = borrow('exp'); [(slot.gpus, slot.cpus) for slot in slots]")
    assert shapes == [[0, 1], [0, 1], [1, 1], [1, 1]]
    for _ in range(2):
        places = cluster.console("""
            workers, places = [], []
            for slot in slots:
                workers.append(Worker.options(**slot.options).remote())
                places.append(ray.get(workers[-1].place.remote(), timeout=60))
            for worker in workers:
                ray.kill(worker)
            places
        """)
        assert places == cluster.console("[(slot.node, slot.gpus) for slot in slots]")
    pins = "[slot.options['scheduling_strategy'].placement_group_bundle_index for slot in slots]"
    assert cluster.console(pins) == [0, 1, 2, 3]


def test_the_holders_return_when_the_borrower_dies(cluster):
    cluster.hold_exp("--count=2", "--strategy=strict-spread", "--cpus-per-gpu=0")
    borrower = cluster.open_console()
    borrower("""
        slots = borrow("exp")
        worker = Worker.options(**slots[0].options).remote()
        ray.get([worker.place.remote(), train.options(**slots[1].options).remote(70)])
    """)
    assert sorted(used // GIB for used in cluster.used()[:2]) == [0, 70]
    borrower.process.kill()
    until(lambda: all(holds_about(used, GIB) for used in cluster.used()[:2]))
    cluster.reads("exp", "holding")


def test_a_lent_hold_can_be_stopped(cluster):
    cluster.hold_exp()
    cluster.console("""
        worker = Worker.options(**borrow("exp")[0].options).remote()
        ray.get(worker.place.remote())
    """)
    cluster.ray("stop", "exp")
    until(lambda: cluster.console("error_of(lambda: ray.get(worker.place.remote()))"))
    cluster.console("loan.close()")
    cluster.becomes_empty()


def test_the_manuals_release_to_a_library_with_its_own_group(cluster):
    manual = (ROOT / "docs/ray.md").read_text()
    (recipe,) = [
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "fit()" in code
    ]
    cluster.hold_exp("--count=2")
    cluster.console("""
        class trainer:
            def fit():
                others.append(ray.util.placement_group([{"GPU": 1}] * 2))
                return others[-1].wait(60)
    """)
    assert cluster.console(recipe + "result") is True
    assert not any(cluster.used())
