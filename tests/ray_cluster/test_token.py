"""Joining without RAY_AUTH_MODE. Ray 2.60 then needs our help to use `~/.ray/auth_token`."""

import sys

import pytest

from tests.ray_cluster.cluster import make_home

pytestmark = pytest.mark.xdist_group("ray-trouble")


def test_the_token_file_is_enough_at_a_given_address(cluster):
    done = cluster.ray("status", "--json")
    assert (done.json, done.err) == ({"holds": []}, "")


def test_the_token_file_is_enough_for_the_cluster_on_this_machine(cluster):
    done = cluster.ray("status", "--json", env=cluster.discoverable())
    # Ray also sees the processes of other tests' clusters, and says so.
    said = [line for line in done.err.splitlines() if "multiple active Ray instances" not in line]
    assert (done.json, said) == ({"holds": []}, [])


def test_the_token_file_is_enough_from_python(cluster):
    cluster.hold_exp()
    program = "import keep_gpu; print(keep_gpu.ray.attach('exp').status().state)"
    done = cluster.spawn(sys.executable, "-c", program)
    assert (done.code, done.out) == (0, "holding\n"), done.err


@pytest.mark.parametrize("token", ["wrong", None])
def test_without_the_clusters_token_nothing_is_permitted(cluster, token):
    done = cluster.ray("status", env={"HOME": make_home(cluster.folder, token)}, expect=77)
    assert "put its token in" in done.err


def test_a_mode_that_the_user_sets_is_obeyed(cluster):
    cluster.ray("status", env={"RAY_AUTH_MODE": "disabled"}, expect=77)


def test_a_cluster_without_tokens_can_be_joined_by_a_user_who_has_one(new_cluster):
    new_cluster.begin(auth_mode="disabled")
    if new_cluster.console("ray.__version__").startswith("2.60."):
        new_cluster.ray("status")
    else:  # such a cluster turns away whoever sends a token, and our advice must work
        assert "set RAY_AUTH_MODE=disabled" in new_cluster.ray("status", expect=77).err
        new_cluster.ray("status", env={"RAY_AUTH_MODE": "disabled"})
