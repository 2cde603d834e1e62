"""Detached jobs, from Python."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from keep_gpu import config
from keep_gpu.devices.pytorch.loader import in_users_program
from keep_gpu.errors import SettingsError
from keep_gpu.jobs.checks import job_settings, new_job
from keep_gpu.machine.holds import Handle
from keep_gpu.machine.ipc.protocol import Stop
from keep_gpu.parsers import GPUSelector, checked
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.reports.report_file import ReportFile
from keep_gpu.settings import HoldOptions, JobSettings, MaskStyle
from keep_gpu.status import HoldStatus
from keep_gpu.sweeps import submission
from keep_gpu.units import parse_seconds

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NOT_FOR_JOBS = ("duration", "idle_timeout", "yield_to", "relu_iterations", "hold_gpus")


class JobHandle:
    """One submitted job, never a later one of that name."""

    def __init__(self, status: HoldStatus) -> None:
        self._job, self.name = Handle(status), status.name

    def __repr__(self) -> str:
        return f"<job {self.name}>"

    def wait(self, timeout: str | float | None = None) -> HistoryRecord:
        """Its record, once it has ended. Raises `NotObtainedError` if time runs out first."""
        seconds = math.inf if timeout is None else checked("timeout", parse_seconds, timeout)
        record = self._job.wait(time.monotonic() + seconds)
        assert isinstance(record, HistoryRecord)
        return record

    def stop(self, reason: str | None = None) -> None:
        """Cancel it, whether it waits or runs."""
        self._job.stop(Stop(reason))


def submit(
    argv: Sequence[str | os.PathLike[str]],
    *,
    hold: str | None = None,
    gpu_ids: Iterable[GPUSelector] | str | None = None,
    count: int | None = None,
    need: str | int | None = None,
    timeout: str | float | None = None,
    kill_after: str | float = 10,
    mask: MaskStyle = "numbers",
    report: str | os.PathLike[str] | None = None,
    requeue: bool = False,
    **options: Unpack[HoldOptions],
) -> JobHandle:
    """Queue a command as `keep-gpu run --detach` does, with this folder, umask and environment."""
    if (
        isinstance(argv, str)
        or not argv
        or not all(isinstance(each, str | os.PathLike) for each in argv)
    ):
        raise SettingsError('argv: give the program and its arguments as text: ["python", "x.py"]')
    in_users_program.set()
    words = tuple(os.fspath(each) for each in argv)
    if any("\0" in word for word in words):
        raise SettingsError("argv: no argument can contain a NUL")
    arguments: dict[str, object] = {"gpu_ids": gpu_ids, "count": count, "hold": hold or None}
    arguments |= {"need": need, "timeout": timeout, "kill_after": kill_after}
    arguments |= {"mask": mask, "requeue": requeue}
    if report is not None:
        arguments["report"] = ReportFile(os.fspath(report)).check()
    given = {name: value for name, value in {**options, **arguments}.items() if value is not None}
    parsed = JobSettings.parse(given)  # so that an error names the argument
    for name in given.keys() & _NOT_FOR_JOBS:
        raise SettingsError(f"{name} is for holds, and not for jobs")
    values: config.Values = {config.FLAGS[name].key: getattr(parsed, name) for name in given}
    job = new_job(words, job_settings(values, values, queues=True))
    return JobHandle(submission.submit(job).status)
