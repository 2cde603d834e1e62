"""What `--notify` hears of jobs."""

import json
import socket

import pytest

from tests.support import until
from tests.working.trials import OUT_OF_MEMORY, detached, finish, kill, started, submit

pytestmark = pytest.mark.box(gpus=1)

ON_EXP = ("--hold", "exp")
HOST = socket.gethostname().partition(".")[0]


def heard(box, file, last="queue_empty", times=1):
    def events():
        path = box.folder / file
        lines = path.read_text().splitlines() if path.exists() else []
        return sum(f'"event": "{last}"' in line for line in lines) >= times and lines

    return [json.loads(line) for line in until(events)]


def endings(events):
    ended = [each for each in events if each["event"] == "job_ended"]
    return sorted((each["name"], each["outcome"], each["exit_code"]) for each in ended)


def test_a_holds_command_hears_of_each_job_and_of_the_tally(box):
    box.hold("--name", "exp", "--notify", "cat >> $FILE", env={"FILE": "events"})
    own = 'printf "%s\\n" "$KEEP_GPU_MESSAGE" >> messages'
    for name in ("ok", "oom", "odd"):
        submit(box, name, *ON_EXP, *(["--notify", own] if name != "ok" else []))
    finish(box, "oom", OUT_OF_MEMORY)
    finish(box, "odd", "echo 'OSError: $(touch run) \"x\"' >&2; exit 4")
    finish(box, "ok")

    heard(box, "events", "job_ended", 3)
    events = heard(box, "events")
    assert endings(events) == [("odd", "failed", 4), ("ok", "completed", 0), ("oom", "oom", 1)]
    (empty,) = [each for each in events if each["event"] == "queue_empty"]
    counted = {kind: count for kind, count in empty["tally"].items() if count}
    assert (empty["hold"], counted) == ("exp", {"completed": 1, "failed": 1, "oom": 1})
    assert {each["host"] for each in events} == {socket.gethostname()}
    assert all(each["message"].startswith(f"{HOST}: ") for each in events)
    until(lambda: (box.folder / "messages").read_text().count("\n") == 3)
    assert set((box.folder / "messages").read_text().splitlines()) == {
        f"{HOST}: oom ran out of memory, 4 GiB short",
        f'{HOST}: odd failed with exit 4: OSError: $(touch run) "x"',
        empty["message"],
    }


def test_a_burst_of_endings_loses_none_and_a_command_in_the_default_file_hears_each_once(box):
    (config := box.folder / ".config/keep-gpu/config.toml").parent.mkdir(parents=True)
    config.write_text('notify = "cat >> events"\n')
    hold = box.hold("--name", "exp")
    names = [f"t{number}" for number in range(6)]
    for name in ("first", *names):
        submit(box, name, *ON_EXP)
    hold.until(lambda status: status["waiting_jobs"] == 6)
    box.run("stop", "exp")
    finish(box, "first")
    heard(box, "events", "ended")
    heard(box, "events", "job_ended", 7)
    events = heard(box, "events")
    assert endings(events) == [("first", "completed", 0), *((name, "failed", 75) for name in names)]
    last = {each["event"]: each for each in events}
    assert (last["queue_empty"]["tally"]["not_run"], last["ended"]["waiting_jobs"]) == (6, 6)
    assert "rerun --unfinished" in last["ended"]["message"]


def test_a_job_whose_runner_is_killed_does_not_end_in_silence(box):
    submit(box, "j", "--notify", "cat >> events")
    until(lambda: started(box))
    kill(detached(box, "j"))
    assert endings(heard(box, "events", "job_ended")) == [("j", "lost", None)]


def test_a_job_in_the_foreground_is_heard_of_too(box):
    box.hold("--name", "exp", "--notify", "cat >> events")
    box.run("run", *ON_EXP, "--name", "j", "--notify", "cat >> own", "false", expect=1)
    for file in ("events", "own"):
        assert endings(heard(box, file, "job_ended")) == [("j", "failed", 1)]


@pytest.mark.parametrize("how", [["--detach"], []], ids=["detached", "in the foreground"])
def test_a_job_without_a_hold_has_one_ending(box, how):
    box.run("run", *how, "--notify", "cat >> events", "true")
    last = ["queue_empty"] if how else []
    events = heard(box, "events", *last or ["job_ended"])
    told = [each["event"] for each in events]
    assert [event for event in told if event != "obtained"] == ["job_ended", *last]


def test_a_holds_command_has_the_holds_own_environment_for_its_jobs_events(box):
    notify = 'echo "${PYTHONPATH-unset}" >> paths'
    box.run("start", "--name", "exp", "--notify", notify)
    box.run("run", *ON_EXP, "true")
    submit(box, "j", *ON_EXP, script="true")
    until((paths := box.folder / "paths").exists)
    until(lambda: paths.read_text().count("\n") == 4)  # obtained, two endings, and the tally
    assert set(paths.read_text().splitlines()) == {box.env.get("PYTHONPATH", "unset")}


def test_a_named_config_file_replaces_the_default_one(box):
    (config := box.folder / ".config/keep-gpu/config.toml").parent.mkdir(parents=True)
    config.write_text("vram = [")
    assert str(config) in box.run("run", "true", expect=2).err
    (box.folder / "other.toml").touch()
    box.run("run", "--config", "other.toml", "true")
