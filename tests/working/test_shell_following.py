"""An open shell and its hold over time: what is lent, a resize, a neighbour, and the end."""

import os
import re
import shlex
import signal

import pytest

from keep_gpu.system import processes
from tests.support import ALICE, BOB, GIB, KEEP_GPU, holds_about, steadily, until
from tests.working.shells import BOTH_VENDORS, SHELLS, Shell


@SHELLS
@BOTH_VENDORS
@pytest.mark.box(gpus=3)
def test_programs_get_the_holds_cards_while_it_lasts_and_none_after(box, kind, vendor):
    hold = box.hold("--gpus", "2,1", "--name", "exp")
    shell = Shell(box, kind, "exp").shows("[exp] <0:0>")
    assert [shell.card(gpu) for gpu in range(3)] == [2, 1, None]
    assert "put back" not in shell.screen
    assert "[exp] <" in shell.do(f"source {shell.start_up}")
    assert (shell.card(), "put back" in shell.screen) == (2, True)

    assert hold.send(signal.SIGTERM).code == 0
    box.hold("--gpus", "1,2", "--name", "exp")  # which is another hold
    shell.will_hear("has ended")
    assert shell.card() is None  # typed at a prompt from before the end
    assert "exp has ended, so this shell" in shell.do(shlex.join([*KEEP_GPU, "start"]))
    shell.shows("[exp ended] <")
    assert shell.screen.count("new programs here see no GPU") == 1


def test_bash_follows_within_a_loop_and_tells_the_terminal(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp")
    shell.type("{ touch began; until [[ $CUDA_VISIBLE_DEVICES == -1 ]]; do :; done; } >log 2>&1\n")
    until((box.folder / "began").exists)
    hold.send(signal.SIGTERM)
    shell.shows("exp has ended").shows("<1:")
    assert (box.folder / "log").read_text() == ""


@SHELLS
def test_the_shell_says_once_that_its_hold_drains_with_the_reason_as_text(box, kind):
    hold = box.hold("--gpus", "1", "--name", "exp", "--for", "1h")
    shell = Shell(box, kind, "exp")
    box.start("run", "--hold", "exp", "sleep", "170")
    hold.reaches("lent")
    reason = "$(touch ran) `touch ran` (touch ran) %d !! \\n *"
    box.run("stop", "exp", "--reason", reason)
    shell.says(reason)
    assert shell.card() == 1  # it is draining
    assert (shell.screen.count(reason), (box.folder / "ran").exists()) == (1, False)


def test_the_shell_tells_of_a_stop_that_is_due(box):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp")
    box.run("stop", "exp", "--in", "30m", "--reason", "new driver")
    shell.will_hear("new driver")
    assert re.search("in (29|30) min.*exp will be stopped.*new driver", shell.do(""))
    assert "new driver" not in shell.do("true")


def test_the_shell_says_when_time_is_nearly_up(box):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp")
    box.run("extend", "exp", "12s")
    shell.says("add time with `keep-gpu extend exp")
    shell.says("exp has ended")
    assert shell.screen.count("exp ends in") == 1


@SHELLS
def test_the_shell_says_once_that_its_card_is_shared(box, two_users, kind):
    box.hold("--gpus", "1", "--name", "exp", user=ALICE)
    shell = Shell(box, kind, "exp", user=ALICE)
    box.job(1, gib=30, user=BOB)
    shell.says(notice := f"exp: GPU 0 is shared with {BOB}")
    steadily(lambda: shell.do("true") and shell.screen.count(notice) == 1)
    watchers_files = f"/proc/{shell.watcher.pid}/fd"
    assert [box.spawn("ls", watchers_files, user=user).code for user in (ALICE, BOB)] == [0, 2]


def test_a_hold_that_does_not_answer_has_not_ended(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp")
    hold.send(signal.SIGSTOP)
    steadily(lambda: "mask=1." in shell.do("echo mask=$CUDA_VISIBLE_DEVICES."), 3)
    hold.send(signal.SIGKILL)
    shell.says("exp has ended")


def test_the_watcher_ends_with_the_shell_and_leaves_no_file(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    (temporary := box.folder / "tmp").mkdir()
    shell = Shell(box, "zsh", "exp", env={"TMPDIR": str(temporary)})
    watcher = shell.watcher
    assert b"KEEP_GPU_HOLD=exp" in processes.read(shell.process.pid, "environ")
    assert b"KEEP_GPU_HOLD=" not in processes.read(watcher.pid, "environ")
    hold.send(signal.SIGSTOP)
    shell.process.kill()
    until(watcher.has_ended)
    assert list(temporary.iterdir()) == []


@SHELLS
def test_the_shell_says_if_its_watcher_is_killed(box, kind):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, kind, "exp")
    os.kill(shell.watcher.pid, signal.SIGKILL)
    shell.says("watcher has gone")
    assert (shell.card(), shell.screen.count("watcher has gone")) == (1, 1)


@SHELLS
@BOTH_VENDORS
@pytest.mark.box(gpus=3)
def test_a_shell_follows_a_hold_that_grows_and_shrinks(box, kind, vendor):
    box.job(0)
    box.hold("--count", "1", "--name", "exp", "--settle", "0.1")
    shell = Shell(box, kind, "exp")
    box.run("resize", "exp", "--count", "2")
    shell.says("exp has 2 GPUs now")
    assert [shell.card(0), shell.card(1)] == [1, 2]
    box.run("resize", "exp", "--gpus", "2")
    shell.says("exp has 1 GPU now")
    assert [shell.card(0), shell.card(1)] == [2, None]


def test_a_shell_follows_a_hold_that_loses_a_card(box):
    box.hold("--name", "exp")
    shell = Shell(box, "bash", "exp")
    box.machine.fault("lost", 0)
    shell.says("exp has 1 GPU now")
    assert [shell.card(0), shell.card(1)] == [1, None]


@pytest.mark.parametrize("name", [["exp"], []], ids=["named", "its own"])
def test_a_shell_with_a_need_leaves_the_rest_held(box, name):
    options = ["--gpus", "1", "--name", "exp", "--vram", "70GiB"]
    if name:
        box.hold(*options)
    shell = Shell(box, "bash", *(name or options), "--need", "20GiB")
    assert 45 * GIB < (kept := box.used()[1]) < 60 * GIB
    job = shlex.join(map(str, box.job_argv(gib=20, seconds=0)))
    assert "kernels" in shell.do(job)
    assert box.used()[1] == kept
    shell.type("exit\n")
    until(lambda: holds_about(box.used()[1], 70 * GIB) if name else box.used() == [0, 0])


def test_a_shell_with_a_need_does_not_keep_its_hold_from_ending(box):
    hold = box.hold("--gpus", "1", "--name", "exp", "--vram", "70GiB")
    shell = Shell(box, "bash", "exp", "--need", "20GiB")
    box.run("extend", "exp", "1s")
    assert hold.code == 0
    shell.says("exp has ended")
