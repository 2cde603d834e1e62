"""`status --hosts`, and one home on several machines."""

import json
import re
import sys

import pytest

from keep_gpu.machine.protocol import NUMBER
from tests.support import BOB, GIB, until

NOTE = "$(touch oops); 'a'  \"b\" \x1b[2J"


def by_host(done):
    return {each["host"]: each for each in done.json["hosts"]}


def test_one_screen_says_where_to_run(lab):
    lab.gpu1.job(gib=60, user=BOB)
    lab.gpu1.run("start", "--gpus", "1", "--name", "exp", "--for", "3h", "--note", NOTE)
    lab.gpu1.run("start", "--count", "1", "--wait", user=BOB)
    lab.gpu2.machine.fault("lost", 1)
    lines = lab.laptop.run("status", "--hosts", "all", env={"COLUMNS": "80"}).out.splitlines()
    assert [re.sub(r"\d x \S+ \d+G|(3h|2h59m)\b", "*", line).split() for line in lines] == [
        ["HOST", "GPUS", "FREE", "QUEUE", "YOURS", "TAKEN", "BY"],
        ["gpu1", "*", "0", "1", "exp", "*", "bob", "1,", "alice", "1"],
        ["gpu2", "*", "1", "-", "-", "(failed)", "1"],
        ["gpu3", "*", "2", "-", "-"],
    ]
    gpu1 = by_host(lab.laptop.run("status", "--hosts", "gpu1", "--json"))["gpu1"]
    assert list(gpu1) == ["host", "error", "gpus", "holds"]
    assert (gpu1["holds"][0]["note"], gpu1["gpus"][0]["processes"][0]["user"]) == (NOTE, "bob")


@pytest.mark.long
def test_a_host_in_trouble_is_one_row_and_hides_no_other(lab):
    lab.name("refuses", "10.0.1.2", "User bob")
    lab.name("down", "10.0.1.2", "Port 23")
    lab.name("jumps", "10.0.1.2", "ProxyJump gpu1")
    lab.name("bad-jump", "10.0.1.2", "ProxyJump refuses")
    for name in ("lacks", "hangs", "babbles"):
        lab.name(name, "10.0.2.2")
    lab.install("hang", "exec sleep 170")
    hello = json.dumps({"uid": 1, "protocol": NUMBER})
    lab.install("babble", f"echo '@keep-gpu@{hello}'; echo @keep-gpu@[; cat")
    lab.link("gpu3", up=False)
    troubles = {
        "refuses": "Permission denied",
        "down": "Connection refused",
        "bad-jump": "Permission denied",
        "gpu3": "no answer within 15 s",
        "jumps": "the same machine as gpu1",
        "lacks /nowhere/keep-gpu": "/nowhere/keep-gpu is not found there",
        "hangs ~/hang": "no answer within 15 s",
        "babbles ~/babble": "makes no sense",
    }
    lab.list_hosts("gpu1", *troubles)
    hosts = by_host(lab.laptop.run("status", "--hosts", "all", "--json"))
    assert (hosts["gpu1"]["error"], len(hosts["gpu1"]["gpus"])) == (None, 2)
    for line, cause in troubles.items():
        host = hosts[line.split()[0]]
        assert (cause in host["error"], host["gpus"]) == (True, None), host
    assert "Connection refused" in lab.laptop.run("status", "--hosts", "down", expect=69).out


@pytest.mark.parametrize("shell", ["/bin/sh", "/usr/bin/fish"])
def test_any_login_shell_will_do_and_another_version_is_one_row(make_lab, shell):
    lab = make_lab("gpu1", "gpu2", "gpu3")
    passwd = lab.folder / "passwd"
    passwd.write_text(passwd.read_text().replace("/bin/bash", shell))
    lab.install("old", """echo '@keep-gpu@{"uid": 1, "version": "0.2.0"}'; cat >/dev/null""")
    lab.install("older", "echo No such command >&2; exit 2")
    lab.list_hosts("gpu1 ~/old", "gpu2 ~/older", "gpu3")
    *others, same = by_host(lab.laptop.run("status", "--hosts", "all", "--json")).values()
    assert ["another version of keep-gpu" in each["error"] for each in others] == [True, True]
    assert [gpu["word"] for gpu in same["gpus"]] == ["free", "free"]
    assert "another version" in lab.laptop.run("start", "--hosts", "gpu1", expect=69).err


