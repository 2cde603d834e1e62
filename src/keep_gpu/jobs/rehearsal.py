"""Run the hand-over's race on a real GPU: is it held until a job comes, and free by then?

As a program, this module is the job. Its exit code tells what it has found.
"""

import functools
import os
import sys
import tempfile
from contextlib import closing
from typing import Literal

from keep_gpu.errors import KeepGPUError
from keep_gpu.gpus.base import GPU, Detail
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.monitor import Monitors
from keep_gpu.jobs.intake import new_job
from keep_gpu.jobs.run import Run
from keep_gpu.machine.registration import new_name
from keep_gpu.options import HoldSettings, JobSettings
from keep_gpu.system import spawn
from keep_gpu.units import GIB

Result = Literal["won", "lost", "freed first"]

_RESULTS: dict[int | None, Result] = {0: "won", 3: "lost", 4: "freed first"}
_MOST_BYTES = 20 * GIB


def race(gpu: GPU) -> Result:
    with tempfile.TemporaryDirectory() as state:  # it is no job for the user's history
        return spawn.call(functools.partial(_run_job, gpu), {"XDG_STATE_HOME": state})


def _run_job(gpu: GPU) -> Result:
    size = min(_MOST_BYTES, gpu.total_bytes // 2)
    options = {"gpu_ids": [gpu.index], "vram_to_keep": size, "target_utilization": 0}
    settings = JobSettings.parse(options | {"name": new_name("doctor")})
    os.chdir("/")
    os.environ.update(spawn.Install().starting({}))
    run = Run(new_job((sys.executable, "-m", __name__, str(size)), settings))
    run.execute()
    if result := _RESULTS.get(run.report.exit_code):
        return result
    raise run.error or KeepGPUError(f"the job for the hand-over has failed: {run.report}")


def _be_the_job(size: int) -> int:
    backend = find_backend(dedicated=True)
    (gpu,) = backend.gpus()
    with closing(Monitors(backend, [gpu])) as monitors:
        (before,) = monitors.read(Detail.BASIC)
    if before.free_bytes is None or (before.bytes_of(os.getppid()) or 0) < size:
        return 4
    with closing(backend.open_engine(gpu, HoldSettings())) as engine:
        return 0 if engine.free_bytes() > before.free_bytes + size // 2 else 3


if __name__ == "__main__":
    sys.exit(_be_the_job(int(sys.argv[1])))
