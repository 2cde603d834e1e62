"""A waiting job is a record, which outlives the processes that look after it."""

import json
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections import Counter

import pytest

import keep_gpu
from tests.support import ALICE, BOB, KEEP_GPU, steadily, until
from tests.working.trials import (
    TRIAL,
    detached,
    finish,
    history,
    kill,
    outcomes,
    processes,
    reboot,
    started,
    submit,
    submit_many,
)

pytestmark = pytest.mark.box(gpus=1)

ON_EXP = ("--hold", "exp")
SLOW_DISK = """
import pathlib, time
replace, stall = pathlib.Path.replace, pathlib.Path("{folder}/stall")

def replace_slowly(source, target):
    replace(source, target)
    while pathlib.Path(target).match("history/*-slow.json") and stall.exists():
        stall.with_name("stalled").touch()
        time.sleep(0.01)

pathlib.Path.replace = replace_slowly
"""
SKIPS_HOLDS = """
import builtins, io, sys
real_open = open

def open_without_holds(path, *arguments, **options):
    file = real_open(path, *arguments, **options)
    if path != "/proc/net/unix" or sys.argv[-1] != "dispatcher":
        return file
    with file:
        return io.BytesIO(b"".join(line for line in file if b"/hold/" not in line))

builtins.open = open_without_holds
"""


@pytest.fixture
def busy_hold(box):
    """`exp`, whose GPU the job `first` has until the test finishes it."""
    hold = box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    return hold


def test_waiting_jobs_have_no_processes_and_nothing_is_left_after_them(box, busy_hold):
    names = [f"t{number}" for number in range(50)]
    submit_many(box, "true", names)
    assert [name for name in names if detached(box, name)] == ["t0"]
    listed = box.holds()
    assert [listed[name]["queue_position"] for name in names] == list(range(1, 51))
    busy_hold.until(lambda status: status["waiting_jobs"] == 50)

    box.run("stop", "t?", "t[1-3]?", "t4[0-7]")
    finish(box, "first")
    box.run("wait", "t48", "t49")
    assert Counter(outcomes(box, "t*").values()) == {"cancelled": 48, "completed": 2}
    until(lambda: not detached(box, "dispatcher"))
    assert not list(box.folder.glob("keep-gpu/spool/*"))


def test_a_waiting_job_keeps_its_umask_and_a_private_environment_until_it_completes(box, busy_hold):
    script = 'umask; printf "%s|" "$WORD" "$0"'
    arguments = ["run", "--detach", *ON_EXP, "--name", "j", "sh", "-c", script, "\udcff" * 1500]
    box.run(*arguments, env={"WORD": "secret\nword"}, umask=0o027)
    files = [path for path in box.folder.glob("keep-gpu/**/*") if path.is_file()]
    (kept,) = [path for path in files if b"secret" in path.read_bytes()]
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert "secret" not in box.run("status", "--json").out + box.run("history", "--json").out
    finish(box, "first")
    box.run("wait", "j")
    assert "0027\nsecret\nword|" + "\ufffd" * 1500 + "|" in box.run("logs", "j").out
    until(lambda: not kept.exists())


def test_a_job_that_cannot_be_stored_is_refused(box):
    (box.folder / "keep-gpu").mkdir()
    (box.folder / "keep-gpu/environments").touch()
    assert "cannot store the job in" in submit(box, "j", expect=2).err
    assert (box.holds(), history(box)) == ({}, {})


def test_a_job_starts_in_the_folder_that_has_the_name_at_its_turn(box, busy_hold):
    for name in ("replaced", "deleted"):
        (folder := box.folder / name).mkdir()
        argv = [*KEEP_GPU, "run", "--detach", *ON_EXP, "--name", name, "touch", "made"]
        assert box.spawn("env", "-C", folder, *argv).code == 0
        folder.rmdir()
    (box.folder / "replaced").mkdir()
    finish(box, "first")
    box.run("wait", "replaced")
    assert (box.folder / "replaced/made").exists()
    assert str(box.folder / "deleted") in box.run("wait", "deleted", expect=1).err


def test_a_script_without_an_interpreter_line_runs(box):
    (script := box.folder / "plain.sh").write_text('echo "ran with $1"\n')
    script.chmod(0o755)
    box.run("run", "--detach", "--name", "plain", "./plain.sh", "a b")
    assert "ran with a b" in box.run("logs", "-f", "plain").out