def test_watch_keeps_its_connections(make_lab):
    lab = make_lab("gpu1")
    watching = lab.laptop.start("status", "--hosts", "all", "--watch").says("TAKEN BY")
    lab.gpu1.job(gib=1, user=BOB)
    watching.says("bob 1")
    assert lab.gpu1.init.err.count("Accepted publickey") == 1


def test_the_machine_that_one_types_on_is_reached_directly(make_lab):
    lab = make_lab("gpu1")
    done = lab.gpu1.run("start", "--hosts", "all", "--name", "exp", "--vram", "9GiB")
    assert (done.out, done.err.endswith("with: keep-gpu shell exp\n")) == ("gpu1\n", True)
    (hold,) = by_host(lab.gpu1.run("status", "--hosts", "all", "--json"))["gpu1"]["holds"]
    assert hold["gpus"][0]["held_bytes"] == 9 * GIB
    assert "Accepted" not in lab.gpu1.init.err


def test_a_pattern_that_matches_nothing_here_names_each_machine_where_it_does(make_lab):
    lab = make_lab("gpu1", "gpu2", "gpu3")
    lab.gpu1.run("start", "--name", "lr1")
    lab.gpu2.run("start", "--name", "lr2")
    lab.gpu3.run("start", "--name", "lr3")
    lab.gpu3.run("stop", "lr3")
    until(lambda: lab.gpu3.run("history").out.count("running") == 2)
    said = lab.gpu3.run("stop", "lr*", expect=2).err
    assert re.findall(r"(\w+) is on (\w+)", said) == [("lr1", "gpu1"), ("lr2", "gpu2")]
    lab.gpu3.run("start", "--name", "lr2")
    lab.gpu3.run("stop", "lr2")
    assert "gpu2" not in lab.gpu3.run("stop", "lr*", expect=2).err  # it now means the newer one


def test_commands_say_on_which_machine_a_hold_is(make_lab):
    lab = make_lab("gpu1", "gpu2")
    lab.gpu2.run("start", "--name", "exp", "--gpus", "1")
    lab.gpu2.run("stop", "exp")
    lab.gpu1.run("start", "--name", "exp", "--gpus", "0")
    until(lambda: "running" in lab.gpu2.run("history").out)
    for command in ("wait", "status", "stop", "shell", "stop other"):
        assert "exp is on gpu1" in lab.gpu2.run(*command.split(), "exp", expect=2).err
    logs = lab.gpu2.run("logs", "exp")
    assert (logs.err, "GPU 0" in logs.out, "GPU 1" in logs.out) == (
        "exp is on gpu1.\n",
        True,
        False,
    )
    rows = [line.split()[:2] for line in lab.gpu2.run("history").out.splitlines()]
    assert rows == [["NAME", "HOST"], ["exp", "gpu1"], ["exp", "gpu2"]]

    gate = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nexit(3)"
    lab.gpu1.run("run", "--hold", "exp", "--detach", "--name", "t1", sys.executable, "-c", gate)
    assert re.search(r"host +gpu1", lab.gpu2.run("status", "t1").out)
    waiting = lab.gpu2.start("wait", "t1").says("t1 is on gpu1")
    (lab.gpu1.folder / "go").touch()
    assert waiting.code == 3


def test_two_containers_of_one_host_are_two_machines(make_lab):
    lab = make_lab("gpu1", "gpu2")
    (lab.gpu2.folder / "boot_id").write_text((lab.gpu1.folder / "boot_id").read_text())
    hosts = by_host(lab.laptop.run("status", "--hosts", "all", "--json"))
    assert [each["error"] for each in hosts.values()] == [None, None]
