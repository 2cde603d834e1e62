"""A hold with no command running: time passes, and processes and nodes die."""

import json
import os
import signal
import time

import pytest

from keep_gpu.units import parse_time
from tests.support import GIB, holds_about, until

pytestmark = pytest.mark.xdist_group("ray-trouble")

DAY = 86400


def holder_of(cluster, gpu):
    return next((process["pid"] for process in cluster.gpu(gpu)["processes"]), None)


def test_a_hold_expires_by_itself_although_the_clock_steps_back(cluster):
    cluster.hold_exp("--count=2", "--for=1h")
    hold = cluster.console(f"step_clock('exp', {-DAY}); status('exp')")
    assert parse_time(hold["expires_at"]) == pytest.approx(time.time() + 3600 - DAY, abs=120)
    cluster.console("let_pass('exp', 3600)")
    cluster.becomes_empty()


def restart_keeper(cluster):
    os.kill(cluster.console("pid_of('exp')"), signal.SIGKILL)
    return cluster.reads("exp", "holding")


def note_of_keeper(cluster):
    """Its key, and what it says."""
    return cluster.console("""
        (key,) = internal_kv._internal_kv_list("exp/", namespace="keep-gpu")
        key.decode(), json.loads(internal_kv._internal_kv_get(key, namespace="keep-gpu"))
    """)


def test_steps_of_the_heads_clock_leave_the_time_that_is_left(cluster):
    cluster.hold_exp("--for=1h")
    expires_at = parse_time(cluster.console("status('exp')")["expires_at"])
    for step in (-DAY, DAY):
        hold = cluster.console(f"step_clock('exp', {step}); status('exp')")
        assert hold, "it has expired"
        assert parse_time(hold["expires_at"]) == pytest.approx(expires_at + step, abs=2)

    _, note = note_of_keeper(cluster)  # a keeper on another head would go by this
    assert note["expires_at"] == pytest.approx(expires_at + DAY, abs=2)

    hold = restart_keeper(cluster)  # the clock steps back while there is no keeper
    assert parse_time(hold["expires_at"]) == pytest.approx(expires_at, abs=2)


def test_a_keeper_on_another_head_goes_by_the_date(cluster):
    cluster.hold_exp()
    key, note = note_of_keeper(cluster)
    note |= {"expires_at": time.time() + 3600, "deadline": 1, "node": "the head before"}
    text = json.dumps(note)
    cluster.console(f"internal_kv._internal_kv_put({key!r}, {text!r}, namespace='keep-gpu')")
    hold = restart_keeper(cluster)
    assert parse_time(hold["expires_at"]) == pytest.approx(note["expires_at"], abs=2)
    assert cluster.console(f"step_clock('exp', {DAY}); status('exp')"), "it has expired"


def test_a_hold_degrades_when_a_node_dies_and_heals_when_one_joins(cluster):
    cluster.ray("hold", "--count=2", "--vram=20GiB", "--name=exp", "--for=1h")
    before, survivor = cluster.console("status('exp')"), holder_of(cluster, 0)
    (bundle,) = [gpu["bundle"] for gpu in before["gpus"] if gpu["node"] == "b"]

    cluster.remove_node("b")
    hold = cluster.reads("exp", "degraded")
    assert f"bundle {bundle} is missing: node b died" in hold["reason"]
    gpus = {gpu["node"]: gpu for gpu in hold["gpus"]}
    assert (gpus["b"]["state"], gpus["b"]["held_bytes"]) == ("missing", 0)
    assert gpus["a"]["held_bytes"] == 20 * GIB
    assert "exp is degraded" in cluster.console("error_of(lambda: borrow('exp'))")[1]

    cluster.add_nodes(c={"gpus": [2], "cpus": 1})
    until(lambda: holds_about(cluster.used()[2], 20 * GIB))  # with nobody asking the keeper
    after = cluster.reads("exp", "holding")
    assert {gpu["node"] for gpu in after["gpus"]} == {"a", "c"}
    assert after["expires_at"] == before["expires_at"]
    assert holder_of(cluster, 0) == survivor


def test_a_killed_holder_is_replaced_and_a_killed_keeper_carries_on(cluster):
    cluster.ray("hold", "--count=2", "--name=exp", "--for=1h")
    expires_at = cluster.console("status('exp')")["expires_at"]
    survivor, victim = holder_of(cluster, 0), holder_of(cluster, 1)
    os.kill(cluster.console("pid_of('exp')"), signal.SIGKILL)
    os.kill(victim, signal.SIGKILL)
    until(lambda: holder_of(cluster, 1) not in (None, victim))
    assert cluster.reads("exp", "holding")["expires_at"] == expires_at
    assert holder_of(cluster, 0) == survivor


