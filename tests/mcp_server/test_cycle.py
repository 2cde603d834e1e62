"""Hold, work and let go, as an agent would."""

import re
import shlex

import pytest

from keep_gpu.units import parse_time
from tests.support import BOB, GIB, until

pytestmark = pytest.mark.xdist_group("mcp")


def seconds_of(hold):
    seconds = parse_time(hold["expires_at"]) - parse_time(hold["held_since"])
    return pytest.approx(seconds, abs=1)


def in_shell(box, prefix, argv):
    """Neither keep-gpu nor its Python is on this shell's PATH."""
    line = f"{prefix} {shlex.join(map(str, argv))}"
    return box.spawn("/bin/sh", "-c", line, env={"PATH": "/nonexistent"})


def test_a_hold_is_one_gpu_for_an_hour_and_can_be_extended_and_stopped(agent, shared_box):
    started = agent.call("start_hold", note="tuning")
    name, hold = started["name"], started["hold"]
    assert (started["state"], hold["note"], seconds_of(hold)) == ("ready", "tuning", 3600)
    assert [gpu["held_bytes"] for gpu in hold["gpus"]] == [GIB]
    assert sorted(gpu["free"] for gpu in agent.call("list_gpus")["gpus"]) == [False, True]
    assert agent.call("status", name=name)["holds"][0].keys() == shared_box.holds()[name].keys()

    assert seconds_of(agent.call("extend", name=name, duration="30m")) == 5400
    resized = agent.call("resize", name=name, count=2, vram="3GiB")["hold"]
    assert [gpu["held_bytes"] for gpu in resized["gpus"]] == [3 * 2**30] * 2
    assert any(f"{name} holds" in line for line in agent.call("logs", name=name)["lines"])

    assert agent.call("stop", name=name, reason="done") == {"name": name, "outcome": "stopped"}
    assert shared_box.used() == [0, 0]
    ended = agent.call("wait", name=name)
    assert (ended["state"], ended["run"], ended["variables"]) == ("ended", None, None)
    assert ended["record"]["reason"].endswith(": done")


def test_a_program_under_the_variables_gets_the_memory_of_the_held_gpu(agent, shared_box):
    started = agent.call("start_hold", gpus=[1], vram="all", name="exported")
    assert started["variables"]["KEEP_GPU_HOLD"] == "exported"
    job = in_shell(shared_box, started["exports"], shared_box.job_argv(gpu=0, gib=70))
    job.says("started")
    assert shared_box.used()[0] == 0
    assert 70 * GIB < shared_box.used()[1] < 72 * GIB
    job.kill()


def test_a_detached_job_is_followed_and_its_hold_drains(agent, shared_box):
    run = agent.call("start_hold", vram="all", name="lender")["run"]
    detach = run.removesuffix("--") + "--detach --name train --"
    assert in_shell(shared_box, detach, shared_box.job_argv(gib=70)).code == 0
    until(lambda: "started" in "".join(agent.call("logs", name="train")["lines"]))
    assert agent.call("wait", name="train", timeout_seconds=0)["state"] == "pending"

    assert agent.call("stop", name="lender")["outcome"] == "draining"
    draining = agent.call("wait", name="lender")
    assert (draining["state"], draining["run"]) == ("ended", None)

    assert agent.call("stop", name="train")["outcome"] == "stopped"
    assert agent.call("wait", name="train")["record"]["outcome"] == "cancelled"
    newest = agent.call("history", since="1h", limit=1)
    assert [record["name"] for record in newest["history"]] == ["train"]
    assert newest["omitted"] >= 1
    until(lambda: not agent.call("status")["holds"])


def test_trials_that_follow_the_instructions_run_side_by_side(agent, shared_box):
    flags = re.search(r"`(--detach .*?)`", agent.instructions)[1]
    assert flags in agent.tools()["start_hold"].description
    run = agent.call("start_hold", count=2)["run"].removesuffix("--")
    trial = ["/bin/sh", "-c", 'echo "on $CUDA_VISIBLE_DEVICES"; exec /bin/sleep 170']
    for name in ("lr1", "lr2"):
        assert in_shell(shared_box, f"{run}{flags.replace('JOB', name)} --", trial).code == 0

    def gpus_of(name):
        return [line for line in agent.call("logs", name=name)["lines"] if line.startswith("on ")]

    assert sorted(until(lambda: gpus_of("lr1")) + until(lambda: gpus_of("lr2"))) == ["on 0", "on 1"]
    for name in ("lr1", "lr2"):
        agent.call("stop", name=name)


def test_a_queued_hold_has_its_place_and_wait_gives_variables_that_work(agent, shared_box):
    occupant = shared_box.hold("--gpus", "0")
    assert "NotObtainedError" in agent.error("start_hold", gpus="0", count=1)
    queued = agent.call("start_hold", gpus="0", vram="all", wait=True, name="next")
    for answer in (queued, agent.call("wait", name="next", timeout_seconds=0.1)):
        assert (answer["state"], answer["hold"]["queue_position"]) == ("pending", 1)
        assert answer["run"] is answer["variables"] is None

    occupant.kill()
    ready = agent.call("wait", name="next")
    assert (ready["state"], seconds_of(ready["hold"])) == ("ready", 3600)
    in_shell(shared_box, ready["exports"], shared_box.job_argv(gib=70)).says("started").kill()


