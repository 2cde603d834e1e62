"""A hold's shell cannot point at the wrong card: real bash, zsh and fish on a terminal."""

import itertools
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from keep_gpu.system import processes
from tests.support import ALICE, BOB, GIB, KEEP_GPU, holds_about, steadily, until
from tests.terminal import Terminal

SHELLS = pytest.mark.parametrize("kind", ["bash", "zsh", "fish"])
AMD = pytest.param("amd", marks=pytest.mark.box(amd=True, amdsmi="vram"))
BOTH_VENDORS = pytest.mark.parametrize("vendor", ["nvidia", AMD])
MASKS = "CUDA_VISIBLE_DEVICES=0 HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=0"
# Each sets a mask, and makes its prompt anew each time, from the number of commands and the status.
START_UP = {
    "bash": (
        ".bashrc",
        f"""export {MASKS}
        own() {{ PS1="<$((n++)):$?> "; }}
        PROMPT_COMMAND=own""",
    ),
    "zsh": (
        ".zshrc",
        f"""export {MASKS}
        own() {{ PS1="<$((n++)):%?> "; }}
        precmd_functions=(own)""",
    ),
    "fish": (
        ".config/fish/config.fish",
        f"""export {MASKS}; set -q n; or set -g n 0
        function count_up --on-event fish_postexec; set n (math $n + 1); end
        function fish_prompt; echo "<$n:$status> "; end""",
    ),
}
# As bash-preexec does, it takes the trap at the first prompt, and must end PROMPT_COMMAND.
PREEXEC = """
each() { local f; for f in "${@:2}"; do $f "$1"; done; }
__bp_before() { if [[ $armed ]]; then armed=; each "$BASH_COMMAND" "${preexec_functions[@]}"; fi; }
__bp_prompt() { each "" "${precmd_functions[@]}"; armed=1; }
__bp_install() { trap __bp_before DEBUG; PROMPT_COMMAND=__bp_prompt; __bp_prompt; }
mine() { echo "mine: $1"; }
PROMPT_COMMAND='trap - DEBUG; __bp_install' precmd_functions=(own) preexec_functions=(mine)
"""
MASK = "sh -c 'echo mask=$CUDA_VISIBLE_DEVICES.'"


class Shell(Terminal):
    def __init__(self, box, kind, *arguments, extra="", **options):
        if not shutil.which(kind):
            pytest.skip(f"{kind} is not installed")
        self.start_up = box.folder / START_UP[kind][0]
        self.start_up.parent.mkdir(parents=True, exist_ok=True)
        self.start_up.write_text(f"{START_UP[kind][1]}\n{extra}\n")
        # Without this folder, fish starts to read every manual page.
        (box.folder / "fish/generated_completions").mkdir(parents=True, exist_ok=True)
        env = {"SHELL": kind, "HOME": str(box.folder), "XDG_DATA_HOME": str(box.folder)}
        env |= options.pop("env", {})
        super().__init__(box, *KEEP_GPU, "shell", *arguments, env=env, **options)
        self._box, self._prompts = box, itertools.count(1)
        self.shows("<0:")

    def do(self, line):
        return self.answer_to(line, f"<{next(self._prompts)}:")

    def says(self, text):
        until(lambda: self.do("true") and text in self.screen, what=lambda: self.screen)

    def card(self, gpu=0):
        """The machine's GPU that a new program gets as this one, if any."""
        job = shlex.join(map(str, self._box.job_argv(gpu)))
        script = f"{job} >job.out 2>&1 & echo $! >job.pid"
        (out := self._box.folder / "job.out").write_text("")
        self.do(f"sh -c {shlex.quote(script)}")
        until(out.read_text)
        pid = int((self._box.folder / "job.pid").read_text())
        cards = [each for each in range(len(self._box.used())) if self._box.use_of(pid, each)]
        if cards:
            os.kill(pid, signal.SIGKILL)
        return cards[0] if cards else None

    @property
    def watcher(self):
        title = f"for shell {self.process.pid}\0".encode()
        (pid,) = (pid for pid in processes.all_pids() if title in processes.read(pid, "cmdline"))
        return processes.find(pid)

    def will_hear(self, text):
        """Wait for the watcher, without making the shell look."""

        def written():
            files = Path(f"/proc/{self.watcher.pid}/fd").iterdir()
            try:
                return any(each.is_file() and text in each.read_text() for each in files)
            except OSError:
                return False

        until(written)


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


