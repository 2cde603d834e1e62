"""A job that has been accepted runs, as it was submitted, and its result reads true."""

import os
import resource
import subprocess
import sys

import pytest

import keep_gpu
from tests.inside import inside
from tests.support import ALICE, BOB, GIB, KEEP_GPU, steadily, until
from tests.working.trials import detached, finish, history, kill, outcomes, started, submit

pytestmark = pytest.mark.box(gpus=2)

ON_EXP = ("--hold", "exp")
# While the file exists, keep-gpu's processes meet that trouble.
TROUBLE = """
import errno, os, sys, threading
trouble = "{folder}/trouble"

def is_on(kind):
    return os.path.lexists(trouble) and os.readlink(trouble) == kind

def audit(event, arguments):
    if event == "subprocess.Popen" and is_on("processes"):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
    if event == "subprocess.Popen" and is_on("exec") and "order" in str(arguments[1]):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
    if event == "socket.bind" and "/hold/" in str(arguments[1]) and is_on("descriptors"):
        raise OSError(errno.EMFILE, "Too many open files")
    if event in ("open", "os.scandir", "os.listdir", "os.rename") and is_on("home"):
        if "/keep-gpu/" in str(arguments[0]):
            raise OSError(errno.ESTALE, "Stale file handle")

sys.addaudithook(audit)
"""


def busy_hold(box, *options, **how):
    hold = box.hold("--name", "exp", "--gpus", "0", *options, **how)
    submit(box, "first", *ON_EXP, **how)
    return hold


@pytest.mark.parametrize("end", ["expires", "loses its GPU"])
def test_waiting_jobs_move_to_the_machine_with_their_need_unless_they_opt_out(box, end):
    busy_hold(box)
    submit(box, "moves", *ON_EXP, "--need", "20GiB")
    submit(box, "stays", *ON_EXP, "--no-requeue")
    front = box.start("run", *ON_EXP, "--wait", "--need", "20GiB", "true").reaches("queued")
    {
        "expires": lambda: box.run("extend", "exp", "1ms"),
        "loses its GPU": lambda: box.machine.fault("lost", 0),
    }[end]()
    until(lambda: "moves" in started(box))
    assert box.holds()["moves"]["need_bytes"] == 20 * GIB
    assert "was not run: its hold exp" in box.run("wait", "stays", expect=75).err
    assert front.code == 0


def test_a_job_moves_if_its_hold_has_lost_one_of_the_gpus_that_it_needs(make_box):
    box = make_box(4)
    box.hold("--name", "exp", "--gpus", "2,3")
    submit(box, "first", *ON_EXP, "--count", "1")
    submit(box, "both", *ON_EXP)
    box.machine.fault("lost", 3)
    until(lambda: "both" in started(box))
    assert [gpu["index"] for gpu in box.holds()["both"]["gpus"]] == [0, 1]


def test_a_hold_whose_time_is_up_can_be_extended_while_its_job_runs_but_not_after_a_stop(box):
    hold = box.hold("--name", "exp")
    submit(box, "first", *ON_EXP, "--count", "1")
    box.run("extend", "exp", "1ms")
    hold.reaches("draining")
    box.run("extend", "exp", "1h")
    finish(box, "first")
    hold.reaches("holding").until(lambda status: len(status["gpus"]) == 1)
    submit(box, "second", *ON_EXP)
    box.run("extend", "exp", "1ms")
    box.run("stop", "exp")
    box.run("extend", "exp", "1h", expect=75)


@pytest.mark.parametrize("kind", ["processes", "exec", "descriptors", "home", "limits"])
def test_a_passing_trouble_only_delays_a_job(box, kind):
    (box.folder / "sitecustomize.py").write_text(TROUBLE.format(folder=box.folder))
    (limits := box.folder / "limits.toml").touch()
    box.env |= {
        "PYTHONPATH": f"{box.folder}:{box.env['PYTHONPATH']}",
        "KEEP_GPU_LIMITS": str(limits),
    }
    busy_hold(box)
    for name in "ab":
        submit(box, name, *ON_EXP, script="echo $0 >> order")
    (box.folder / "trouble").symlink_to(kind)
    limits.write_text("max-duraton = '1h'" * (kind == "limits"))
    if kind != "exec":
        kill(detached(box, "a"))
    finish(box, "first")
    steadily(lambda: started(box) == ["first"], 3)
    (box.folder / "trouble").unlink()
    limits.write_text("")
    box.run("wait", "a", "b")
    assert started(box) == ["first", "a", "b"]


