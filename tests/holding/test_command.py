"""`keep-gpu` in the foreground, on real libraries."""

import os
import signal
import sys

import pytest

import keep_gpu
from tests.support import (
    CONTEXT,
    GIB,
    KEEP_GPU,
    MIB,
    ROOT,
    UNYIELDING,
    holds_about,
    steadily,
    until,
)
from tests.terminal import Terminal

both_vendors = pytest.mark.parametrize(
    "vendor", ["nvidia", pytest.param("amd", marks=pytest.mark.box(amd=True))]
)


@both_vendors
@pytest.mark.box(gpus=3)
def test_holds_works_rests_for_a_job_and_releases(box, vendor):
    hold = box.hold("--vram", "20GiB", "--gpus", "0,1", *UNYIELDING)
    assert [holds_about(used, 20 * GIB) for used in box.used()[:2]] == [True, True]
    assert box.used()[2] == 0
    steadily(lambda: all(24 <= box.gpu(index)["utilization"] <= 36 for index in (0, 1)))

    job = box.job(0, duty=1)
    hold.has_gpu("resting", 0)
    launches = [box.use_of(hold.pid, index)["launches"] for index in (0, 1)]
    until(lambda: box.use_of(hold.pid, 1)["launches"] > launches[1] + 20)
    assert box.use_of(hold.pid, 0)["launches"] == launches[0]

    job.kill()
    hold.has_gpu("working", 0)
    assert hold.send(signal.SIGINT).code == 0
    assert box.used() == [0, 0, 0]
    assert hold.out == ""


def test_light_work_is_topped_up_not_added_to(box):
    box.job(0, duty=0.15)
    hold = box.hold("--gpus", "0", "--busy-threshold", "60", "--target", "50")

    def our_duty():
        start = box.machine.report()["clock"], box.use_of(hold.pid)["busy_seconds"]
        until(lambda: box.machine.report()["clock"] > start[0] + 1)
        busy = box.use_of(hold.pid)["busy_seconds"] - start[1]
        return 100 * busy / (box.machine.report()["clock"] - start[0])

    until(lambda: 30 <= our_duty() <= 42)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_releases_and_exits_0(box, number):
    hold = box.hold()
    assert hold.send(number).code == 0
    assert f"released: received {number.name}" in hold.err
    assert box.used() == [0, 0]


@pytest.mark.box(torch=True)
@pytest.mark.parametrize("module", ["keep_gpu.cli.app", "keep_gpu.hold.hold", "torch._C", "pynvml"])
def test_a_signal_during_start_up_is_no_different(box, module):
    program = f"""
import os, signal, sys
from keep_gpu.__main__ import main
class Trip:
    def find_spec(name, path=None, target=None):
        if name == {module!r}:
            os.kill(os.getpid(), signal.SIGINT)
sys.meta_path.insert(0, Trip)
main()"""
    hold = box.spawn(sys.executable, "-c", program, "--engine", "torch")
    assert (hold.code, box.used()) == (0, [0, 0])
    assert "Traceback" not in hold.err


def test_a_signal_sent_to_a_stopped_hold_is_not_lost(box):
    for _ in range(4):  # any thread may get it
        hold = box.hold("--target", "0")
        hold.send(signal.SIGSTOP)
        os.waitpid(hold.pid, os.WUNTRACED)
        assert hold.send(signal.SIGTERM).send(signal.SIGCONT).code == 0


def test_under_nohup_a_hang_up_is_ignored(box):
    hold = box.spawn("nohup", *KEEP_GPU, "--name", "stays").reaches("holding")
    hold.send(signal.SIGHUP)
    box.run("stop", "stays")
    assert hold.code == 0
    assert "released: stopped by" in hold.err


def test_a_hold_expires_and_logs_only_its_changes(box):
    hold = box.run("--gpus", "1", "--for", "1.5s", "--name", "brief", "--target", "0")
    assert [line[20:] for line in hold.err.splitlines()] == [
        "GPU 1: 1 GiB held; holding memory only",
        "brief holds GPU 1 for 1.5 s",
        "GPU 1: released: its time is up",
    ]


def test_spent_retries_exit_75_and_leave_nothing_on_any_gpu(box):
    box.job(1, gib=70)
    hold = box.run(
        "--vram", "20GiB", "--max-retries", "2", "--interval", "0.05", *UNYIELDING, expect=75
    )
    for attempt in (1, 2, 3):
        assert f"GPU 1: attempt {attempt} of 3: 11.16 GiB short" in hold.err
    assert box.used() == [0, 70 * GIB + CONTEXT]