def test_input_that_a_job_will_not_get_is_warned_of_and_left_unread(box, busy_hold):
    def shell(script):
        return box.spawn("bash", "-c", script, "bash", *KEEP_GPU, "run", "--detach", *ON_EXP)

    loop = shell('printf "a\\nb\\n" | while read name; do "$@" --name $name true; done')
    assert (loop.code, loop.out, "no standard input" in loop.err) == (0, "a\nb\n", True)
    substituted = shell('"$@" cat <(echo hi)')
    assert (substituted.code, "cannot read /dev/fd/" in substituted.err) == (0, True)
    assert "warning" not in submit(box, "quiet", *ON_EXP, stdin=subprocess.PIPE).err


def test_python_submits_waits_and_stops(box, busy_hold):
    program = """
import pathlib, keep_gpu
job = keep_gpu.submit(["sh", "-c", "exit 3"], hold="exp", name="j", note="mine", timeout="1h")
other = keep_gpu.submit([pathlib.Path("true")], hold="exp")
for wrong in ({"count": 0}, {"duration": "1h"}, {"name": "j"}, {"timeout": "soon"}):
    try:
        keep_gpu.submit(["true"], hold="exp", **wrong)
    except keep_gpu.SettingsError as error:
        print(str(error).split()[0])
other.stop()
pathlib.Path("first").write_text("true")
print(job.wait().exit_code, job.wait().note, other.wait().outcome)
"""
    done = box.spawn(sys.executable, "-c", program)
    assert done.code == 0, done.err
    assert done.out.splitlines()[-1] == "3 mine cancelled"
    assert [line.rstrip(":") for line in done.out.splitlines()[:2]] == ["count", "duration"]
    assert len(done.out.splitlines()) == 5


@pytest.mark.parametrize("back_by", ["a job's end", "a command"])
def test_a_killed_dispatcher_costs_no_job(box, busy_hold, back_by):
    submit_many(box, "echo $0 >> order", "abc")
    kill(detached(box, "dispatcher") + detached(box, "a"))
    until(lambda: not detached(box, "dispatcher"))
    if back_by == "a command":
        assert list(box.holds())[-3:] == list("abc")
    finish(box, "first")
    until(lambda: started(box) == ["first", *"abc"])


def test_an_upgrade_in_place_costs_no_job(box):
    def install():
        shutil.copytree(keep_gpu.__path__[0], site / "keep_gpu")

    site = box.folder / "site"
    install()
    box.env["PYTHONPATH"] = f"{site}:{box.env['PYTHONPATH']}"
    box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    submit_many(box, "echo $0 >> order", "abc")
    (site / "keep_gpu").rename(site / "former")
    (site / "keep_gpu").mkdir()
    (site / "keep_gpu/__init__.py").write_text("raise ImportError('half installed')")
    finish(box, "first")
    until(lambda: any("half" in log.read_text() for log in box.folder.glob("keep-gpu/logs/*")))
    shutil.rmtree(site / "keep_gpu")
    install()
    box.run("wait", "a", "b", "c")
    assert started(box) == ["first", *"abc"]


def test_after_a_reboot_nothing_starts_by_itself_and_one_command_resumes(box, busy_hold):
    submit_many(box, "echo $0 >> order", "ab")
    until(lambda: started(box))
    reboot(box)
    assert (box.holds(), outcomes(box)) == ({}, dict.fromkeys(["first", "a", "b"], "lost"))
    steadily(lambda: not processes(box), 0.3)
    finish(box, "first")
    box.run("rerun", "--unfinished")
    box.run("wait", "first", "a", "b")
    assert started(box) == ["first", "first", "a", "b"]


def test_a_waiting_job_gives_up_at_its_own_timeout(box, busy_hold):
    submit(box, "patient", *ON_EXP)
    submit(box, "hasty", *ON_EXP, "--wait-timeout", "0.5")
    assert "gave up" in box.run("wait", "hasty", expect=75).err
    assert "not run" in box.run("history", "hasty").out
    assert outcomes(box)["patient"] == "queued"
    assert "gave up" in submit(box, "at-once", "--wait-timeout", "0.01", expect=75).err


def in_every_python(box, code):
    (site := box.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(code)
    box.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), box.env.get("PYTHONPATH")]))


@pytest.fixture
def slow_disk(box):
    """Once `stall` exists, whoever has written a job's record waits there until it is gone."""
    in_every_python(box, SLOW_DISK.format(folder=box.folder))
    return box.folder / "stall"


def test_a_job_on_its_way_to_the_machine_is_listed_and_outlives_the_dispatcher(box, slow_disk):
    box.hold("--name", "exp")
    submit(box, "first", *ON_EXP)
    submit(box, "slow", *ON_EXP, "--requeue", script="true")
    slow_disk.touch()
    box.run("stop", "exp")
    until((box.folder / "stalled").exists)
    assert "slow" in box.holds()
    kill(detached(box, "dispatcher"))
    slow_disk.unlink()
    finish(box, "first")
    box.run("wait", "slow")


