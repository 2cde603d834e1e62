"""`keep-gpu run` as a wrapper that the job should not notice."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import KEEP_GPU, MIB, until
from tests.terminal import Terminal

COUNT_SIGNALS = """
import os, signal, sys, time
got = []
def note(number, _):
    got.append(signal.Signals(number).name)
    os.write(1, f"got {len(got)}\\n".encode())
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, note)
os.write(1, b"ready\\n")
while "SIGUSR1" not in got:
    time.sleep(0.01)
print("all:", *got)
"""


def outcome(box):
    report = json.loads((box.folder / "r.json").read_text())
    return report["outcome"], report["exit_code"]


def test_streams_arguments_descriptors_and_the_exit_code_pass_through(box):
    job = r"""cat; echo "$@"; cat <&5; printf '\377err' >&2; exit 7"""
    script = f'echo in | "$@" run sh -c {shlex.quote(job)} sh --debug -- -h 5<<< extra'
    done = box.spawn("bash", "-c", script, "bash", *KEEP_GPU)
    assert (done.code, done.out) == (7, "in\n--debug -- -h\nextra\n")
    assert done.err.startswith("\ufffderr\nkeep-gpu: failed (exit 7)")


def test_what_cannot_run_is_refused_before_any_waiting(box):
    box.hold()
    missing = box.run("run", "--wait", "--report", "r.json", "no-such-program", expect=127)
    assert "no-such-program: command not found" in missing.err
    assert outcome(box) == ("failed", 127)
    box.run("run", "--wait", "./r.json", expect=126)
    for path in ("missing/r.json", "."):
        assert (
            "cannot write the report"
            in box.run("run", "--wait", "--report", path, "true", expect=2).err
        )


def test_on_a_terminal_the_job_has_one_and_can_prompt(box):
    program = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print("\\x1b[31mred\\x1b[0m", os.isatty(2), os.get_terminal_size(2).columns, file=sys.stderr)
print("hello", input("name? "), file=sys.stderr)
while os.get_terminal_size(2).columns != 99:
    signal.sigtimedwait([signal.SIGWINCH], 0.02)
"""
    terminal = Terminal(box, *KEEP_GPU, "run", sys.executable, "-c", program)
    terminal.shows("\x1b[31mred\x1b[0m True 160\r\n").shows("name? ").type("you\n").shows(
        "hello you\r\n"
    )
    terminal.resize(99)
    assert terminal.process.code == 0


def test_each_signal_reaches_the_job_once(box):
    terminal = Terminal(box, *KEEP_GPU, "run", sys.executable, "-c", COUNT_SIGNALS).shows("ready")
    run = terminal.process

    def witness():
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        return set(children)

    steps = [
        lambda: terminal.type("\x03"),
        lambda: run.send(signal.SIGINT),
        lambda: os.killpg(run.pid, signal.SIGTERM),
        lambda: run.send(signal.SIGTERM),
        lambda: run.send(signal.SIGHUP),
    ]
    for number, step in enumerate(steps, 1):
        before = witness()
        step()
        terminal.shows(f"got {number}")
        until(lambda before=before: not before <= witness())  # run has dealt with it
    run.send(signal.SIGUSR1)
    terminal.shows("all: SIGINT SIGINT SIGTERM SIGTERM SIGHUP SIGUSR1\r\n")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("timeout", ("timeout", 124)), ("signal", ("cancelled", 143)), ("stop", ("cancelled", 143))],
)
def test_no_descendant_is_left_on_the_gpu(box, ending, expected):
    stubborn = f"trap '' TERM; exec {shlex.join(map(str, box.job_argv()))}"
    scrubbed = "env -i $(env | grep -E '^(GPUSIM|LD)_')"
    script = f"{scrubbed} setsid -f sh -c {shlex.quote(stubborn)}; exec sleep 170"
    limit = "5s" if ending == "timeout" else "1h"
    options = ["--name", "job", "--timeout", limit, "--kill-after", "0.2", "--report", "r.json"]
    run = box.start("run", *options, "sh", "-c", script)
    if ending == "signal":
        run.says("started").send(signal.SIGTERM)
    elif ending == "stop":
        run.says("started")
        assert "Left the job" in box.run("stop", "--all").err
        box.run("stop", "job")
    assert (run.code, outcome(box), box.used()) == (expected[1], expected, [0, 0])
    assert "started" in run.out


def test_a_job_that_ignores_its_timeout_is_killed(box):
    script = "trap 'echo TERM' TERM; while :; do sleep 0.05; done"
    done = box.run("run", "--timeout", "1", "--kill-after", "0.5", "sh", "-c", script, expect=124)
    assert done.out == "TERM\n"


def test_an_ending_before_the_job_starts_is_reported_too(box):
    box.hold()
    box.run("run", "--wait-timeout", "0.1", "--report", "r.json", "true", expect=75)
    assert outcome(box) == ("failed", 75)
    waiting = box.start("run", "--wait", "--report", "r.json", "true").reaches("queued")
    assert (waiting.send(signal.SIGINT).code, outcome(box)) == (130, ("cancelled", 130))


def test_what_a_job_leaves_in_the_background_lives_on_with_its_stderr(box):
    script = "(while [ ! -e go ]; do sleep 0.02; done; echo late >&2) &"
    done = box.run("run", "sh", "-c", script)
    assert "running in the background" in done.err
    (box.folder / "go").touch()
    until(lambda: done.err.endswith("late\n"))


def test_a_gigabyte_of_stderr_takes_no_memory(box):
    script = "head -c 1G /dev/zero >&2; grep VmHWM /proc/$PPID/status"
    done = box.run("run", "sh", "-c", script, stderr=subprocess.DEVNULL)
    assert int(done.out.split()[1]) * 1024 < 80 * MIB


def test_a_full_disk_does_not_change_the_jobs_result(box):
    assert "No space left" in box.run("run", "--report", "/dev/full", "true").err
    with open("/dev/full", "w") as full:
        box.run("run", "sh", "-c", "head -c 1M /dev/zero >&2 && exit 3", stderr=full, expect=3)


def test_a_child_of_the_job_gets_the_groups_term_only_once(box):
    script = f"{shlex.join([sys.executable, '-c', COUNT_SIGNALS])}; echo after"
    run = box.start("run", "--kill-after", "1", "--", "bash", "-c", script).says("ready")
    os.killpg(run.pid, signal.SIGTERM)
    assert (run.code, run.out) == (143, "ready\ngot 1\n")


def test_a_reader_that_has_stopped_reading_keeps_neither_the_gpu_nor_the_report(box):
    hold = box.hold("--gpus", "0", "--name", "exp")
    options = ["--hold", "exp", "--timeout", "0.5", "--report", "r.json"]
    run = box.start("run", *options, "sh", "-c", "exec yes >&2", stderr=subprocess.PIPE)
    hold.has_gpu("working")
    until((box.folder / "r.json").exists)
    assert outcome(box) == ("timeout", 124)
    until(lambda: not run.send(signal.SIGTERM).alive)