def test_a_gpu_that_is_stopped_on_its_own_machine_stays_free_until_a_loan_ends(cluster):
    cluster.hold_exp()
    cluster.run("stop", *cluster.holds())
    assert "stopped by" in cluster.reads("exp", "degraded")["reason"]
    assert not any(cluster.used())
    cluster.console("borrow('exp'); loan.close()")
    assert any(holds_about(used, GIB) for used in cluster.used())


def test_it_expires_on_time_although_lent_restarted_and_short_of_a_node(cluster):
    cluster.hold_exp("--count=2", "--for=12s")
    expires_at, keeper = cluster.console(
        "borrow('exp'); status('exp')['expires_at'], pid_of('exp')"
    )
    os.kill(keeper, signal.SIGKILL)
    cluster.kill_node("b")

    def still_there():
        assert not any(cluster.used()), "the restarted keeper forgot the loan"
        return "exp" in cluster.console("actor_names()")

    until(lambda: not still_there())
    assert 0 <= time.time() - parse_time(expires_at) < 8
    cluster.console("loan.close()")
    cluster.becomes_empty()


def test_a_hold_whose_keeper_is_gone_for_good_can_be_seen_and_stopped(cluster):
    cluster.hold_exp()
    cluster.console("ray.kill(ray.get_actor('exp', namespace='keep-gpu'))")
    until(lambda: "exp" not in cluster.console("actor_names()"))
    assert "keeper of exp was killed" in cluster.reads("exp", "unresponsive")["reason"]
    cluster.ray("stop", "exp")
    cluster.becomes_empty()


@pytest.mark.parametrize("method", ["status", "protocol"])
def test_a_hold_of_another_version_is_listed_refuses_a_loan_and_stops(cluster, tmp_path, method):
    """Its keeper has no protocol number or another one, and a class that we cannot import."""
    (tmp_path / f"{method}_keeper.py").write_text(f"class Keeper:\n def {method}(self): return 0")
    cluster.console(f"""
        ray.util.placement_group([dict(GPU=1)], name="keep-gpu/exp", lifetime="detached")
        sys.path.append("{tmp_path}")
        from {method}_keeper import Keeper
        other = ray.remote(Keeper).options(
            name="exp",
            namespace="keep-gpu",
            lifetime="detached",
            runtime_env=dict(env_vars=dict(PYTHONPATH="{tmp_path}")),
        ).remote()
        ray.get(other.{method}.remote())
    """)
    advice = "another version of keep-gpu; restart the hold, after ending it with `keep-gpu ray"
    listed = cluster.ray("status", "--json")
    (hold,) = listed.json["holds"]
    assert (hold["state"], advice in hold["reason"], listed.err) == ("unresponsive", True, "")
    kinds, message = cluster.console("error_of(lambda: borrow('exp'))")
    assert ("UnavailableError" in kinds, advice in message) == (True, True)
    cluster.console("keep_gpu.ray.attach('exp').stop()")
    cluster.becomes_empty()


def test_every_holder_knows_the_expiry_and_none_moves_it(cluster):
    """That is what frees the memory on time if the keeper is gone."""
    cluster.hold_exp("--for=1h")
    expires_at = parse_time(cluster.console("status('exp')")["expires_at"])
    for step in ("None", "borrow('exp'); loan.close()"):
        cluster.console(step)
        until(lambda: any(each["expires_at"] for each in cluster.holds().values()))
        cluster.console("status('exp'), status('exp')")  # each tells the holder the time left
        (local,) = cluster.holds().values()
        assert abs(parse_time(local["expires_at"]) - expires_at) < 30


def test_a_node_without_keep_gpu_is_named(cluster):
    cluster.add_nodes(bare={"gpus": [2], "cpus": 1, "installed": False})
    done = cluster.ray("hold", "--count=3", expect=69)
    assert "node bare: keep-gpu is not installed there" in done.err
    cluster.becomes_empty()


def test_a_head_without_keep_gpu_is_named(new_cluster):
    new_cluster.begin(gpus=[0], cpus=1, installed=False)
    done = new_cluster.ray("hold", expect=69)
    assert "head node head: keep-gpu is not installed there" in done.err
    new_cluster.becomes_empty()