@SHELLS
@pytest.mark.box(gpus=3)
def test_the_users_prompt_status_and_narrower_mask_survive(box, kind):
    box.hold("--name", "exp")
    shell = Shell(box, kind, "exp")
    (box.folder / "fails").write_text("sh -c 'exit 3'")
    shell.do("source ./fails")
    shell.shows("[exp] <1:3>")
    for mask in ["2,1", "0,2", "-1", "", "1"]:
        shell.do(f"export CUDA_VISIBLE_DEVICES={mask}")
        assert f"mask={mask}." in shell.do(MASK)
    assert (shell.card(), "keep-gpu:" in shell.screen) == (1, False)
    assert "put back" in shell.do("export CUDA_VISIBLE_DEVICES=1,7")
    assert "[exp] [exp]" not in shell.screen
    assert not re.search("SECRET|NEWS|HOOKS|ZDOTDIR", shell.do("env"))
    assert "[exp]" not in Shell(box, kind, "exp", "--no-prompt").screen


@SHELLS
@pytest.mark.box(gpus=3)
def test_a_line_with_a_mask_outside_the_hold_is_warned_of_before_it_runs(box, kind):
    box.hold("--gpus", "1,2", "--name", "exp")
    shell = Shell(box, kind, "exp")
    lines = ["CUDA_VISIBLE_DEVICES=0", "true; env CUDA_VISIBLE_DEVICES='1,0'"]
    for line in lines + ["set -x CUDA_VISIBLE_DEVICES 0;"] * (kind == "fish"):
        shown = shell.do(f"{line} {MASK}")
        assert re.search(r"(?s)pick from CUDA_VISIBLE_DEVICES=1,2.*mask=(1,)?0\.", shown)
    for mask in ['"2"', "2,1", "-1", "", "$CUDA_VISIBLE_DEVICES"]:
        assert "keep-gpu:" not in shell.do(f"CUDA_VISIBLE_DEVICES={mask} {MASK}")


@SHELLS
@pytest.mark.box(gpus=3, amd=True, amdsmi="vram")
def test_hips_mask_may_pick_from_the_hold_but_not_be_empty(box, kind):
    box.hold("--gpus", "2,1", "--name", "exp")
    shell = Shell(box, kind, "exp")
    assert "keep-gpu:" not in shell.do("export HIP_VISIBLE_DEVICES=1")
    assert shell.card() == 1
    assert "put back" in Shell(box, kind, "exp", "--mask", "hip").do("export HIP_VISIBLE_DEVICES=")


@pytest.mark.parametrize("extra", ["", "trap 'seen=$n' DEBUG"])
def test_bash_puts_the_mask_back_within_a_line(box, extra):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp", extra=f"{extra}\nfirst() {{ CUDA_VISIBLE_DEVICES=0; }}")
    for start in ["source ~/.bashrc &&", "export CUDA_VISIBLE_DEVICES=0;", "first; first;"]:
        assert re.search(r"(?s)mask=1\..*\[exp] <", shell.do(f"{start} {MASK}"))
    assert not extra or "seen=4" in shell.do("echo seen=$seen")


def test_bash_adds_no_failure_of_its_own(box):
    box.hold("--name", "exp")
    extra = "PROMPT_COMMAND= PS1='<$((n++)):$?> '; set -eE; trap 'echo trapped' ERR"
    shell = Shell(box, "bash", "exp", extra=extra)
    shell.do("false && true")
    assert "status=1" in shell.do("echo status=$?")
    assert "trapped" not in shell.screen