def test_of_two_submissions_of_one_name_one_is_refused(box, slow_disk, busy_hold):
    slow_disk.touch()
    arguments = ["run", "--detach", *ON_EXP, "--name", "slow", "true"]
    earlier = box.start(*arguments)
    until((box.folder / "stalled").exists)
    later = box.start(*arguments)
    steadily(lambda: len(list(box.folder.glob("keep-gpu/history/*-slow.json"))) == 1)
    slow_disk.unlink()
    assert (earlier.code, later.code, "already have" in later.err) == (0, 2, True)


def test_a_submission_that_is_cut_short_while_it_is_stored_leaves_nothing(box, slow_disk):
    slow_disk.touch()
    submitting = box.start("run", "--detach", "--name", "slow", "true")
    until((box.folder / "stalled").exists)
    assert submitting.send(signal.SIGTERM).code == 143
    assert not list(box.folder.glob("keep-gpu/*/*-slow*"))


def test_a_line_outlives_a_listing_of_sockets_that_skips_its_hold(box, busy_hold):
    submit(box, "a", *ON_EXP)
    submit(box, "b", *ON_EXP)
    in_every_python(box, SKIPS_HOLDS)
    kill(detached(box, "dispatcher") + detached(box, "a"))
    submit(box, "c", *ON_EXP)
    assert [outcomes(box)[name] for name in "abc"] == ["queued"] * 3


def test_a_relative_state_folder_is_refused(box):
    assert "absolute path" in submit(box, "j", env={"XDG_STATE_HOME": "state"}, expect=2).err


def test_the_jobs_behind_a_stopped_job_are_not_said_to_be_left(box, busy_hold):
    for name in "abc":
        submit(box, name)
    until(lambda: box.holds()["a"]["waiting_jobs"] == 2)
    stopped = box.run("stop", "a")
    assert "leaves" not in stopped.out + stopped.err


def test_a_hold_whose_environment_is_too_large_for_its_jobs_says_so(box):
    large = {f"LARGE_{number}": "x" * 50_000 for number in range(3)}
    box.hold("--name", "exp", "--notify", "true", env=large)
    assert "--notify" in submit(box, "j", *ON_EXP, expect=2).err


def test_past_the_most_waiting_jobs_a_submission_is_refused(box, busy_hold):
    submit_many(box, "true", "ab")
    (path,) = box.folder.glob("keep-gpu/spool/*.waiting.*-b")
    kill(detached(box, "dispatcher"))
    scope, _, first_id = path.name.split(".")
    for number in range(9998):
        job_id = f"{int(first_id[:20]) + 1 + number:020d}-abcdef-t{number}"
        os.link(path, path.with_name(f"{scope}.waiting.{job_id}"))
    assert "10,000 jobs waiting" in submit(box, "late", *ON_EXP, expect=75).err


def test_another_user_sees_a_sweep_as_one_line_and_cannot_touch_it(box, two_users):
    box.hold("--name", "exp", user=ALICE)
    for name in ("first", "t1", "t2", "t3"):
        submit(box, name, *ON_EXP, script="sleep 170", user=ALICE)
    screen = box.run("status", user=BOB).out
    assert ("exp: 3 jobs" in screen, "t2" in screen) == (True, False)
    assert "t2" in box.run("status", user=ALICE).out
    assert box.holds(user=ALICE)["t3"]["queue_position"] == 3
    assert box.holds(user=BOB).keys() == {"exp", "first", "t1"}
    assert "only its owner" in box.run("stop", "t1", user=BOB, expect=77).err
    box.run("stop", "t1")
    until(lambda: "t2" in box.holds())


def test_another_user_sees_how_many_jobs_wait_for_the_machine(box, two_users):
    for name in ("first", "t1", "t2", "t3"):
        submit(box, name, script="sleep 170", user=ALICE)
    assert f"and 2 more jobs ({ALICE})" in box.run("status", user=BOB).out
    assert "more job" not in box.run("status", user=ALICE).out


def test_root_with_a_users_state_folder_runs_none_of_their_jobs(box, two_users):
    box.hold("--name", "exp", user=ALICE)
    submit(box, "failed", *ON_EXP, script="false", user=ALICE)
    box.run("wait", "failed", user=ALICE, expect=1)
    for name in ("first", "a"):
        submit(box, name, *ON_EXP, script="sleep 170", user=ALICE)
    hers = {"XDG_STATE_HOME": str(box.folder / str(ALICE))}
    assert box.run("rerun", "--failed", "--json", env=hers).json["jobs"] == []
    assert len(detached(box, "dispatcher")) == 1


