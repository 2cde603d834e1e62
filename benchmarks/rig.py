"""What the benchmarks measure on, and with."""

import atexit
import compileall
import functools
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.gpus.base import Detail
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.monitor import Monitors
from tests.support import KEEP_GPU, ROOT, Box

FIRST, SECOND = "a2f9983", "102a3d6"  # the releases that some limits are set against


@dataclass(frozen=True)
class Contender:
    name: str
    argv: tuple[str, ...]
    env: dict[str, str]
    engine: str | None = None

    def start(self, box, gpus, gib=20, *options):
        numbers = ",".join(map(str, range(gpus)))
        argv = [*self.argv, "--gpu-ids", numbers, "--vram", f"{gib}GiB", *options]
        return box.spawn(*argv, env=self.env)


def ours(engine):
    return Contender(engine, (*KEEP_GPU, "--engine", engine), {}, engine)


@functools.cache
def release_source(commit):
    """From git history: a folder for PYTHONPATH, which lasts until exit."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
    folder = Path(tempfile.mkdtemp(prefix="keep-gpu-release-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)  # or each process may have to, for itself
    return folder / "src"


def first_release():
    """From git history, with the driver engine."""
    return Contender(FIRST, KEEP_GPU, {"PYTHONPATH": str(release_source(FIRST))})


def baseline(folder):
    """KeepGPU 1.0.0, installed apart because it has our import name. It shares our torch."""
    if not Path(folder, "keep_gpu").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, "keep-gpu==1.0.0"], check=True)
    argv = (sys.executable, "-c", "from keep_gpu.cli import app; app()")
    return Contender("KeepGPU 1.0.0", argv, {"PYTHONPATH": str(Path(folder).resolve())})


@contextmanager
def machine(gpus=2, **shape):
    """A simulated machine, or with 0 GPUs this one."""
    with closing(Box.create(gpus, **shape)) as box:
        yield box
    shutil.rmtree(box.folder, ignore_errors=True)


class Telemetry:
    """This machine's own GPUs."""

    def __init__(self):
        self.backend = find_backend()
        self.gpus = self.backend.gpus()
        self._monitors = Monitors(self.backend, self.gpus)
        self._free_at_first = [each.free_bytes for each in self.read()]

    def read(self):
        return self._monitors.read(Detail.FULL)

    def used(self):
        pairs = zip(self._free_at_first, self.read(), strict=True)
        return [before - now.free_bytes for before, now in pairs]


def seconds_until(condition, timeout=120):
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > timeout:
            return float("inf")
        time.sleep(0.002)
    return time.monotonic() - began


def cpu_seconds(pid):
    """All threads' time, in nanoseconds from the scheduler: clock ticks are too coarse."""
    stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


def cpu_percent(pid, seconds):
    before, began = cpu_seconds(pid), time.monotonic()
    time.sleep(seconds)
    return 100 * (cpu_seconds(pid) - before) / (time.monotonic() - began)


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def proportional_mib(pid):
    """Its memory, with each shared page divided among those that have it."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def samples(read, seconds, period):
    taken = []
    for _ in range(round(seconds / period)):
        time.sleep(period)
        taken.append(read())
    return taken
