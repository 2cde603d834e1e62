"""The admin's limits, the idle timeout, and a reason for a stop."""

import json
import os
import subprocess
import sys

import pytest

from keep_gpu import GlobalGPUController, NotPermittedError
from keep_gpu.units import parse_time
from tests.inside import inside
from tests.support import ALICE, BOB, steadily, until

pytestmark = pytest.mark.box(gpus=4)


def limit(box, text):
    (box.folder / "limits.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    box.env["KEEP_GPU_LIMITS"] = os.environ["KEEP_GPU_LIMITS"] = str(box.folder / "limits.toml")


@pytest.fixture(autouse=True)
def _keep_our_environment(monkeypatch):
    monkeypatch.setenv("KEEP_GPU_LIMITS", "")


def events(box):
    path = box.folder / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_more_than_a_limit_is_exit_77_and_names_it(box):
    limit(box, 'max-duration = "2h"\nmax_gpus_per_user = 2\nidle-timeout = "1h"')
    for options, key in [
        (["start", "--for", "3h"], "max-duration"),
        (["--count", "3", "--wait"], "max-gpus-per-user"),
        (["run", "--gpus", "0-2", "true"], "max-gpus-per-user"),
        (["--idle-timeout", "2h"], "idle-timeout"),
    ]:
        assert f"{key} in {box.folder}/limits.toml" in box.run(*options, expect=77).err
    assert box.used() == [0] * 4


def test_a_hold_that_names_nothing_gets_what_is_allowed_and_no_extension_beyond(box):
    limit(box, 'max-duration = "2h"\nmax-gpus-per-user = 3')
    box.hold("--gpus", "3", "--name", "short", "--for", "1h")
    status = box.hold("--name", "most", "--gpus", "all").says("taking only 3 GPUs").status
    assert abs(parse_time(status["expires_at"]) - parse_time(status["held_since"]) - 7200) <= 1
    assert [gpu["index"] for gpu in status["gpus"]] == [0, 1, 3]
    box.run("extend", "most", "1m", expect=77)
    box.run("extend", "short", "1h")
    box.run("extend", "short", "1m", expect=77)


def test_a_limit_binds_the_extension_of_a_hold_that_does_not_know_it(box):
    box.hold("--name", "exp", "--for", "10m")
    limit(box, 'max-duration = "1h"')
    assert "max-duration" in box.run("extend", "exp", "5h", expect=77).err
    box.run("extend", "exp", "50m")


def test_a_waiter_waits_for_its_own_share_and_keeps_nothing_from_others(box, two_users):
    limit(box, f"max-gpus-per-user = 1\n[users.{BOB}]\nmax-gpus-per-user = 'none'")
    first = box.hold("--count", "1", user=ALICE)
    box.run("--count", "1", user=ALICE, expect=77)
    second = box.start("--count", "1", "--wait", "--settle", "0.1", user=ALICE).reaches("queued")
    box.hold("--count", "3", user=BOB)
    first.kill()
    second.reaches("holding")


def test_requests_at_the_same_moment_do_not_get_past_the_limit(box):
    limit(box, "max-gpus-per-user = 2")
    holds = [box.start("--gpus", gpu, "--wait", "--settle", "0.1") for gpu in range(4)]
    phases = ["holding", "holding", "queued", "queued"]
    steadily(lambda: sorted((each.status or {}).get("phase", "") for each in holds) == phases)


def test_no_limit_ends_a_job(box):
    limit(box, 'max-duration = "0.1s"\nidle-timeout = "0.1s"')
    job = box.start("run", "sh", "-c", "echo started; read line", stdin=subprocess.PIPE)
    job.says("started")
    # A job also outlives a hold whose time is up, but that hold is draining and has an end.
    steadily(lambda: (job.status["phase"], job.status["expires_at"]) == ("lent", None))
    job.popen.communicate(b"\n")
    assert job.code == 0


@inside
def test_limits_bind_python_too(box):
    limit(box, "max-gpus-per-user = 1")
    with pytest.raises(NotPermittedError):
        GlobalGPUController([0, 1]).keep()
    with GlobalGPUController() as held:
        assert len(held.status()) == 1


def test_a_further_file_can_only_tighten(box):
    (box.folder / "system.toml").write_text('max-duration = "2h"\nmax-gpus-per-user = 2')
    limit(box, 'max-duration = "none"\nmax-gpus-per-user = 1')
    program = """
import pathlib, keep_gpu.__main__, keep_gpu.machine.limits as limits
limits.SYSTEM_FILE = pathlib.Path("system.toml")
keep_gpu.__main__.main()"""
    for options, file in [(["--for", "3h"], "system.toml"), (["--count", "2"], "limits.toml")]:
        done = box.spawn(sys.executable, "-c", program, *options)
        assert (done.code, file in done.err) == (77, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-duration = 12", "ambiguous"),
        ("max-gpus = 2", "did you mean 'max-gpus-per-user'"),
        ("[users.somebody-else]\nidle-timeout = 'soon'", "users.somebody-else"),
        ("[users.first.last]\nmax-duration = '1h'", '[users."first.last"]'),
        ("users = 3", "[users.NAME]"),
        ("max-duration = 12h", "not valid TOML"),
    ],
)
def test_a_broken_file_is_an_error_that_names_it(box, text, words):
    limit(box, text)
    failed = box.run(expect=2).err
    assert ("limits.toml" in failed, words in failed) == (True, True)


