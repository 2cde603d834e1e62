"""A hold's shell on a terminal, in real bash, zsh or fish with a user's start-up file."""

import itertools
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from keep_gpu.system import processes
from tests.support import KEEP_GPU, until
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
