"""`shell` and `env`: unmodified programs in a hold."""

import os
import re
import shlex
import shutil
import signal
import sys
from subprocess import PIPE

import pytest

from keep_gpu.shell.workspace import assignments
from tests.support import GIB, KEEP_GPU, holds_about, steadily, until
from tests.terminal import Terminal

TRAIN = """
import sys, torch
torch.empty(70 * 2**30, dtype=torch.uint8, device="cuda")
print("trained", sys.argv[1], "on", torch.cuda.device_count())
"""


@pytest.fixture
def bash(box):
    """An interactive one, with `keep-gpu` on its path."""
    command = box.folder / "keep-gpu-bin/keep-gpu"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.join(KEEP_GPU)} "$@"\n')
    command.chmod(0o755)
    (box.folder / ".bashrc").write_text("PS1='${KEEP_GPU_HOLD:-outside}> '")
    path = f"{command.parent}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    box.env |= {"PATH": path, "HOME": str(box.folder), "SHELL": shutil.which("bash")}
    return Terminal(box, "bash", "-i").shows("outside> ")


# A busy test machine cannot promise the hold a turn within the 80 ms of a real arrival.
@pytest.mark.box(gpus=3, torch=True, faults=["slow-arrival"])
@pytest.mark.long
def test_a_whole_day(box, bash):
    (box.folder / "train.py").write_text(TRAIN)
    colleague = box.job(0)
    bash.type("keep-gpu start --count 2 --vram 70GiB --wait --for 12h --name exp --settle 0.3\n")
    bash.type("keep-gpu wait exp && keep-gpu shell exp\n").shows("exp> ")
    rival = box.start("--count", "1", "--wait", "--settle", "0.01").reaches("queued")
    for attempt in range(3):
        bash.type(f"python train.py {attempt}\n").shows(f"trained {attempt} on 2")
        until(lambda: all(holds_about(used, 70 * GIB) for used in box.used()[1:]))
    assert box.used()[0] == box.use_of(colleague.pid)["bytes"]

    bash.type("sh -c 'echo sleep$((1+1)); exec sleep 170'\n").shows("sleep2")
    bash.type("\x1a").shows("Stopped").type("kill -9 %1\n")
    each = "keep-gpu run --count 1 --detach --name lr$lr -- python train.py lr$lr"
    bash.type(f"for lr in 1 2 3; do {each}; done; keep-gpu logs -f lr2\n").shows("trained lr2 on 1")
    bash.type("keep-gpu wait lr1 lr2 lr3; echo code=$?; keep-gpu history\n").shows("code=0")
    bash.shows("OUTCOME").type("exit\n")
    assert (rival.status["phase"], box.holds()["exp"]["phase"]) == ("queued", "holding")


def test_without_a_name_the_hold_ends_with_the_shell(box, bash):
    bash.type("keep-gpu shell --name mine --vram 2GiB; echo code=$?\n").shows("mine> ")
    assert [holds_about(used, 2 * GIB) for used in box.used()] == [True, False]
    bash.type("yes | head -1; echo pipe=${PIPESTATUS[0]}; exit 3\n").shows("pipe=141").shows(
        "code=3"
    )
    until(lambda: (box.holds(), box.used()) == ({}, [0, 0]))


@pytest.mark.parametrize("fault", ["host-pids", "no-processes", "exclusive"])
def test_where_arrivals_cannot_be_seen_the_cards_are_lent_for_the_shells_life(box, bash, fault):
    box.machine.fault(fault)
    hold = box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    assert "keep-gpu shell exp" in box.run("env", "exp", expect=2).err
    bash.type("keep-gpu shell exp\n").shows("whole life").shows("exp> ")
    bash.type(f"{shlex.join(map(str, box.job_argv(gib=70, seconds=0)))}\n").shows("kernels")
    assert hold.status["phase"] == "lent"
    bash.type("exit\n")
    hold.reaches("holding")


@pytest.mark.parametrize(
    ("shell", "line"),
    [("sh", 'eval "$("$@")"'), ("sh", 'eval $("$@")'), ("fish", "$argv | source")],
)
def test_env_leads_programs_to_the_hold_which_yields_from_then_on(box, shell, line):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    hold = box.hold("--gpus", "1", "--name", "exp")
    script = f"{line}; echo $KEEP_GPU_HOLD; exec {shlex.join(map(str, box.job_argv()))}"
    arguments = [*KEEP_GPU, "env", "exp"]
    job = box.spawn(shell, "-c", script, *(["sh"] if shell == "sh" else []), *arguments)
    assert job.says("started").out.startswith("exp\n")
    assert box.use_of(job.pid, 1)
    hold.has_gpu("yielded", 1)


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
@pytest.mark.box(gpus=0)
def test_unsetting_in_fish_keeps_a_universal_variable_and_warns_of_it(box):
    env = {"XDG_CONFIG_HOME": str(box.folder), "XDG_DATA_HOME": str(box.folder), "INHERITED": "1"}
    assert box.spawn("fish", "-c", "set -Ux SAVED 1", env=env).code == 0
    lines = assignments(dict.fromkeys(["SAVED", "INHERITED", "ABSENT"]), "fish")
    done = box.spawn("fish", "-c", f"{lines} echo $status $SAVED $INHERITED", env=env)
    assert (done.code, done.out, done.err.count("universal")) == (0, "0 1\n", 1)
    assert "SAVED" in done.err


def test_env_as_a_dotenv_file_and_not_before_the_gpus_are_held(box):
    box.hold("--gpus", "1", "--name", "exp")
    lines = box.run("env", "exp", "--format", "dotenv").out.splitlines()
    assert {"CUDA_VISIBLE_DEVICES=1", "KEEP_GPU_HOLD=exp"} <= set(lines)
    box.start("--gpus", "1", "--wait", "--name", "late").reaches("queued")
    assert box.run("env", "late", expect=75).out == ""


