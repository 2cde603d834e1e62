"""The fit calculation, and the other pure parts. These need no Ray."""

import itertools

import pytest

from keep_gpu.options import HoldSettings
from keep_gpu.ray.fit import Node, Resources, Verdict, fit
from keep_gpu.ray.ray_records import STRATEGIES, Request, Shape


def node(name, gpus, cpus, free=None):
    return Node(name, Resources(gpus, cpus), Resources(*free or (gpus, cpus)))


IDLE = [node("a", 2, 4), node("b", 2, 4), node("head", 0, 0)]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (Shape(5), "5 GPUs needed, 4 in the cluster"),
        (Shape(4, cpu_bundles=5), "9 CPUs needed, 8 in the cluster"),
        (Shape(1, 5), "each GPU needs 5 CPUs on its own node, which leaves room for 0 of 1"),
        (Shape(3, strategy="strict-pack"), "strict-pack needs 3 GPUs and 3 CPUs on one node"),
        (
            Shape(3, strategy="strict-spread"),
            "strict-spread needs 3 nodes with room for a GPU, and finds 2",
        ),
        (
            Shape(2, cpu_bundles=1, strategy="strict-spread"),
            "strict-spread needs a node for each of 3 bundles, and finds 2",
        ),
    ],
)
def test_what_can_never_fit_says_why(shape, cause):
    outcome = fit(shape, IDLE)
    assert outcome.verdict is Verdict.NEVER
    assert outcome.reason == (
        f"it can never fit this cluster: {cause} (a has 2 GPUs and 4 CPUs; b has 2 GPUs and 4 CPUs)"
    )


def test_busy_gpus_are_told_from_busy_cpus():
    nodes = [node("a", 2, 4, free=(0, 1)), node("b", 2, 4, free=(1, 1))]
    assert fit(Shape(2), nodes).reason == (
        "the GPUs are busy: 2 GPUs needed, 1 free "
        "(b has 1/2 GPUs and 1/4 CPUs free; a has 0/2 GPUs and 1/4 CPUs free)"
    )
    assert fit(Shape(1, 3), nodes).reason.startswith("the CPUs are busy: 3 CPUs needed, 2 free")


def test_free_gpus_only_where_no_cpu_is_free_are_split():
    nodes = [node("a", 2, 4, free=(2, 0)), node("b", 2, 4, free=(0, 4))]
    assert fit(Shape(1), nodes).verdict is Verdict.SPLIT
    assert fit(Shape(1, cpus_per_gpu=0), nodes).verdict is Verdict.FITS


def test_halves_of_gpus_do_not_add_up():
    nodes = [node("a", 1, 4, free=(0.5, 4)), node("b", 1, 4, free=(0.5, 4))]
    outcome = fit(Shape(1), nodes)
    assert outcome.verdict is Verdict.GPUS_BUSY
    assert "a has 0.5/1 GPUs" in outcome.reason


def test_a_large_cluster_is_cut_short_after_the_nodes_with_free_gpus():
    nodes = [node(f"n{n:03}", 8, 64, free=(1 if n == 99 else 0, 64)) for n in range(100)]
    reason = fit(Shape(2), nodes).reason
    assert "(n099 has 1/8 GPUs" in reason
    assert reason.endswith("; and 92 more)")


def test_unknown_free_amounts_are_not_taken_for_idle_or_busy():
    nodes = [Node("a", Resources(2, 4), free=None)]
    outcome = fit(Shape(2), nodes)
    assert outcome.verdict is Verdict.UNKNOWN
    assert outcome.reason.endswith("does not tell what is free (a has 2 GPUs and 4 CPUs)")
    assert fit(Shape(3), nodes).verdict is Verdict.NEVER


def test_an_empty_cluster():
    assert fit(Shape(1), []).reason.endswith("0 in the cluster (no node has a GPU or a CPU)")


def can_be_laid_out(shape, nodes):
    """By trying every layout."""
    for layout in itertools.product(range(len(nodes)), repeat=len(shape.bundles)):
        used = len(set(layout))
        if used != {"strict-pack": 1, "strict-spread": len(layout)}.get(shape.strategy, used):
            continue
        left = [{"GPU": each.gpus, "CPU": each.cpus} for each in nodes]
        for bundle, place in zip(shape.bundles, layout, strict=True):
            for kind, amount in bundle.items():
                left[place][kind] -= amount
        if all(amount >= 0 for each in left for amount in each.values()):
            return True
    return False


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_counting_agrees_with_trying_every_layout(strategy):
    kinds = [Resources(gpus, cpus) for gpus in (0, 1, 2) for cpus in (0, 1.5, 2, 4)]
    shapes = [Shape(*sizes, strategy) for sizes in itertools.product((1, 2), (0, 1, 2), (0, 1, 2))]
    for free in itertools.combinations_with_replacement(kinds, 3):
        nodes = [Node(str(n), Resources(3, 6), each) for n, each in enumerate(free)]
        for shape in shapes:
            fits = fit(shape, nodes).verdict is Verdict.FITS
            assert fits == can_be_laid_out(shape, free), (shape, free)


def test_holders_of_a_long_name_get_valid_and_distinct_local_names():
    request = Request("é" * 24, "alice", Shape(1024), HoldSettings())
    names = {HoldSettings.parse(request.controller_options(n)).name for n in range(1024)}
    assert len(names) == 1024