def test_a_retry_succeeds_once_there_is_room_even_for_the_context(box):
    job = box.job(0, gib=79)
    hold = box.start(
        "--gpus", "0", "--vram", "20GiB", "--max-retries", "999", "--interval", "0.05", *UNYIELDING
    )
    hold.until(lambda status: status["gpus"][0]["attempts"])
    assert "20 GiB and a context wanted" in hold.reason()
    job.kill()
    hold.has_gpu("working")


@pytest.mark.parametrize("size", ["200GiB", "100%", "79.4GiB"])
def test_a_size_that_can_never_fit_fails_at_once(box, size):
    hold = box.run("--gpus", "0", "--vram", size, "--interval", "3600", "--wait", expect=75)
    assert "can never fit" in hold.err


def test_all_leaves_its_stated_margin(box):
    box.job(0, gib=10)
    hold = box.hold("--gpus", "0", "--vram", "all", *UNYIELDING)
    assert 0 <= 512 * MIB - box.gpu(0)["free_bytes"] <= 2 * MIB
    hold.says("less 512 MiB")


@pytest.mark.box(gpus=4)
@pytest.mark.parametrize(
    ("gpus", "env", "reverse", "expected"),
    [
        ("0", {"CUDA_VISIBLE_DEVICES": "2,1"}, False, 2),
        ("1", {"CUDA_VISIBLE_DEVICES": "GPU-eb,GPU-c6"}, False, 1),
        ("gpu-EB", {}, False, 2),
        ("0", {}, True, 3),
        ("0", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, True, 0),
        ("1", {"CUDA_VISIBLE_DEVICES": "0,2"}, True, 1),
        *[
            pytest.param(*case, marks=pytest.mark.box(amd=True))
            for case in [
                ("0", {"ROCR_VISIBLE_DEVICES": "3,2", "HIP_VISIBLE_DEVICES": "1"}, False, 2),
                ("1", {"CUDA_VISIBLE_DEVICES": "0,2"}, True, 1),
            ]
        ],
    ],
)
def test_the_gpu_held_is_the_gpu_watched_under_any_mask_and_order(
    box, gpus, env, reverse, expected
):
    box.job(expected, duty=1)
    until(lambda: box.gpu(expected)["utilization"] > 60)
    box.machine.fault("reversed-order", on=reverse)
    hold = box.hold("--gpu-ids", gpus, "--util-threshold", "20", env=env)
    hold.until(lambda status: status["gpus"][0]["state"] == "resting")
    assert [index for index in range(4) if box.use_of(hold.pid, index)] == [expected]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpus", "2"], "there is no GPU 2: GPUs 0-1 are visible"),
        (["--gpus", "0,GPU-a1"], "GPU 0 is named twice"),
        (["--vram", "20"], "--vram: '20' is ambiguous"),
        (["--config", "missing.toml"], "cannot read missing.toml"),
        (["--vram", "1GiB", "start"], "keep-gpu start --vram"),
        (["--gpus", "0-1000,2000-3000"], "more than 1024 GPUs"),
    ],
)
def test_a_bad_option_is_one_line_and_exit_2(box, arguments, words):
    failed = box.run(*arguments, expect=2)
    assert words in failed.err
    assert (failed.err.count("\n"), failed.out) == (1, "")


@both_vendors
def test_an_empty_mask_is_exit_69_and_named(box, vendor):
    mask = "HIP_VISIBLE_DEVICES" if vendor == "amd" else "CUDA_VISIBLE_DEVICES"
    assert f"{mask}=''" in box.run(env={mask: ""}, expect=69).err


@pytest.mark.box(gpus=0)
def test_no_gpu_is_exit_69_with_a_traceback_only_on_request(box):
    hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "")
    plain = box.run(env=hidden, expect=69).err
    assert plain.startswith("keep-gpu: no usable GPU: ")
    assert "--simulate" in plain
    assert "Traceback" in box.run("list-gpus", "--debug", env=hidden, expect=69).err


