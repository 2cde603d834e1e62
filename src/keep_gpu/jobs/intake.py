"""Make a job from what was typed, and check all that can be known before it waits."""

import errno
import itertools
import logging
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace

from keep_gpu import config
from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.gpus import masks
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.jobs import named_files
from keep_gpu.machine import directory, limits, requests
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.registration import new_name
from keep_gpu.options import JobSettings
from keep_gpu.status import Cause, HoldStatus
from keep_gpu.storage import history
from keep_gpu.storage.job import Job
from keep_gpu.system import processes
from keep_gpu.system.notify import Listener
from keep_gpu.system.spawn import Inheritance, Install
from keep_gpu.system.text import plural
from keep_gpu.units import format_duration, parse_time

log = logging.getLogger(__name__)

# These tell of the machine's state, and not of a job.
PASSING = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)

_LITTLE_TIME_SECONDS = 30 * 60
_LONGEST_GRACE_SECONDS = 5 * 60  # enough for a checkpoint


# On a hold, these say which of its GPUs the job gets, and what the job is called. They must be
# typed, as a variable or a config file may be there to describe the hold itself.
_FOR_THE_LOAN = {"count", "gpus", "name", "note"}
_WITH_HOLD = _FOR_THE_LOAN | {"wait", "wait-timeout", "target", "notify"}


def new_job(argv: tuple[str, ...], settings: JobSettings) -> Job:
    """With this process's folder, environment, umask and limits."""
    _check_size(argv)
    try:
        folder: str | None = os.getcwd()
    except FileNotFoundError:
        folder = None
    umask = int(processes.status_field(os.getpid(), "Umask") or "22", 8)  # os.umask() would set it
    return Job(
        id=history.new_id(str(settings.name)),
        name=str(settings.name),
        argv=argv,
        folder=folder,
        options={"umask": umask},
        inheritance=Inheritance(),
        own_masks=masks.before_any_hold(os.environ),
        login=processes.login(),
        fingerprints=named_files.fingerprints(argv, folder),
        environment=dict(os.environ),
        install=Install(),
    ).asking_for(settings)


def _check_size(argv: tuple[str, ...]) -> None:
    """Against the kernel's limits on one string, and on all together with their pointers."""
    variables = (f"{name}={value}" for name, value in os.environ.items())
    room, longest = os.sysconf("SC_ARG_MAX"), 32 * os.sysconf("SC_PAGE_SIZE")
    for text in itertools.chain(argv, variables):
        room -= (size := len(os.fsencode(text[:longest])) + 1) + 8
        if size > longest or room < 0:
            raise SettingsError(
                "the command or its environment is too long for the kernel; pass the data in a file"
            )


def job_settings(values: config.Values, typed: config.Values, queues: bool) -> JobSettings:
    """By flag. `typed` are those of the `values` that were given for this job alone.

    `queues`: it waits unless it is told not to.
    """
    hold = typed.get("hold", os.environ.get(HOLD_VARIABLE)) or None
    values = {"target": 0} | values | {"hold": hold}
    if queues or values.get("requeue") or values.get("next"):
        values.setdefault("wait", True)
    if hold:
        of_holds = {option.key for option in config.HOLD_FLAGS.values()}
        for key in sorted((typed.keys() & of_holds) - _WITH_HOLD):
            raise SettingsError(
                f"--{key} does not go with the hold {hold!r}, which has its own settings"
            )
        values = {
            key: each for key, each in values.items() if key in typed or key not in _FOR_THE_LOAN
        }
    else:
        if values.get("requeue"):
            raise SettingsError("--requeue is for a job on a hold; name one with --hold")
        if typed.get("need", "all") != "all" and "vram" in typed:
            raise SettingsError(
                "--need is also the size that is held for the job; leave --vram out"
            )
        values = config.one_gpu_unless_told(values)
    settings = JobSettings.parse(config.by_python_name(values))
    name = settings.name or new_name("job")
    return replace(
        settings, name=name, duration=None, idle_timeout=None, give_way=None, yield_to=None
    )


def outside_its_hold(job: Job) -> Job:
    """A job from a hold's shell has that hold's mask, which must not follow it elsewhere."""
    environment = job.environment or {}
    own = masks.before_any_hold(environment) if job.own_masks is None else job.own_masks
    return replace(job, environment=masks.outside_any_hold(environment, own), own_masks=own)


class CannotRunError(KeepGPUError):
    """With a shell's exit codes: 127 if there is no such command, and 126 if it does not run."""

    def __init__(self, program: str, number: int | None) -> None:
        missing = number == errno.ENOENT
        cause = "command not found" if missing else os.strerror(number or 0)
        super().__init__(f"{program}: {cause}")
        self.exit_code = 127 if missing else 126
        self.may_pass = number in PASSING
        self._arguments = (program, number)

    def __reduce__(self) -> tuple[object, ...]:
        """A runner sends it to whoever has started it."""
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


def bound_to_its_hold(job: Job) -> tuple[Job, Handle]:
    """Its hold's name is resolved here, once. The job learns what it may need after that hold."""
    hold = directory.find(str(job.hold), own=True).answering()
    status = hold.seen
    if status.for_job:
        raise SettingsError(f"{status.name} is a job, and not a hold")
    if status.is_ending:
        raise HoldEndedError(f"{status.ending_words}, and starts no more jobs")
    # A hold that waits lists every GPU that it could take.
    gpus = len([gpu for gpu in status.gpus if not gpu.leaving])
    if not status.held_since and status.asked:
        gpus = status.asked.count or gpus
    if status.has_gpus and (count := job.settings.count or 0) > gpus:
        raise NeverFitsError(
            f"the job needs {plural(count, 'GPU')}, and {status.name} has {gpus} for it; "
            "ask for fewer"
        )
    listener = hold.ask(requests.GetListener(), Listener)
    job = replace(job, hold_id=hold.id, holds_listener=listener if listener.command else None)
    if warning := _expiry_warning(job, status):
        log.warning("%s", warning)
    simulate = len(status.gpus) or 1 if status.simulated else None
    return job.changed(simulate=simulate, hold_gpus=gpus or None), hold


def _expiry_warning(job: Job, hold: HoldStatus) -> str | None:
    if hold.expires_at is None or job.outlives(Cause.EXPIRED):
        return None
    if (left := parse_time(hold.expires_at) - time.time()) >= max(
        _LITTLE_TIME_SECONDS, job.settings.timeout or 0
    ):
        return None
    return (
        f"{hold.name} ends in {format_duration(left)}, and starts no job after that; "
        f"add time with `keep-gpu extend {hold.name} 2h`"
    )
