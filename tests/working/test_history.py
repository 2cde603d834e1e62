"""What is stored of holds and jobs, and how it reads later."""

import json
import os
import re
import signal
import socket
import time

import pytest

from keep_gpu.units import format_time
from tests.support import KEEP_GPU, until
from tests.terminal import Terminal
from tests.working.trials import finish

# As the first release with a history wrote it. It must open for ever.
VERSION_1 = {
    "version": 1,
    "process": "7c1f0c0e-5f0b-4a53-9a3c-0d6f3c5b1e42/4711/81234",
    "name": "lr3",
    "kind": "job",
    "command": "python train.py 3",
    "note": "wide net",
    "host": "node7",
    "queued_at": "2026-12-24T22:00:00Z",
    "started_at": "2026-12-24T23:00:00Z",
    "ended_at": "2026-12-24T23:30:00Z",
    "outcome": "oom",
    "reason": "GPU 1 ran out of memory",
    "exit_code": 1,
    "log": None,
    "gpus": {"1": {"uuid": "GPU-a1", "peak_bytes": 2**36, "shortfall_bytes": 2**31}},
    "report": {"version": 1, "outcome": "oom", "exit_code": 1, "runtime_seconds": 1800.0},
    "simulated": False,
    "pid": 4711,
}
pytestmark = pytest.mark.box(gpus=0)


def store(box, days_ago=0, **changes):
    record = VERSION_1 | changes
    folder = box.folder / "keep-gpu/history"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{time.time_ns() - days_ago * 86400 * 10**9:020d}-abcdef-{record['name']}.json"
    path.write_text(json.dumps(record))
    return path


def history(box, *arguments):
    return box.run("history", "--json", *arguments).json["history"]


def job(box, *arguments, **options):
    return box.run("run", "--simulate", "1", *arguments, **options)


def test_a_stored_record_opens_whole(box):
    store(box)
    (record,) = history(box)
    for key, value in VERSION_1.items():
        if key == "gpus":
            assert value["1"].items() <= record[key]["1"].items()
        elif key == "report":
            assert value.items() <= record[key].items()
        elif key not in ("version", "process"):
            assert record[key] == value
    assert "30 min  64 GiB  out of memory, 2 GiB short" in box.run("history").out
    box.run("wait", "lr3", expect=1)


def test_a_hold_is_recorded_with_how_it_ended_and_has_a_log(box):
    box.run("start", "--simulate", "2", "--count", "2", "--name", "exp", "--note", "why")
    following = box.start("logs", "-f", "exp")
    box.run("stop", "exp")
    (record,) = history(box, "exp", "--since", "1h")
    assert (record["kind"], record["outcome"], record["note"]) == ("hold", "stopped", "why")
    assert record["queued_at"] <= record["started_at"] <= record["ended_at"]
    assert (list(record["gpus"]), record["host"]) == (["0", "1"], socket.gethostname())
    assert (following.code, "exp holds" in following.out) == (0, True)
    box.run("wait", "exp")


def test_a_hold_that_never_got_its_gpus_is_exit_75_now_and_later(box):
    box.hold("--simulate", "1")
    box.run("start", "--simulate", "1", "--wait", "--name", "late")
    waiting = box.start("wait", "late")
    box.run("stop", "late")
    assert (waiting.code, box.start("wait", "late").code) == (75, 75)
    assert "no hold or job" in box.run("wait", "never", expect=2).err


def test_a_name_used_again_overwrites_nothing(box):
    for word in ("one", "two"):
        job(box, "--detach", "--name", "same", "echo", word)
        box.run("wait", "same")
    assert [open(each["log"]).readline() for each in history(box)] == ["two\n", "one\n"]  # noqa: SIM115
    assert box.run("logs", "same").out.startswith("two\n")
    job(box, "--name", "same", "true")
    assert "foreground" in box.run("logs", "same", expect=2).err


def test_a_killed_run_or_a_reboot_reads_as_lost_and_another_machines_run_does_not(box):
    unended = {"outcome": "running", "ended_at": None, "report": None}
    store(box, name="before-reboot", host=socket.gethostname(), pid=os.getpid(), **unended)
    store(box, name="elsewhere", **unended)
    hold = box.hold("--simulate", "1", "--name", "killed")
    until(lambda: history(box)[0]["outcome"] == "running" and len(history(box)) == 3)
    assert hold.send(signal.SIGKILL).code
    assert [each["outcome"] for each in history(box)] == ["lost", "running", "lost"]


@pytest.mark.parametrize(
    "damage", ["", "{", "[]", '{"name": 1}', "[" * 10**5, "\0\0\0"], ids=range(6)
)
def test_a_damaged_file_is_skipped_with_a_warning(box, damage):
    store(box)
    damaged = store(box, name="damaged")
    damaged.write_text(damage)
    done = box.run("history", "--json")
    assert ([each["name"] for each in done.json["history"]], str(damaged) in done.err) == (
        ["lr3"],
        True,
    )


def test_a_history_that_cannot_be_written_never_fails_a_job(box):
    done = job(box, "echo", "ran", env={"XDG_STATE_HOME": "/proc/nowhere"})
    assert (done.out, done.err.count("missing from the history")) == ("ran\n", 1)


def test_a_log_that_had_no_room_says_how_much_is_missing(box):
    room, written = 200_000, 1_000_000  # what is still in the pipe must not fill it again
    script = f"head -c {written} /dev/zero; touch full; until [ -e go ]; do sleep 0.02; done; echo"
    argv = [*KEEP_GPU, "run", "--simulate", "1", "--detach", "--name", "j", "sh", "-c", script]
    assert box.spawn("prlimit", f"--fsize={room}", *argv).code == 0
    until((box.folder / "full").exists)
    (log,) = box.folder.glob("keep-gpu/logs/*")
    kept = log.read_bytes().count(0)
    os.truncate(log, 0)
    finish(box, "go")
    box.run("wait", "j")
    text = box.run("logs", "j").out
    gaps = re.findall(r"(\d+) bytes are missing here", text)
    assert kept + text.count("\0") + sum(map(int, gaps)) == written
    assert "missing from its log: File too large" in history(box)[0]["reason"]


