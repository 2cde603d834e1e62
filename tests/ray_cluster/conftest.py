import importlib.util

import pytest

from tests import support
from tests.ray_cluster.cluster import Cluster, keep_on_loopback

TWO_NODES = {"a": {"gpus": [0], "cpus": 4}, "b": {"gpus": [1], "cpus": 4}}


def _need_ray():
    if importlib.util.find_spec("ray") is None:
        pytest.skip('Ray is not installed: pip install ".[ray]"')


@pytest.fixture
def no_cluster(make_box):
    """A machine with Ray installed, where nothing listens at RAY_ADDRESS."""
    _need_ray()
    return keep_on_loopback(make_box(0))


@pytest.fixture
def new_cluster():
    """A cluster of the test's own, for it to begin."""
    yield from _cluster()


@pytest.fixture(scope="package")
def _shared():
    for cluster in _cluster():
        cluster.begin()
        yield cluster


def _cluster():
    _need_ray()
    support.need_gpusim()
    cluster = Cluster.create(4)
    try:
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(_shared):
    """Idle nodes `a` and `b` with a GPU and 4 CPUs each. GPUs 2 and 3 are for nodes that join."""
    _shared.add_nodes(**{name: TWO_NODES[name] for name in TWO_NODES.keys() - _shared.nodes.keys()})
    with _shared.one_test():
        yield _shared
    for name in _shared.nodes.keys() - {"head", *TWO_NODES}:
        _shared.remove_node(name)
    _shared.console("tidy_up()")
    _shared.becomes_empty()
