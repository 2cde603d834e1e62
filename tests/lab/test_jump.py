"""Many machines behind one jump host, whose sshd has its default limits."""

import pytest

from tests.lab.test_see import by_host
from tests.support import until


@pytest.fixture
def lab(make_lab):
    lab = make_lab("jump", "gpu1")
    lab.name("box*", "10.0.1.2", "ProxyJump jump")
    lab.install("quick", 'echo \'@keep-gpu@{"version": "0.1"}\'; cat >/dev/null')
    lab.list_hosts("box[01-24] ~/quick", "gpu1")
    return lab


def test_none_of_many_logins_is_lost(lab):
    hosts = by_host(lab.laptop.run("status", "--hosts", "all", "--json"))
    assert hosts.pop("gpu1")["error"] is None
    assert ["another version" in each["error"] for each in hosts.values()] == [True] * 24


def test_a_refused_key_is_offered_once(lab):
    lab.name("jump", "10.0.1.2", "User bob", "IdentitiesOnly yes", "PubkeyAuthentication no")
    hosts = by_host(lab.laptop.run("status", "--hosts", "all", "--json"))
    assert hosts.pop("gpu1")["error"] is None
    assert ["Permission denied" in each["error"] for each in hosts.values()] == [True] * 24
    assert lab.jump.init.err.count("[preauth]") == 1


def test_our_jump_never_becomes_the_users_master(lab):
    lab.name("jump", "10.0.1.2", "ControlMaster auto", "ControlPath ~/master")
    lab.install("hang", "touch ~/in; exec sleep 170")
    lab.list_hosts("box1 ~/hang")
    lab.laptop.start("status", "--hosts", "all")
    until((lab.home / "in").exists)
    assert not (lab.home / "master").exists()


@pytest.mark.parametrize("jump", ["%r@jump", "jump:22", "ssh://jump", "jump,jump"])
def test_each_way_to_write_a_jump_works(lab, jump):
    lab.name("far", "10.0.1.2", f"ProxyJump {jump}")
    lab.list_hosts("far")
    lab.laptop.run("status", "--hosts", "all")