def test_an_unexpected_error_at_a_jobs_turn_is_recorded_as_its_failure(box):
    (box.folder / "sitecustomize.py").write_text("""
import sys
def fail(event, arguments):
    if event == "subprocess.Popen" and "doomed" in arguments[1]:
        raise RuntimeError("nobody foresaw this")
sys.addaudithook(fail)
""")
    box.env["PYTHONPATH"] = f"{box.folder}:{box.env.get('PYTHONPATH', '')}"
    hold = box.hold("--simulate", "1")
    job(box, "--detach", "--name", "j", "echo", "doomed")
    hold.kill()
    assert "nobody foresaw this" in box.run("wait", "j", expect=1).err
    assert history(box, "j")[0]["outcome"] == "failed"


def test_only_clean_removes_records_and_logs_but_old_environments_go_unasked(box):
    long_ago = dict.fromkeys(["queued_at", "started_at", "ended_at"], "2020-01-01T00:00:00Z")
    old = store(box, days_ago=900, name="old", **long_ago)
    store(box, days_ago=899, name="long", ended_at=format_time(time.time() - 5 * 86400))
    store(box, days_ago=898, name="elsewhere", **long_ago | {"outcome": "running"})
    log, environment = (box.folder / f"keep-gpu/{each}" for each in ("logs", "environments"))
    log, environment = log / f"{old.stem}.log", environment / old.name
    for path in (log, environment):
        path.parent.mkdir()
        path.touch()
    for name in "ab":
        job(box, "--name", name, "true")
    assert (len(history(box)), log.exists(), environment.exists()) == (5, True, False)
    assert "old" in box.run("clean", "--older-than", "90d", "--dry-run").out
    assert len(history(box)) == 5
    assert "Removed 1 record" in box.run("clean", "--older-than", "90d").err
    assert [each["name"] for each in history(box)] == ["b", "a", "elsewhere", "long"]
    assert not log.exists()
    assert [each["name"] for each in history(box, "--since", "2d")] == ["b", "a", "elsewhere"]


def test_a_failed_job_never_has_its_older_namesakes_code(box):
    ahead = store(box, -1, name="lr", outcome="completed", exit_code=0, host=socket.gethostname())
    (box.folder / "keep-gpu/latest-id").symlink_to(ahead.stem)
    job(box, "--name", "lr", "sh", "-c", "exit 3", expect=3)  # the clock has been set back a day
    box.run("wait", "lr", expect=3)
    (latest := max(box.folder.glob("keep-gpu/history/*"))).write_text('{"name": ')
    assert str(latest) in box.run("wait", "lr", expect=1).err


def test_a_record_has_the_whole_command_its_folder_and_the_error(box):
    script = "echo 'ValueError: loss is NaN' >&2; echo >&2; exit 1 #" + "x" * 2000
    job(box, "--name", "long", "sh", "-c", script, expect=1)
    (record,) = history(box, "--failed")
    assert (record["argv"], record["folder"]) == (["sh", "-c", script], str(box.folder))
    assert (record["command"][-3:], record["error"]) == ("...", "ValueError: loss is NaN")
    assert "failed: ValueError: loss is NaN" in box.run("history", env={"COLUMNS": "80"}).out
    assert "ValueError: loss is NaN" in box.run("status", "long").out


def test_a_job_is_this_machines_under_any_host_name_and_alive_from_any_pid_namespace(box):
    run = box.start("run", "--simulate", "1", "--name", "j", "sh", "-c", "echo up; exec sleep 170")
    run.says("up")
    (path,) = until(
        lambda: [
            each
            for each in box.folder.glob("keep-gpu/history/*.json")
            if '"running"' in each.read_text()
        ]
    )
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"pid": 1, "pid_namespace": "pid:[1]"}))
    assert history(box)[0]["outcome"] == "running"
    path.write_text(json.dumps(stored | {"host": "its-former-name"}))
    run.kill()
    until(lambda: history(box)[0]["outcome"] == "lost")


def test_the_table_takes_patterns_and_a_number_and_fits_a_screen(box):
    for number in range(40):
        store(box, name=f"lr{number}", outcome="oom" if number % 2 else "completed")
    store(box, name="other")
    assert [each["name"] for each in history(box, "lr*", "--failed", "-n", "2")] == ["lr39", "lr37"]
    assert len(box.run("history").out.splitlines()) == 42
    Terminal(box, *KEEP_GPU, "history").shows("PEAK").shows("There are more")


def test_a_narrow_history_tells_trials_apart_and_ends_with_a_tally(box):
    for rate, code in [("0.1", "0"), ("0.2", "0"), ("0.3", "1")]:
        trial = [
            "sh",
            "-c",
            "exit $3",
            "--data=/a/long/path/to/the/data",
            f"--config=configs/experiments/{rate}.yaml",
            "-x",
            code,
        ]
        box.run("run", "--simulate", "1", "--", *trial, expect=int(code))
    shown = box.run("history", env={"COLUMNS": "80"})
    assert [" ".join(line.split()[-2:]) for line in shown.out.splitlines()[1:]] == [
        "0.3.yaml 1",
        "0.2.yaml 0",
        "0.1.yaml 0",
    ]
    assert "2 completed, 1 failed" in shown.err
