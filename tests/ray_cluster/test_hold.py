"""Getting a hold, or nothing at all."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.sharing.test_residents import mps_server
from tests.support import ALICE, GIB, UNYIELDING, holds_about, until

pytestmark = pytest.mark.xdist_group("ray-hold")


def test_a_hold_outlives_its_command_is_listed_and_stops(cluster):
    note = "for \x1b[31mthe deadline"
    options = ["--count=2", "--vram=20GiB", "--name=exp", "--for=4h", "--target=0"]
    assert cluster.ray("hold", *options, "--note", note).out == "exp\n"
    assert all(holds_about(used, 20 * GIB) for used in cluster.used()[:2])

    (hold,) = cluster.ray("status", "--json").json["holds"]
    assert (hold["name"], hold["state"], hold["note"]) == ("exp", "holding", note)
    assert sorted((gpu["node"], gpu["state"], gpu["held_bytes"]) for gpu in hold["gpus"]) == [
        ("a", "resting", 20 * GIB),
        ("b", "resting", 20 * GIB),
    ]
    table = cluster.ray("status", "exp").out
    assert "40 GiB on 2 GPUs of 2 nodes" in table
    assert r"note: for \x1b[31mthe deadline" in table

    until(lambda: all(each["expires_at"] for each in cluster.holds().values()))
    on_the_machine = cluster.holds()
    assert [name.partition("@")[0] for name in on_the_machine] == ["exp", "exp"]
    assert all(each["note"] == note for each in on_the_machine.values())

    assert "already has a hold named 'exp'" in cluster.ray("hold", "--name=exp", expect=2).err
    assert "did you mean 'exp'?" in cluster.ray("stop", "expp", expect=2).err
    assert cluster.console("status('exp')")["state"] == "holding"

    cluster.ray("stop", "exp")
    assert not any(cluster.used())
    assert cluster.console("status('exp')") is None
    cluster.becomes_empty()


def test_a_holder_is_started_with_the_drivers_variables_and_keeps_out_of_mps(cluster):
    server = mps_server(cluster)
    try:
        cluster.hold_exp()
        processes = [each for gpu in (0, 1) for each in cluster.gpu(gpu)["processes"]]
        (holder,) = [each for each in processes if not each["mps_server"]]
        assert (holder["boost"], holder["connections"]) == (False, 1)
        assert "connected" not in server.out
        at_exec = Path(f"/proc/{holder['pid']}/environ").read_bytes()
        assert b"CUDA_DISABLE_PERF_BOOST=1" in at_exec
        assert b"CUDA_MPS_PIPE_DIRECTORY=/dev/null" in at_exec
        cluster.ray("stop", "exp")
    finally:
        server.kill()
        shutil.rmtree(cluster.env["CUDA_MPS_PIPE_DIRECTORY"])


def test_of_two_rivals_for_a_name_one_wins(cluster):
    rivals = [cluster.start("ray", "hold", "--name=exp") for _ in range(2)]
    assert sorted(rival.code for rival in rivals) == [0, 2]
    assert cluster.console("status('exp')")["state"] == "holding"
    assert len([used for used in cluster.used() if used]) == 1


def test_if_one_gpu_is_short_of_memory_none_is_held(cluster):
    job = cluster.job(gpu=1, gib=70)
    done = cluster.ray(
        "hold", "--count=2", "--vram=20GiB", "--max-retries=1", *UNYIELDING, expect=75
    )
    assert "node b: GPU 1" in done.err
    assert "short" in done.err
    assert "--wait" not in done.err  # which would not help here
    assert cluster.used()[0] == 0
    job.kill()
    cluster.becomes_empty()


def test_a_gpu_that_another_user_has_outside_ray_is_left_alone(cluster, two_users):
    cluster.job(gpu=1, user=ALICE)
    done = cluster.ray("hold", "--count=2", "--wait", expect=75)
    assert "node b: " in done.err
    assert "Ray does not know of that work" in done.err
    assert cluster.used()[0] == 0


def test_what_can_never_fit_is_refused_but_may_wait_for_a_new_node(cluster):
    refusal = cluster.ray("hold", "--count=3", expect=75).err
    assert "it can never fit this cluster: 3 GPUs needed, 2 in the cluster" in refusal
    assert cluster.leftovers() == []

    waiter = cluster.start("ray", "hold", "--count=3", "--name=exp", "--wait")
    assert "can never fit" in cluster.reads("exp", "pending")["reason"]
    assert not any(cluster.used())
    cluster.add_nodes(c={"gpus": [2, 3], "cpus": 2})
    assert waiter.code == 0
    assert sum(holds_about(used, GIB) for used in cluster.used()) == 3


def test_busy_gpus_are_refused_or_waited_for(cluster):
    cluster.console("occupy('a', gpus=1)")
    busy = (
        "the GPUs are busy: 2 GPUs needed, 1 free "
        "(b has 1/1 GPUs and 4/4 CPUs free; a has 0/1 GPUs and 4/4 CPUs free)"
    )
    waiter = cluster.start("ray", "hold", "--count=2", "--name=exp", "--wait")
    assert busy in cluster.ray("hold", "--count=2", expect=75).err
    hold = cluster.reads("exp", "pending")
    assert hold["reason"] == busy
    assert [(gpu["node"], gpu["held_bytes"]) for gpu in hold["gpus"]] == [(None, 0)] * 2
    waiter.says(busy)  # this line is under test, and no state shows when it is due
    cluster.console("leave()")
    assert waiter.code == 0
    assert all(cluster.used()[:2])
    assert waiter.err.count(busy) == 1


def test_split_resources_are_explained_and_a_timeout_leaves_nothing(cluster):
    cluster.console("occupy('a', gpus=1); occupy('b', cpus=4)")
    done = cluster.ray("hold", "--wait-timeout=1s", expect=75)
    assert "gave up after waiting 1 s: enough is free in total, but split across nodes" in done.err
    assert "b has 1/1 GPUs and 0/4 CPUs free; a has 0/1 GPUs and 4/4 CPUs free" in done.err
    cluster.console("leave()")
    cluster.becomes_empty()


def test_a_wait_that_is_interrupted_killed_or_stopped_leaves_nothing(cluster):
    names = ["SIGINT", "SIGTERM", "SIGKILL", "stopped"]
    waiters = {n: cluster.start("ray", "hold", "--count=9", "--wait", "--name", n) for n in names}
    for name in names:
        cluster.reads(name, "pending")
    assert cluster.console("[node_of(name) for name in actor_names()]") == ["head"] * 8
    for name in names[:3]:
        waiters[name].send(signal.Signals[name])
    cluster.console("keep_gpu.ray.attach('stopped').stop()")

    assert [waiters[name].code for name in names] == [130, 130, -signal.SIGKILL, 75]
    for name in names[:2]:
        *news, last = waiters[name].err.splitlines()
        assert last == "Cancelled; nothing is held."
        assert len(news) <= 1  # why it waits, if it has waited long enough to say
    cluster.becomes_empty()


def test_another_of_rays_ports_is_not_taken_for_the_head(cluster):
    address = f"127.0.0.1:{cluster.console('ray.nodes()[0]')['NodeManagerPort']}"
    assert "not answer as Ray's head" in cluster.ray("status", "--address", address, expect=69).err


def test_a_machine_that_is_no_node_is_told_so(cluster):
    sockets = cluster.folder / "ray/session_latest/sockets"
    hidden = sockets.rename(sockets.with_name("hidden"))
    try:
        assert "this machine is not a node" in cluster.ray("status", expect=69).err
    finally:
        hidden.rename(sockets)