def variables_of(box, *arguments, **options):
    """What is exported after `eval "$(keep-gpu env ...)"`."""
    script = f"{box.run('env', *arguments, **options).out}\nexec env -0"
    done = box.spawn("sh", "-c", script, **options)
    assert done.code == 0
    found = dict(each.split("=", 1) for each in done.out.split("\0")[:-1])
    return {name: value for name, value in found.items() if re.search("KEEP_GPU|_DEVICE", name)}


@pytest.mark.parametrize(
    ("shell", "wrap"), [("bash", 'eval "$({})"'), ("zsh", "eval $({})"), ("fish", "{} | source")]
)
def test_unset_undoes_env_and_gives_the_room_back(box, shell, wrap):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    for index, name in enumerate("ab"):
        box.hold("--gpus", index, "--name", name, "--vram", "70GiB")
    steps = ["a --need 20GiB", "b --need 20GiB", "--unset"]
    show = "env | grep -E 'KEEP_GPU|_DEVICE' | sort"
    lines = [
        wrap.format(f"{shlex.join(KEEP_GPU)} env {step}") + '; echo "step$KEEP_GPU_HOLD."; head -1'
        for step in steps
    ]
    script = "; ".join([f"{show} >before", *lines, f"{show} >after"])
    env = {"CUDA_VISIBLE_DEVICES": "0", "HOME": str(box.folder)}  # which hides b's
    running = box.spawn(shell, "-c", script, env=env, stdin=PIPE, bufsize=0)
    with running.popen.stdin as keyboard:
        for name, whole in [("a", [False, True]), ("b", [True, False]), ("", [True, True])]:
            running.says(f"step{name}.")
            until(lambda w=whole: [holds_about(used, 70 * GIB) for used in box.used()] == w)
            assert min(box.used()) > 45 * GIB
            keyboard.write(b"\n")
    assert (running.code, running.err) == (0, "")
    assert (box.folder / "after").read_text() == (box.folder / "before").read_text()


def test_unset_restores_a_long_mask_whole(box):
    mask = ",".join(["0", "1", *map(str, range(100, 500))])
    box.hold("--gpus", "1", "--name", "exp")
    inside = variables_of(box, "exp", env={"CUDA_VISIBLE_DEVICES": mask})
    assert variables_of(box, "--unset", env=inside)["CUDA_VISIBLE_DEVICES"] == mask


@pytest.mark.box(faults=["no-processes"])
def test_unset_leaves_the_room_in_a_later_hold_of_that_name(box):
    first = box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    stale = variables_of(box, "exp", "--need", "20GiB")
    assert first.send(signal.SIGTERM).code == 0
    box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    box.run("env", "exp", "--need", "20GiB")
    assert "KEEP_GPU_HOLD" not in variables_of(box, "--unset", env=stale)
    steadily(lambda: box.used()[1] < 60 * GIB)


def test_unset_with_a_name_gives_back_a_room_that_was_made_elsewhere(box):
    box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    box.run("env", "exp", "--need", "20GiB", "--format", "dotenv")
    for _ in range(2):  # the second finds no room
        assert box.run("env", "--unset", "exp").out.strip() == ""
        until(lambda: holds_about(box.used()[1], 70 * GIB))
    box.run("env", "--unset", "absent", expect=2)


@pytest.mark.parametrize(
    "line", ["env", "env --unset --need 1GiB", "env exp --need much", "shell --need 0"]
)
def test_bad_options_are_refused_before_anything_is_held(box, line):
    assert (box.run(*line.split(), expect=2).out, box.holds()) == ("", {})


def test_a_shell_without_a_name_mentions_the_hold_that_is_there(box):
    assert "already" not in box.run("shell", "--gpus", "0", env={"SHELL": "true"}).err
    until(lambda: not box.holds())
    box.hold("--gpus", "1", "--name", "exp")
    assert "You already have exp" in box.run("shell", env={"SHELL": "true"}).err


@pytest.mark.parametrize("vendor", ["nvidia", pytest.param("amd", marks=pytest.mark.box(amd=True))])
@pytest.mark.box(gpus=3)
def test_inside_a_hold_status_shows_free_cards_and_both_numbers_of_the_shells(box, vendor):
    box.hold("--gpus", "2,1", "--name", "exp")
    rows = box.run("status", env=variables_of(box, "exp", "--need", "1MiB")).out.splitlines()[1:]
    assert [row[:8].strip() for row in rows] == ["0", "1 cuda:1", "2 cuda:0"]
    assert ["free" in row for row in rows] == [True, False, False]


def test_inside_a_hold_status_numbers_gpus_one_way(box):
    box.hold("--gpus", "1", "--name", "exp")
    box.start("--gpus", "1", "--wait", "--name", "late").reaches("queued")
    listed = box.run("status", "--json", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert [hold["gpus"][0]["index"] for hold in listed.json["holds"]] == [0, 0]
    assert "GPU 1" not in listed.out + box.run("status", env={"CUDA_VISIBLE_DEVICES": "1"}).out


def test_inside_a_hold_other_requests_do_not_take_its_cards(box):
    box.hold("--gpus", "1", "--name", "exp")
    box.hold("--gpus", "0", "--name", "other")
    env = dict(line.split("=") for line in box.run("env", "exp", "--format", "dotenv").out.split())
    for request in ["start --count 1", "start --wait", "--count 1 --wait", "shell"]:
        assert "resize exp --count 2" in box.run(*request.split(), env=env, expect=75).err
    box.run("start", "--share", "--wait", env=env)
    assert "hidden" in box.run("run", "--hold", "other", "true", env=env, expect=2).err