@pytest.mark.parametrize("fault", [None, "host-pids", "no-processes"])
def test_an_idle_hold_is_warned_of_and_ended_but_not_while_it_is_used(box, fault):
    if fault:
        box.machine.fault(fault)
    job = box.job(1)
    hold = box.hold("--gpus", "0,1", "--idle-timeout", "3s", "--notify", "cat >> events")
    steadily(lambda: hold.alive, 3.5)
    job.kill()
    assert hold.code == 0
    assert "or until it is unused for 3 s" in hold.err
    until(lambda: {"idle", "ended"} <= {each["event"] for each in events(box)})
    assert [each["cause"] for each in events(box) if each["cause"]] == ["idle"]


@pytest.mark.box(gpus=1, torch=True)
@inside
def test_the_torch_engines_own_context_is_no_use_but_its_hosts_tensors_are(box):
    import torch

    limit(box, 'idle-timeout = "2s"')
    tensor = torch.empty(2**25, dtype=torch.uint8, device="cuda:0")
    with GlobalGPUController([0], engine="torch"):
        steadily(box.holds, 2.5)
        del tensor
        torch.cuda.empty_cache()
        until(lambda: not box.holds())


def test_another_users_work_is_no_use_of_ones_hold(box, two_users):
    box.job(0, duty=1, user=BOB)
    box.run("--gpus", "0", "--share", "--idle-timeout", "1s", user=ALICE)


def test_a_stops_reason_reaches_the_log_the_notification_and_the_history(box):
    box.run("start", "--name", "exp", "--notify", "cat >> events")
    box.run("stop", "exp", "--reason", "maintenance at 5\nsorry")
    until(lambda: any("maintenance at 5" in str(each["reason"]) for each in events(box)))
    assert r"maintenance at 5\nsorry" in box.run("logs", "exp").out
    assert "maintenance at 5" in box.run("history", "--json").json["history"][0]["reason"]
    assert "maintenance at 5" in box.run("history").out


def test_a_stops_reason_reaches_the_log_of_a_job_and_of_a_waiter(box):
    box.run("run", "--gpus", "0", "--detach", "--name", "job", "sleep", "170")
    box.run("start", "--gpus", "0", "--wait", "--name", "waiter")
    for name in ("waiter", "job"):
        box.run("stop", name, "--reason", "maintenance")
        until(lambda name=name: "maintenance" in box.run("logs", name).out)
        until(lambda name=name: "maintenance" in box.run("history", name).out)