@pytest.fixture
def small_disk(box):
    (disk := box.folder / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("optional: only root can mount a small disk")
    box.env["XDG_STATE_HOME"] = str(disk)
    yield disk
    box.close()
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_on_a_full_disk_an_ending_is_written_once_there_is_room(box, small_disk):
    hold = busy_hold(box)
    for name in ("cancelled", "later"):
        submit(box, name, *ON_EXP)
    until(lambda: outcomes(box)["first"] == "running")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(2**21))
    box.run("stop", "cancelled")
    finish(box, "first")
    hold.reaches("holding")
    steadily(lambda: "lost" not in outcomes(box).values(), 2)
    (small_disk / "ballast").unlink()
    finish(box, "later")
    box.run("wait", "first", "later")
    assert outcomes(box) == {"first": "completed", "cancelled": "cancelled", "later": "completed"}


def test_each_job_has_the_groups_and_limits_of_its_own_login(box, two_users):
    def login(group, files):
        def become():
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
            os.setgroups([group])
            os.setgid(ALICE)
            os.setuid(ALICE)

        return {"preexec_fn": become, "env": {"XDG_STATE_HOME": str(box.folder / str(ALICE))}}

    busy_hold(box, **login(7001, 500))
    script = "echo $0 $(id -G) $(ulimit -n) >> seen"
    for name, group, files in [
        ("a", 7001, 500),
        ("b", 7002, 900),
        ("c", 7001, 500),
        ("d", 7002, 900),
    ]:
        submit(box, name, *ON_EXP, script=script, **login(group, files))
    assert box.holds()["exp"]["waiting_jobs"] == 4
    box.run("stop", "exp", "--when-done", user=ALICE)
    finish(box, "first")
    box.run("wait", "d", user=ALICE)
    assert (box.folder / "seen").read_text().replace(f" {ALICE}", "").splitlines() == [
        "a 7001 500",
        "b 7002 900",
        "c 7001 500",
        "d 7002 900",
    ]
    until(lambda: not (box.holds() or detached(box, "deputy") or detached(box, "dispatcher")))


def test_a_dispatcher_that_has_lost_the_home_gives_way_to_a_later_login(box, two_users):
    (home := box.folder / "home").mkdir(0o770)

    def login(group):
        argv = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", f"--groups={group}", *KEEP_GPU]
        return lambda *words: box.spawn(*argv, *words, env={"XDG_STATE_HOME": str(home)})

    def open_to(group):
        os.chown(home, 0, group)
        home.chmod(0o770)

    open_to(7001)
    login(7001)("--name", "exp").reaches("holding")
    for name in ("first", "old"):
        script = "until [ -e go ]; do sleep 0.02; done; echo $0 >> order"
        assert (
            login(7001)("run", "--detach", *ON_EXP, "--name", name, "sh", "-c", script, name).code
            == 0
        )
    open_to(7002)
    assert login(7002)("run", "--detach", *ON_EXP, "sh", "-c", "echo new >> order").code == 0
    (box.folder / "go").touch()
    until(lambda: started(box) == ["first", "old", "new"])


def test_one_state_folder_has_one_dispatcher_by_whatever_path(box):
    busy_hold(box)
    (box.folder / "link").symlink_to(box.folder)
    submit(box, "a", *ON_EXP)
    submit(box, "b", *ON_EXP, env={"XDG_STATE_HOME": str(box.folder / "link")})
    steadily(lambda: len(detached(box, "dispatcher")) == 1)
    assert box.holds()["exp"]["waiting_jobs"] == 2


def test_jobs_of_many_sizes_share_one_runner(box):
    box.hold()
    for size in range(1, 4):
        submit(box, f"t{size}", "--vram", f"{size}GiB")
    assert [bool(detached(box, f"t{size}")) for size in range(1, 4)] == [True, False, False]
    assert "never fit" in submit(box, "huge", "--vram", "500GiB", expect=75).err