def test_the_admins_limits_shorten_the_default_and_refuse_more(agent, shared_box):
    (shared_box.folder / "limits.toml").write_text('max-duration = "20m"')
    assert seconds_of(agent.call("start_hold", name="short")["hold"]) == 1200
    assert "max-duration" in agent.error("start_hold", duration="1h")
    assert "max-duration" in agent.error("extend", name="short", duration="1m")


def test_the_config_file_applies_except_for_its_command(agent, shared_box):
    notified = shared_box.folder / "notified"
    config = f'vram = "2GiB"\nfor = "3h"\nnotify = "touch {notified}"'
    (shared_box.folder / "config.toml").write_text(config)
    hold = agent.call("start_hold", duration="2h")["hold"]
    assert (hold["gpus"][0]["held_bytes"], seconds_of(hold)) == (2 * GIB, 7200)
    agent.call("stop", name=hold["name"])
    assert not notified.exists()


def test_notes_commands_and_logs_come_as_plain_text(agent, shared_box):
    note = "one\ntwo\x1b[2J\u202e"
    odd_byte = "\udcff"  # as Python reads an argument that is not UTF-8
    script = r"printf '1%%\r99%%\n\033[31mred\377\n'"
    shared_box.run("run", "--detach", "--name", "odd", "--note", note, "sh", "-c", script, odd_byte)
    record = agent.call("wait", name="odd")["record"]
    assert record["note"] == r"one\ntwo\x1b[2J\u202e"
    assert record["command"].endswith(r"'\udcff'")
    assert {"99%", "\\x1b[31mred\ufffd"} <= {*agent.call("logs", name="odd")["lines"]}
    until(lambda: not agent.call("status")["holds"])


def test_a_hold_that_cannot_make_room_gives_only_the_run_command(agent, shared_box):
    shared_box.machine.fault("exclusive")
    try:
        started = agent.call("start_hold")
        assert (started["state"], started["variables"], started["exports"]) == ("ready", None, None)
        assert "exclusive-process mode" in started["advice"]
        assert in_shell(shared_box, started["run"], shared_box.job_argv(seconds=0.1)).code == 0
    finally:
        shared_box.machine.fault("exclusive", on=False)


def test_another_users_hold_is_shown_but_not_offered(agent, shared_box, two_users):
    theirs = shared_box.hold("--gpus", "0", "--name", "theirs", user=BOB)
    seen = agent.call("wait", name="theirs")
    assert (seen["hold"]["uid"], seen["run"], seen["variables"]) == (BOB, None, None)
    assert "NotPermittedError" in agent.error("logs", name="theirs")
    theirs.kill()


def test_root_must_name_the_owner_to_change_another_users_hold(agent, shared_box, two_users):
    theirs = shared_box.hold("--gpus", "0", "--name", "exp", user=BOB)
    owner = theirs.status["user"]
    for name in ("exp", "/exp"):
        assert f"is {owner}'s hold" in agent.error("extend", name=name, duration="1h")
        assert f"is {owner}'s hold" in agent.error("stop", name=name)
    assert (theirs.status["phase"], theirs.status["expires_at"]) == ("holding", None)
    assert agent.call("extend", name=f"{owner}/exp", duration="1h")["expires_at"]
    assert f"is {owner}'s hold" in agent.error("stop", name=f"{owner}/exp")


def test_an_agent_can_end_or_resize_nothing_that_its_user_has_started(agent, shared_box):
    shared_box.run("start", "--gpus", "0", "--name", "week")
    shared_box.run("run", "--hold", "week", "--detach", "--name", "train", "sleep", "170")
    for tool, name in [("stop", "week"), ("stop", "train"), ("resize", "week")]:
        more = {"vram": "2GiB"} if tool == "resize" else {}
        assert "ask your user" in agent.error(tool, name=name, **more)
    assert shared_box.holds().keys() == {"week", "train"}
    shared_box.run("stop", "train", "week")


def test_a_list_of_the_history_is_brief_unless_whole_records_are_asked_for(agent, shared_box):
    shared_box.run("run", "--name", "broken", "--", "sh", "-c", "exit 3", expect=3)
    (whole,) = agent.call("history", name="broken")["history"]
    assert whole["report"]["exit_code"] == 3
    assert agent.call("history", full=True)["history"][0] == whole
    assert agent.call("history", limit=1)["history"] == [whole]

    brief = agent.call("history")["history"][0]
    assert agent.call("history", name="broken", full=False)["history"] == [brief]
    assert len(str(brief)) < len(str(whole)) / 2
    (gpu,) = brief.pop("gpus").values()
    assert gpu.keys() == {"peak_bytes", "mean_utilization", "shortfall_bytes"}
    assert brief.items() <= whole.items()
    assert (brief["name"], brief["outcome"], brief["exit_code"]) == ("broken", "failed", 3)


def test_wait_takes_a_pattern(agent, shared_box):
    agent.call("start_hold", name="sweep")
    for name, script in {"lr1": "exit 3", "lr2": "sleep 170"}.items():
        shared_box.run("run", "--hold", "sweep", "--detach", "--name", name, "sh", "-c", script)
    shared_box.run("wait", "lr1", expect=3)
    answer = agent.call("wait", name="lr[12]", timeout_seconds=0)
    assert (answer["state"], answer["outcomes"]) == ("pending", {"lr1": "failed", "lr2": "pending"})
    agent.call("stop", name="lr2")
    assert agent.call("wait", name="lr[12]")["state"] == "ended"