@pytest.mark.box(gpus=0)
def test_a_containers_jobs_are_alive_from_outside_until_it_ends(box, two_users):
    script = 'for name in a b c; do "$@" --name $name sleep 170; done; echo up; sleep 170'
    container = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    argv = [*KEEP_GPU, "run", "--simulate", "1", "--detach"]
    inside = box.spawn(*container, "sh", "-c", script, "sh", *argv).says("up\n")
    until(lambda: outcomes(box) == {"a": "running", "b": "queued", "c": "queued"})
    inside.kill()
    until(lambda: outcomes(box) == dict.fromkeys("abc", "lost"))
    assert len(box.run("rerun", "--unfinished", "--json").json["jobs"]) == 3


def test_each_job_has_its_own_nice_value_and_limits(box, busy_hold):
    script = "echo is $(nice) $(ulimit -Sn)"
    argv = [*KEEP_GPU, "run", "--detach", *ON_EXP, "--name", "modest", "sh", "-c", script]
    assert box.spawn("nice", "-n", "7", "prlimit", "--nofile=200:", *argv).code == 0
    submit(box, "plain", *ON_EXP, script=script)
    finish(box, "first")
    modest, limit = f"is {os.nice(0) + 7} 200", resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert modest in box.run("logs", "-f", "modest").out.splitlines()
    assert f"is {os.nice(0)} {limit}" in box.run("logs", "-f", "plain").out.splitlines()
    box.run("rerun", "modest")
    assert modest in box.run("logs", "-f", "modest").out.splitlines()


def test_a_job_that_is_not_run_leaves_its_report_and_its_reason(box, busy_hold):
    for name in "ab":
        submit(box, name, *ON_EXP, "--report", f"{name}.json")
    box.run("stop", "gone", "b", expect=2)
    box.run("stop", "exp")
    box.run("wait", "a", expect=75)
    reports = [json.loads((box.folder / f"{name}.json").read_text()) for name in "ab"]
    assert [each["exit_code"] for each in reports] == [75, 143]
    assert "its hold exp was stopped by" in box.run("logs", "a").out


def test_a_hold_that_missed_the_end_of_its_queue_hears_of_it_later(box, busy_hold):
    submit_many(box, "true", "ab")
    busy_hold.until(lambda status: status["waiting_jobs"] == 2)
    box.run("stop", "exp", "--when-done")
    busy_hold.send(signal.SIGSTOP)
    stopping = box.start("stop", "b", "a")
    until(lambda: set(outcomes(box, "[ab]").values()) == {"cancelled"})
    busy_hold.send(signal.SIGCONT)
    finish(box, "first")
    assert (stopping.code, busy_hold.code) == (0, 0)


@pytest.mark.long
@pytest.mark.box(gpus=2)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_whatever_is_killed_no_trial_is_lost_and_none_runs_twice_unasked(box, seed):
    def start_hold():
        if "exp" not in box.holds():
            box.start("start", "--name", "exp", "--wait", "--settle", "0.1").popen.wait()

    def victims(kind):
        if kind == "everything":
            return list(processes(box))
        return [
            pid for name in (names if kind == "runners" else [kind]) for pid in detached(box, name)
        ]

    rng, names, asked = random.Random(seed), [], Counter()
    for kind in rng.sample(["dispatcher", "runners", "exp", "everything"] * 2, 8):
        start_hold()
        fresh = [f"t{len(names) + number}" for number in range(4)]
        for name in fresh[:-1]:
            finish(box, name, f"sleep {rng.uniform(0, 0.4):.2f}")
        submit_many(box, TRIAL, fresh)
        names += fresh
        asked.update(fresh)
        time.sleep(rng.uniform(0, 0.4))  # a random moment, and no condition
        kill(victims(kind))
        finish(box, fresh[-1])  # only now, so that every kill meets an unfinished trial
        start_hold()
        again = box.start("rerun", "--unfinished", "--count", "1", "--json")
        again.popen.wait()
        asked.update(job["name"] for job in again.json["jobs"])

    def all_completed():
        box.start("wait", "t*").popen.wait()
        asked.update(job["name"] for job in box.run("rerun", "--unfinished", "--json").json["jobs"])
        return outcomes(box) == dict.fromkeys(names, "completed")

    until(all_completed, what=lambda: box.run("history").out)
    assert asked.total() > len(names), "no kill has hit anything"
    assert (set(started(box)), Counter(started(box)) - asked) == (set(names), {})
