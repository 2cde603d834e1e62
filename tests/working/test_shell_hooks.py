"""A hold's shell keeps the mask on the right card, and leaves its user's own set-up working."""

import re
import shlex
import shutil
import signal
import sys

import pytest

from tests.support import GIB, KEEP_GPU, holds_about, steadily, until
from tests.terminal import Terminal
from tests.working.shells import MASK, MASKS, SHELLS, START_UP, Shell

# As bash-preexec does, it takes the trap at the first prompt, and must end PROMPT_COMMAND.
PREEXEC = """
each() { local f; for f in "${@:2}"; do $f "$1"; done; }
__bp_before() { if [[ $armed ]]; then armed=; each "$BASH_COMMAND" "${preexec_functions[@]}"; fi; }
__bp_prompt() { each "" "${precmd_functions[@]}"; armed=1; }
__bp_install() { trap __bp_before DEBUG; PROMPT_COMMAND=__bp_prompt; __bp_prompt; }
mine() { echo "mine: $1"; }
PROMPT_COMMAND='trap - DEBUG; __bp_install' precmd_functions=(own) preexec_functions=(mine)
"""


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


def test_another_shell_is_warned_of(box):
    box.hold("--gpus", "1", "--name", "exp")
    shell = Terminal(box, *KEEP_GPU, "shell", "exp", env={"SHELL": "sh"}).shows("this is sh")
    shell.shows("start-up files may replace CUDA_VISIBLE_DEVICES=1")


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


def test_hooks_that_install_themselves_from_a_traced_function_get_the_first_command(box):
    hold = box.hold("--gpus", "1", "--name", "exp")
    shell = Shell(box, "bash", "exp", extra=f"{PREEXEC}\ndeclare -ft __bp_install")
    hold.send(signal.SIGTERM)
    shell.will_hear("has ended")
    assert re.search(r"(?s)mine: sh -c.*mask=-1\.", shell.do(MASK))


def test_a_hook_that_takes_the_first_command_after_the_prompt_gets_the_users(box):
    box.hold("--name", "exp")
    like_vs_code = """
    first() { if [[ $armed ]]; then armed=; echo "first: $BASH_COMMAND"; fi; }
    arm() { own; armed=1; }; PROMPT_COMMAND=arm; trap first DEBUG"""
    shell = Shell(box, "bash", "exp", extra=like_vs_code)
    assert "first: echo typed" in shell.do("echo typed")


def test_fish_hands_its_prompts_arguments_on(box):
    box.hold("--name", "exp")
    shell = Shell(box, "fish", "exp", extra='function fish_prompt; echo "<$n:$argv> "; end')
    assert ":--final-rendering>" in shell.do("fish_prompt --final-rendering")


def test_the_label_follows_a_prompt_that_draws_over_what_is_before_it(box):
    box.hold("--name", "exp")
    extra = "own() { PS1=\"<$((n++)):\"'${_p9k__nothing}> '; }; setopt promptsubst"
    Shell(box, "zsh", "exp", extra=extra).shows("> [exp]")


def test_zsh_puts_the_mask_back_when_a_function_has_set_it(box):
    box.hold("--gpus", "1", "--name", "exp")
    extra = "inner() { eval 'export CUDA_VISIBLE_DEVICES=0' }; conda() { inner; return $1 }"
    shell = Shell(box, "zsh", "exp", extra=extra)
    assert "mask=1." in shell.do(f"conda 0 && {MASK}")
    assert "status=3" in shell.do("conda 3; echo status=$?")


def test_zsh_leaves_the_users_traps_alone(box):
    box.hold("--name", "exp")
    extra = "train() { trap 'echo clean$n' EXIT; echo $CUDA_VISIBLE_DEVICES }"
    shell = Shell(box, "zsh", "exp", extra=extra)
    assert "clean1" in shell.do("train && true")
    shell.do("trap 'seen=$n' DEBUG; true")
    shell.do("true && true")
    assert "seen=4" in shell.do("echo seen=$seen")