def test_bash_preexec_runs_the_checks_and_its_users_hooks(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp", extra=PREEXEC).shows("[exp] <0:")
    hold.send(signal.SIGTERM)
    shell.will_hear("has ended")
    for _ in range(2):
        assert re.search(r"(?s)mine: sh -c.*mask=-1\.", shell.do(MASK))


def test_bash_follows_within_a_loop_and_tells_the_terminal(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp")
    shell.type("{ touch began; until [[ $CUDA_VISIBLE_DEVICES == -1 ]]; do :; done; } >log 2>&1\n")
    until((box.folder / "began").exists)
    hold.send(signal.SIGTERM)
    shell.shows("exp has ended").shows("<1:")
    assert (box.folder / "log").read_text() == ""


@pytest.mark.parametrize(
    ("kind", "extra"),
    [("bash", ""), ("bash", "PS1='<0:' exec sh"), ("fish", "exec env PS1='<0:' sh")],
)
def test_a_shell_that_becomes_another_program_is_warned_of(box, kind, extra):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, kind, "exp", extra=extra)
    if not extra:
        shell.type("exec bash\n")
    shell.shows("which does not follow exp")
    steadily(lambda: shell.screen.count("does not follow") == 1)


@SHELLS
def test_a_shell_sends_its_user_to_no_other_hold_by_env_nor_to_its_own(box, kind):
    for index, name in enumerate(["b", "exp"]):
        box.hold("--gpus", index, "--name", name, "--vram", "70GiB")
    shell, command = Shell(box, kind, "exp"), shlex.join(KEEP_GPU)
    env = f"{command} env b --need 20GiB"
    assert "keep-gpu shell b" in shell.do(
        f"{env} | source" if kind == "fish" else f'eval "$({env})"'
    )
    assert holds_about(box.used()[0], 70 * GIB)
    assert "keep-gpu shell exp" not in shell.do(f"{command} shell")
    (box.folder / "script").write_text(f'eval "$({env})"; {MASK}')
    assert "mask=0." in shell.do("bash script")
    assert "does not follow" not in shell.screen


@SHELLS
def test_a_shell_that_reads_a_script_has_the_mask_and_no_watcher(box, kind):
    if not shutil.which(kind):
        pytest.skip(f"{kind} is not installed")
    box.hold("--gpus", "1", "--name", "exp")
    (start_up := box.folder / START_UP[kind][0]).parent.mkdir(parents=True, exist_ok=True)
    start_up.write_text(f"export {MASKS}")
    (script := box.folder / "script").write_text(f"{MASK}; env")
    with script.open() as lines:
        done = box.run("shell", "exp", env={"SHELL": kind, "HOME": str(box.folder)}, stdin=lines)
    assert ("mask=1." in done.out, "only on a terminal" in done.err) == (True, True)
    assert not re.search("SECRET|NEWS|HOOKS|window", done.out + done.err)


@pytest.mark.parametrize(
    "extra",
    [
        "PROMPT_COMMAND=(own 'seen=${n}x')",
        "export PROMPT_COMMAND='own; seen=${n}x; # a comment'",
        "mine() { seen=${n}x; }; trap 'mine $_' DEBUG; set -u; shopt -u promptvars",
    ],
)
def test_bash_keeps_its_users_hooks(box, extra):
    box.hold("--name", "exp")
    shell = Shell(box, "bash", "exp", extra=f"n=0; {extra}")
    shell.do("(exit 3) | false word")
    shell.shows("[exp] <1:1>").do("false word")
    assert "3x 1 word" in shell.do("echo $seen $? $_")
    assert "_keep_gpu" not in shell.do("bash --norc -i <<<exit")


@pytest.mark.parametrize("given", [True, False])
def test_zsh_finds_its_files_under_zdotdir(box, given):
    box.hold("--gpus", "1", "--name", "exp")
    (folder := box.folder / "z dot").mkdir()
    (folder / ".zshrc").write_text("source ~/.zshrc; read_files+=rc")
    ((folder if given else box.folder) / ".zshenv").write_text("ZDOTDIR=~/z\\ dot read_files=env")
    shell = Shell(box, "zsh", "exp", env={"ZDOTDIR": str(folder)} if given else {})
    assert f"envrc {folder} 1" in shell.do("echo $read_files $ZDOTDIR $CUDA_VISIBLE_DEVICES")


def test_fish_keeps_one_label_under_a_virtualenvs_prompt(box):
    box.hold("--name", "exp")
    shell = Shell(box, "fish", "exp")
    shell.do("functions -c fish_prompt old; function fish_prompt; printf '(v) '; old; end")
    shell.shows("(v) [exp] <1:")
    for _ in range(150):  # more than fish can nest functions
        last = shell.do("true")
    assert ("(v) [exp] <" in last, "[exp] (v)" in shell.screen) == (True, False)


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
    shell.says(notice := f"exp's GPU 0 is shared with {BOB}")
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


def test_another_shell_is_warned_of(box):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Terminal(box, *KEEP_GPU, "shell", "exp", env={"SHELL": "sh"}).shows("this is sh")
    shell.shows("start-up files may replace CUDA_VISIBLE_DEVICES=1")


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


@pytest.mark.parametrize("program", ["tmux", "screen"])
def test_what_to_type_in_a_new_window_works_there_alone(box, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    box.hold("--gpus", "1", "--name", "exp")
    (sockets := box.folder / "sockets").mkdir(0o700)
    box.env |= {"TMUX_TMPDIR": str(sockets), "SCREENDIR": str(sockets), "TMUX": "", "STY": ""}
    start, new_window = {
        "tmux": ("tmux -L own -f /dev/null new -d sleep 170", "tmux -L own new -d"),
        "screen": ("screen -dmS own sleep 170", "screen -S own -X screen"),
    }[program]
    assert box.spawn(*start.split(), env={"SHELL": "bash", "HOME": str(box.folder)}).code == 0
    shell = Shell(box, "bash", "exp")
    advice = re.search(rf"{program}.* type: keep-gpu (.*)\r", shell.screen)[1]
    show = "echo ${CUDA_VISIBLE_DEVICES-none}"
    (box.folder / "window").write_text(
        f"{show} >seen; echo '{show} >>seen' | SHELL=bash {sys.executable} -m keep_gpu {advice}"
    )
    (box.folder / "seen").touch()
    shell.do(f"{new_window} sh window")
    until(lambda: (box.folder / "seen").read_text().split() == ["none", "1"])
