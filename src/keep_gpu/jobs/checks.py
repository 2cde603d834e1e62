"""What can be known to fail before a job waits: its program, and what it asks of its hold."""

import errno
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.jobs.job import Job
from keep_gpu.machine.admission import limits
from keep_gpu.machine.holds import HoldClient
from keep_gpu.machine.ipc import protocol
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system import processes
from keep_gpu.system.notify import Listener
from keep_gpu.system.text import plural
from keep_gpu.units import format_duration, parse_time

_LITTLE_TIME_SECONDS = 30 * 60
_LONGEST_GRACE_SECONDS = 5 * 60  # enough for a checkpoint


class CannotRunError(KeepGPUError):
    """With a shell's exit codes: 127 if there is no such command, and 126 if it does not run."""

    def __init__(self, program: str, number: int | None) -> None:
        missing = number == errno.ENOENT
        cause = "command not found" if missing else os.strerror(number or 0)
        super().__init__(f"{program}: {cause}")
        self.exit_code = 127 if missing else 126
        self._arguments = (program, number)

    def __reduce__(self) -> tuple[object, ...]:
        """A runner sends it to the dispatcher."""
        return type(self), self._arguments


def check_program(
    program: str, folder: str = "", environment: Mapping[str, str] = os.environ
) -> None:
    if os.sep in program:
        path = os.path.join(folder, program)
        if not shutil.which(path):
            raise CannotRunError(program, errno.EACCES if os.path.exists(path) else errno.ENOENT)
    elif not any(
        shutil.which(os.path.join(folder or ".", each, program))
        for each in os.get_exec_path(environment)
    ):
        raise CannotRunError(program, errno.ENOENT)


def check_limits(job: Job) -> None:
    """Raises `NotPermittedError`."""
    if limit := limits.current().job_duration:
        limits.within(limit, job.settings.timeout, "a timeout")
        if job.settings.kill_after > _LONGEST_GRACE_SECONDS:
            most = format_duration(_LONGEST_GRACE_SECONDS)
            raise NotPermittedError(f"under {limit}, --kill-after may be {most} at most")


def check_hold(job: Job, hold: HoldStatus) -> Job:
    """The job, with what it must know of its hold should it ever go to the machine's queue."""
    if hold.for_job:
        raise SettingsError(f"{hold.name} is a job, and not a hold")
    if is_ending(hold):
        raise HoldEndedError(f"{hold.ending_words}, and starts no more jobs")
    gpus = len([gpu for gpu in hold.gpus if not gpu.leaving])
    if hold.has_gpus and (job.settings.count or 0) > gpus:
        raise NeverFitsError(
            f"the job needs {plural(job.settings.count or 0, 'GPU')}, and {hold.name} has "
            f"{gpus} for it; ask for fewer"
        )
    settings = replace(job.settings, simulate=len(hold.gpus) or 1 if hold.simulated else None)
    return replace(job, settings=replace(settings, hold_gpus=gpus if hold.has_gpus else None))


def is_ending(hold: HoldStatus) -> bool:
    return hold.phase in (Phase.DRAINING, Phase.STOPPING, Phase.ENDED)


def expiry_warning(job: Job, hold: HoldStatus) -> str | None:
    if hold.expires_at is None or job.settings.requeue:
        return None
    if (left := parse_time(hold.expires_at) - time.time()) >= max(
        _LITTLE_TIME_SECONDS, job.settings.timeout or 0
    ):
        return None
    return (
        f"{hold.name} ends in {format_duration(left)}, and starts no job after that; "
        f"add time with `keep-gpu extend {hold.name} 2h`"
    )


def listener_of(hold: HoldClient) -> Listener | None:
    """A hold's `--notify`, which hears of its jobs even once the hold has gone."""
    listener = hold.ask(protocol.GetListener(), Listener)
    if not listener.command:
        return None
    lines = os.fsdecode(processes.read(hold.status.pid or 0, "environ")).split("\0")
    pairs = (line.partition("=") for line in lines)
    return replace(listener, environment={name: value for name, _, value in pairs if name})
