"""A release of Ray that has renamed the private names that we use."""

import sys

import pytest

from tests.ray_cluster.cluster import HERE, make_home

pytestmark = pytest.mark.xdist_group("ray-trouble")

DISCOVER = "ray._private.services.canonicalize_bootstrap_address"
ENSURE_TOKEN = "ray._private.authentication.authentication_token_setup.ensure_token_if_auth_enabled"
GCS_CLIENT = "ray._raylet.GcsClient"
FREE = "ray._private.state.available_resources_per_node"
GET = "ray.experimental.internal_kv._internal_kv_get"
PUT = "ray.experimental.internal_kv._internal_kv_put"
DELETE = "ray.experimental.internal_kv._internal_kv_del"
ALL = [DISCOVER, ENSURE_TOKEN, GCS_CLIENT, FREE, GET, PUT, DELETE]


def run_without(names, cluster, *arguments, expect=0, **options):
    command = [sys.executable, HERE / "renamed.py", ",".join(names), "ray", *arguments]
    done = cluster.spawn(*command, **options)
    assert done.code == expect, done.err
    return done


def remove_the_note(cluster):
    """Also proves that deleting was impossible, since the note is still there."""
    deleted = "internal_kv._internal_kv_del('exp/', del_by_prefix=True, namespace='keep-gpu')"
    assert cluster.console(deleted) == 1


def test_a_hold_is_listed_and_stopped_without_any_of_them(cluster):
    cluster.hold_exp()
    cluster.console("""
        keeper = ray.get_actor("exp", namespace="keep-gpu")
        ray.get(keeper.__ray_call__.remote(lambda _: delattr(internal_kv, "_internal_kv_del")))
    """)
    (hold,) = run_without(ALL, cluster, "status", "--json").json["holds"]
    assert hold["state"] == "holding"
    run_without(ALL, cluster, "stop", "exp", env=cluster.discoverable())
    assert not any(cluster.used())
    remove_the_note(cluster)
    cluster.becomes_empty()


def test_a_hold_without_its_keeper_is_stopped_without_any_of_them(cluster):
    cluster.hold_exp()
    cluster.console("ray.kill(ray.get_actor('exp', namespace='keep-gpu'))")
    cluster.reads("exp", "unresponsive")
    run_without(ALL, cluster, "stop", "exp")
    remove_the_note(cluster)
    cluster.becomes_empty()


def test_a_hold_needs_only_the_store(cluster):
    run_without([DISCOVER, GCS_CLIENT, FREE, DELETE], cluster, "hold", "--name=exp")
    assert cluster.console("status('exp')")["state"] == "holding"


@pytest.mark.parametrize("name", [GET, PUT])
def test_without_the_store_a_hold_is_refused_with_rays_version(cluster, name):
    done = run_without([name], cluster, "hold", expect=69)
    assert f"Ray {cluster.console('ray.__version__')} has no {name}" in done.err
    assert cluster.leftovers() == []


def test_a_missing_token_is_still_an_error_and_no_abort(cluster):
    env = {"HOME": make_home(cluster.folder), "RAY_AUTH_MODE": "token"}
    run_without([ENSURE_TOKEN], cluster, "status", env=env, expect=77)