def test_a_job_whose_mask_hides_its_hold_does_not_block_the_line(box):
    busy_hold(box)
    submit(box, "blind", *ON_EXP, env={"CUDA_VISIBLE_DEVICES": ""})
    submit(box, "next", *ON_EXP, script="true")
    finish(box, "first")
    box.run("wait", "next")
    assert "leaves no NVIDIA GPU" in box.run("wait", "blind", expect=69).err


def test_wait_is_no_success_for_a_job_that_was_cut_off_and_saved_its_work(box):
    submit(box, "j", script="trap 'exit 0' TERM; echo $0 >> order; sleep 50 & wait")
    until(lambda: started(box))
    box.run("stop", "j")
    box.run("wait", "j", expect=1)


def test_stop_says_which_jobs_it_could_not_reach(box, two_users):
    elsewhere = {"KEEP_GPU_NAMESPACE": box.env["KEEP_GPU_NAMESPACE"] + "x"}
    try:
        submit(box, "lr1", "--gpus", "1", env=elsewhere)
        submit(box, "lr2", "--gpus", "0")
        assert "another container" in box.run("stop", "lr*", expect=1).err
        assert outcomes(box) == {"lr1": "running", "lr2": "cancelled"}
    finally:
        box.run("stop", "lr1", env=elsewhere)
    busy_hold(box, user=ALICE)
    for name in ("lr3", "lr4"):
        submit(box, name, *ON_EXP, user=ALICE)
    assert f"{ALICE}'s spool" in box.run("stop", f"{ALICE}/lr*", expect=1).err


def test_a_record_says_that_a_file_had_changed_before_the_job_started(box):
    busy_hold(box)
    for number in "123":
        (box.folder / "trial.sh").write_text(f"echo {number}")
        box.run(
            "run", "--detach", *ON_EXP, "--name", f"t{number}", "sh", "-c", "sh trial.sh >>order"
        )
    (box.folder / "trial.sh").write_text("echo 3")
    finish(box, "first")
    box.run("wait", "t*")
    changed = {name: each["changed_files"] for name, each in history(box, "t*").items()}
    assert changed == {"t1": ["trial.sh"], "t2": ["trial.sh"], "t3": []}
    assert box.run("history").out.count("edited, completed") == 2


def test_only_the_owner_and_root_see_a_jobs_arguments(box, two_users):
    box.hold("--name", "exp", user=ALICE)
    for name in ("runs", "waits"):
        submit(box, name, *ON_EXP, script="sleep 170 # --token=s3cret", user=ALICE)
    dump = """
import re, socket, sys
table = open("/proc/net/unix").read()
for name in re.findall(f" @(keep-gpu/{sys.argv[1]}/(?:hold|gpu)/.*)", table):
    with socket.socket(socket.AF_UNIX) as each:
        each.connect("\\0" + name)
        each.sendall(b'{"op": "status"}\\n')
        print(each.makefile().readline())
"""
    for user, sees in [(ALICE, True), (None, True), (BOB, False)]:
        done = box.spawn(sys.executable, "-c", dump, box.env["KEEP_GPU_NAMESPACE"], user=user)
        assert (done.code, "s3cret" in done.out) == (0, sees), done.err
    assert {each["command"] for each in box.holds(user=BOB).values()} == {"sh"}


@pytest.mark.parametrize("argv", ["['true', 'x' * 2**17]", "['true'] + ['x' * 2**16] * 4000"])
@inside
def test_a_job_that_the_kernel_could_never_start_is_refused(box, argv):
    with pytest.raises(keep_gpu.SettingsError, match="too long for the kernel"):
        keep_gpu.submit(eval(argv))
    assert keep_gpu.history() == []


@pytest.mark.parametrize("size", ["huge", "endless"])
@pytest.mark.parametrize("kind", ["config", "limits", "hosts"])
def test_a_file_that_is_too_large_gets_a_short_refusal(box, kind, size):
    (path := box.folder / ".config/keep-gpu/hosts").parent.mkdir(parents=True)
    if size == "huge":
        path.write_text("gpu1\n" * 2**20)
    else:
        path.symlink_to("/dev/zero")
    arguments = ["status", "--hosts", "all"] if kind == "hosts" else ["start"]
    done = box.run(
        *arguments,
        env={} if kind == "hosts" else {f"KEEP_GPU_{kind.upper()}": str(path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2),
        expect=2,
    )
    assert ("256 KiB" if size == "huge" else "not UTF-8") in done.err
