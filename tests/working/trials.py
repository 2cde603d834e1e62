"""Detached jobs that a test can steer, and the processes behind them."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tests.support import until

# A trial notes its start, and then does as a file of its name says.
TRIAL = "echo $0 >> order; until [ -s $0 ]; do sleep 0.02; done; . ./$0"
OUT_OF_MEMORY = (
    "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB. GPU 0 has a "
    "total capacity of 80.00 GiB of which 2.00 GiB is free.' >&2; exit 1"
)
SUBMIT_MANY = """
import sys, keep_gpu
for name in sys.argv[2:]:
    keep_gpu.submit(["sh", "-c", sys.argv[1], name], hold="exp", name=name)
"""


def submit(box, name, *options, script=TRIAL, **how):
    return box.run("run", "--detach", "--name", name, *options, "sh", "-c", script, name, **how)


def submit_many(box, script, names):
    done = box.spawn(sys.executable, "-c", SUBMIT_MANY, script, *names)
    assert done.code == 0, done.err


def finish(box, name, script="true"):
    (box.folder / f"{name}.draft").write_text(script)
    (box.folder / f"{name}.draft").rename(box.folder / name)


def started(box):
    order = box.folder / "order"
    return order.read_text().split() if order.exists() else []


def history(box, *arguments):
    return {each["name"]: each for each in box.run("history", "--json", *arguments).json["history"]}


def outcomes(box, *arguments):
    """Of each name's latest use."""
    records = box.run("history", "--json", *arguments).json["history"]
    return {each["name"]: each["outcome"] for each in reversed(records) if each["kind"] == "job"}


def processes(box):
    """The command lines of all that run on this machine, by pid."""
    mark, found = f"KEEP_GPU_NAMESPACE={box.env['KEEP_GPU_NAMESPACE']}".encode(), {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")[:-1]
    return found


def detached(box, name):
    """The pids of the dispatcher, or of the runner or the hold that has this name."""
    wanted = ["keep_gpu.system.spawn", name]
    return [pid for pid, argv in processes(box).items() if argv[2:] == wanted]


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def reboot(box):
    """All processes end at once, and what they have stored is of an earlier boot."""
    until(lambda: kill(found := processes(box)) or not found)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in box.folder.glob("keep-gpu/*/*"):
        if path.parent.name == "history":
            path.write_text(path.read_text().replace(boot, "an-earlier-boot"))
        elif path.name.startswith(boot):
            path.rename(path.with_name(path.name.replace(boot, "an-earlier-boot")))
