"""What a newcomer sees on a terminal of 80 columns, whole. `REWRITE=1` renews the files."""

import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support import ALICE, BOB, GIB, KEEP_GPU, until
from tests.terminal import Terminal
from tests.working.trials import OUT_OF_MEMORY

TRAIN = f"""until [ -e morning ]; do sleep 0.02; done; echo "trained with $1"
case $1 in 2) {OUT_OF_MEMORY};; 3) echo 'ValueError: the loss is NaN' >&2; exit 1;; esac"""

PROMPT = "alice> "

# What differs from run to run. Runs of spaces go too, as a table's widths follow from the rest.
_VARYING = [
    (r"\x1b\[[\d;?]*[a-zA-Z]|\r", ""),
    (str(ALICE), "alice"),
    (str(BOB), "carol"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|\d\d-\d\d \d\d:\d\d", "WHEN"),
    (r"11h5\dm|12h\b", "12h"),
    (r"2 h 5\d min|2h5\dm", "3 h"),
    (r"\b(\d+ ?m(in)? ?)?[\d.]+ ?s\b", "N s"),
    (", waited N s", ""),
    (r"root(?= \d)", "dave"),
    (r"pid \d+", "pid N"),
    (r"\d+%", "N%"),
    (r"(?<=\S)  +", "  "),
]


class Transcript:
    def __init__(self, box):
        self._box, self._text = box, ""

    def type(self, line, in_its_shell=()):
        words = [*KEEP_GPU, *shlex.split(line)[1:]]
        terminal = Terminal(self._box, *words, columns=80, user=ALICE)
        for prompts, typed in enumerate(in_its_shell, 1):
            until(lambda prompts=prompts: terminal.screen.count(PROMPT) == prompts)
            terminal.type(f"{typed}\n")
        code = terminal.process.code
        self._text += f"$ {line}\n{terminal.screen}" + f"[exit {code}]\n" * bool(code)

    def check(self, name):
        text = re.sub(_VARYING[0][0], "", self._text.replace(f"{self._box.folder}/", ""))
        said = [line for line in text.splitlines() if not line.startswith("$ ")]
        for pattern, constant in _VARYING:
            text = re.sub(pattern, constant, text)
        path = Path(__file__).with_name(name)
        if os.environ.get("REWRITE"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")
        return said


def test_the_day(box, two_users):
    (box.folder / "train").write_text(TRAIN)
    (box.folder / ".bashrc").write_text(f"PS1='{PROMPT}'")
    (box.folder / ".hushlogin").touch()  # or Ubuntu's own start-up file greets
    box.env |= {"SHELL": "bash", "HOME": str(box.folder)}
    colleague, screen = box.hold("--gpus", "1", "--for", "3h", user=BOB), Transcript(box)
    screen.type("keep-gpu start --count 2 --vram 70GiB --wait --for 12h --name exp --settle 0.01")
    colleague.kill()
    screen.type("keep-gpu wait exp")
    screen.type("keep-gpu shell exp --need 20GiB", ["echo $CUDA_VISIBLE_DEVICES", "exit"])
    until(lambda: [gpu["held_bytes"] for gpu in box.holds()["exp"]["gpus"]] == [70 * GIB] * 2)
    screen.type("keep-gpu resize exp --count 1")
    for lr in (1, 2, 3, 4):
        options = f"--hold exp --need 20GiB --detach --name lr{lr}"
        screen.type(f"keep-gpu run {options} -- sh train {lr}")
    screen.type("keep-gpu status")
    (box.folder / "morning").touch()
    screen.type("keep-gpu wait 'lr*'")
    screen.type("keep-gpu logs lr2")
    screen.type("keep-gpu history")
    screen.type("keep-gpu rerun --failed --unfinished")
    box.run("wait", "lr*", expect=1, user=ALICE)
    until(lambda: list(holds := box.holds()) == ["exp"] and holds["exp"]["phase"] == "holding")
    screen.type("keep-gpu stop exp")
    screen.check("day.txt")


@pytest.mark.box(gpus=4)
def test_the_commonest_refusals(box, two_users):
    screen = Transcript(box)
    box.hold("--gpus", "0,1", "--for", "3h", "--name", "big", user=BOB)
    jobs = [box.job(2, gib=60, user=BOB), box.job(3, gib=60)]
    screen.type("keep-gpu start --count 2")
    screen.type("keep-gpu start --gpus 2")
    jobs[1].kill()
    screen.type("keep-gpu run --count 2 -- true")
    screen.type("keep-gpu start --vram 90GiB")
    screen.type("keep-gpu start --vram 20")
    screen.type("keep-gpu start --gpus 7")
    screen.type("keep-gpu stop big")
    screen.type("keep-gpu start --gpus 3 --name exp")
    screen.type("keep-gpu start --gpus 3 --name exp")
    screen.type("keep-gpu shell epx")
    screen.type("keep-gpu run -- true")
    screen.type("keep-gpu run --hold exp -- pyhton train.py")
    screen.type("keep-gpu run --hold exp --detach --name a -- sleep 170")
    screen.type("keep-gpu run --hold exp -- true")
    screen.type("keep-gpu run --hold exp --detach --name b -- true")
    screen.type("keep-gpu stop exp")
    screen.type("keep-gpu wait b")
    screen.type("keep-gpu run --hold exp --detach -- true")
    (box.folder / "limits.toml").write_text('max-duration = "12h"\nmax-gpus-per-user = 1')
    box.env["KEEP_GPU_LIMITS"] = "limits.toml"
    screen.type("keep-gpu start --for 2d")
    screen.type("keep-gpu start --count 1")
    assert max(map(len, screen.check("refusals.txt"))) <= 80


def test_the_bare_command_says_what_it_took_and_only_on_a_terminal(box):
    greeting = "Holding 2 GPUs with no end. Ctrl-C ends it. For help: keep-gpu --help"
    assert Terminal(box, *KEEP_GPU).shows(greeting).type("\x03").process.code == 0
    assert "Ctrl-C" not in box.hold().says("until it is stopped").err


@pytest.mark.box(gpus=0)
def test_a_long_help_starts_with_an_example_and_the_usual_options(box):
    lines = box.run("start", "--help", env={"COLUMNS": "80"}).out.splitlines()
    assert any(line.strip().startswith("keep-gpu start --count") for line in lines[:12])
    flags = [line.split()[0] for line in lines if line.startswith("  --")]
    assert flags[:5] == ["--count", "--vram", "--for", "--wait", "--name,"]