@pytest.mark.parametrize("amd", [False, True])
def test_a_cpu_only_torch_is_named(make_box, amd):
    box = make_box(amd=amd)
    (box.folder / "torch.py").write_text(
        "__version__ = '2.9+cpu'\nclass version: hip = cuda = None"
    )
    unpatched = {"PYTHONPATH": str(ROOT / "src")}  # `python -m` finds ours in the working folder
    failed = box.run("--engine", "torch", env=unpatched, expect=69)
    assert "2.9+cpu is a CPU-only build" in failed.err


@pytest.mark.box(gpus=0)
def test_pretend_gpus_are_labelled_everywhere(box):
    hold = box.hold("--simulate", "2", "--name", "demo")
    assert "(simulated)" in box.run("status").out
    assert [gpu["index"] for gpu in box.holds()["demo"]["gpus"]] == [0, 1]
    listed = box.run("list-gpus", "--simulate", "3", "--json").json["gpus"]
    assert [(gpu["simulated"], gpu["free"]) for gpu in listed] == [(True, False)] * 2 + [
        (True, True)
    ]
    assert "simulated GPU 0: peak" in box.run("run", "--hold", "demo", "true").err
    assert "(simulated)" in box.run("stop", "demo").err
    assert all("simulated" in line for line in hold.err.splitlines())


@pytest.mark.box(gpus=0)
def test_an_options_value_may_look_like_an_option(box):
    hold = box.hold("--note", "--debug", "--simulate", "1")
    assert (hold.status["note"], hold.status["simulated"]) == ("--debug", True)


def test_a_terminal_gets_a_live_table_and_its_cursor_back(box):
    terminal = Terminal(box, *KEEP_GPU, "--vram", "20GiB", "--for", "2h", env={"NO_COLOR": "1"})
    terminal.shows("FILLER  WORK  LEFT").shows("held   20 GiB     30%")
    terminal.type("\x03").shows("released   0 B")
    assert terminal.process.code == 0
    assert terminal.screen.rpartition("released   0 B")[2].split()[2] == "-"  # no time is left
    assert "\x1b[?25h" in terminal.screen


def test_closing_the_terminal_releases_and_exits_0(box):
    terminal = Terminal(box, *KEEP_GPU).shows("FILLER")
    terminal.process.reaches("holding")
    terminal.hang_up()
    assert (terminal.process.code, box.used()) == (0, [0, 0])


def test_list_gpus_shows_who_is_there_and_opens_no_context(box):
    job = box.job(1, gib=10)
    free, taken = box.run("list-gpus", "--json").json["gpus"]
    assert free.pop("joules") > 0
    assert free.pop("watts") > 0
    assert free == {
        "index": 0,
        "uuid": box.gpu(0)["uuid"],
        "name": "NVIDIA Simulated GPU",
        "total_bytes": box.gpu(0)["free_bytes"],
        "free_bytes": box.gpu(0)["free_bytes"],
        "utilization": 0,
        "processes": [],
        "error": None,
        "free": True,
        "reason": "no compute process and no hold",
        "simulated": False,
        "activity": "free",
        "real_utilization": 0,
        "claims": [],
        "word": "free",
    }
    assert [(each["pid"], each["used_bytes"]) for each in taken["processes"]] == [
        (job.pid, 10 * GIB + CONTEXT)
    ]
    assert not taken["free"]
    listing = box.start("list-gpus")
    while listing.alive:  # a context would show for a tenth of a second
        assert box.used() == [0, 10 * GIB + CONTEXT]
    assert f"pid {job.pid}" in listing.out


@pytest.mark.box(gpus=0)
def test_version_help_and_completion(box):
    assert box.run("--version").out == f"keep-gpu {keep_gpu.__version__}\n"
    assert "list-gpus" in box.run("--help").out
    asked = {"_KEEP_GPU_COMPLETE": "complete_bash", "COMP_WORDS": "keep-gpu sta", "COMP_CWORD": "1"}
    assert box.run(env=asked).out.split() == ["start", "status"]
    box.hold("--simulate", "1", "--name", "exp")
    asked |= {"COMP_WORDS": "keep-gpu stop e", "COMP_CWORD": "2"}
    assert box.run(env=asked).out.split() == ["exp"]


@pytest.mark.box(torch=True)
def test_the_torch_engine_is_quiet_without_numpy(box):
    (box.folder / "numpy.py").write_text("raise ModuleNotFoundError('no numpy', name='numpy')")
    assert "Warning" not in box.run("--engine", "torch", "--for", "0.1s").err