def test_a_job_gets_the_longest_timeout_allowed_and_no_more(box):
    box.hold("--name", "exp", "--gpus", "0")
    limit(box, 'max-job-duration = "0.5s"')
    for how in (["--count", "1"], ["--hold", "exp"]):
        assert "max-job-duration" in box.run("run", *how, "sleep", "170", expect=124).err
        for detach in ([], ["--detach"]):
            refused = box.run("run", *how, *detach, "--timeout", "1h", "true", expect=77)
            assert "a timeout of 1 h is more than the limit of 0.5 s" in refused.err
    box.run("run", "--hold", "exp", "--detach", "--name", "hog", "sleep", "170")
    box.run("wait", "hog", expect=124)
    box.run("run", "--kill-after", "9h", "true", expect=77)
    limit(box, 'max-job-duration = "0.2s"')
    box.run("rerun", "hog")
    assert "timed out after 0." in box.run("wait", "hog", expect=124).err


def test_limits_shows_the_rules_and_warns_of_exceptions_for_nobody(box):
    assert "There are no limits" in box.run("limits").err
    limit(
        box,
        'max-duration = "12h"\nmax-gpus-per-user = 2\n[users.root]\nmax-duration = "none"\n'
        f'[users.{BOB}]\nmax-gpus-per-user = 4\n[users.rooot]\n[users."*"]\nidle-timeout = "1h"',
    )
    file = box.env["KEEP_GPU_LIMITS"]
    shown = box.run("limits", "--user", "root")
    assert [line.split(maxsplit=1)[1] for line in shown.out.splitlines()[1:]] == [
        f"none    {file}, [users.root]",
        f"2 GPUs  {file}",
        *["none"] * 3,
    ]
    assert "[users.rooot] applies to nobody: this machine has no such user; did you" in shown.err
    assert "[users.*] applies to nobody: patterns are not read" in shown.err
    assert box.run("limits", "--user", str(BOB), "--json").json["limits"] == {
        "max-duration": {"seconds": 43200, "file": file, "table": None},
        "max-gpus-per-user": {"gpus": 4, "file": file, "table": str(BOB)},
        "idle-timeout": None,
        "give-way": None,
        "max-job-duration": None,
    }
    assert "no user 'rooot'" in box.run("limits", "--user", "rooot", expect=2).err
    limit(box, "max-duraton = 1")
    assert "did you mean 'max-duration'" in box.run("limits", expect=2).err


def test_an_admin_gives_notice_that_the_owner_cannot_put_off(box, two_users):
    hold = box.hold("--name", "exp", "--for", "9h", "--notify", "cat >> events", user=ALICE)
    name = f"{hold.status['user']}/exp"
    box.run("stop", name, "--in", "30m", expect=77, user=BOB)
    box.run("stop", name, "--in", "30m", "--reason", "driver update")
    hold.says("stopped by root: driver update")
    (told,) = until(lambda: [each for each in events(box) if each["event"] == "expiring"])
    assert abs(parse_time(told["expires_at"]) - parse_time(told["time"]) - 1800) < 5
    assert told["message"].endswith("stopped by root: driver update")
    assert "will be stopped by root: driver update" in box.run("status").out
    assert "only root" in box.run("extend", "exp", "1h", expect=77, user=ALICE).err
    box.run("stop", "exp", "--in", "5h", expect=77, user=ALICE)
    box.run("run", "--hold", "exp", "true", user=ALICE)

    box.run("stop", name, "--in", "0.1s", "--reason", "now")
    assert hold.code == 0
    (record,) = box.run("history", "exp", "--json", user=ALICE).json["history"]
    assert (record["outcome"], record["reason"]) == ("stopped", "stopped by root: now")


def test_notice_of_a_later_stop_takes_no_time_away_and_one_refusal_spares_no_other(box):
    first = box.hold("--name", "a", "--gpus", "0")
    box.run("run", "--hold", "a", "--detach", "sleep", "170")
    box.run("stop", "a")
    short = box.hold("--name", "b", "--gpus", "1", "--for", "10m")
    done = box.run("stop", "--all", "--in", "5h", "--json", expect=75)
    assert ([each["name"] for each in done.json["scheduled"]], first.alive) == (["b"], True)
    assert short.says("in 5 h, b will be stopped by").status["due_stop"] is None
    box.run("extend", "b", "1h")
    box.run("extend", "b", "5h", expect=77)
