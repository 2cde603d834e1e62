"""Put a job into the spool. It is on disk, and the dispatcher has it, before this returns."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.jobs import checks
from keep_gpu.jobs.job import Job
from keep_gpu.machine import dispatchers, holds, spool
from keep_gpu.machine.holds import HoldClient
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.spool import Stage
from keep_gpu.reports import history
from keep_gpu.status import HoldStatus
from keep_gpu.sweeps.entry import Entry, Surroundings, line_of
from keep_gpu.system.notify import Listener

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 120  # the first in a line waits for its runner, which may have to load torch


def submit(job: Job, environment: Mapping[str, str]) -> protocol.Accepted:
    """Return once the job runs or has its place in line. If this raises, it has neither."""
    if job.folder is None:
        raise SettingsError("the folder that you are in has been deleted; change to another")
    checks.check_program(job.argv[0], job.folder, environment)
    checks.check_limits(job)
    hold = (
        holds.find(job.settings.hold, own=True, spooled=False).answering()
        if job.settings.hold
        else None
    )
    if hold:
        job = _check_hold(job, hold, environment)
    hold_pid, notify = hold.status.pid if hold else None, job.settings.notify
    holds_listener = checks.listener_of(hold) if hold else None
    entry = Entry(
        id=job.id,
        record=replace(job.to_record(), log=str(history.job_log(job.id))),
        began=job.began,
        line=line_of(job, hold_pid, environment),
        hold_pid=hold_pid,
        listener=Listener(notify, job.folder or "/") if notify else None,
        holds_listener=replace(holds_listener, environment=None) if holds_listener else None,
    )
    try:
        _store(entry, environment, holds_listener)
        accepted = _hand_in(entry)
    except BaseException:
        _withdraw(entry)
        raise
    for warning in accepted.warnings:
        log.warning("%s", warning)
    return accepted


def _check_hold(job: Job, hold: HoldClient, environment: Mapping[str, str]) -> Job:
    job = checks.check_hold(job, hold.status)
    if (
        job.settings.gpu_ids
        or environment.get(HOLD_VARIABLE, job.settings.hold) != job.settings.hold
    ):
        from keep_gpu.machine import borrowing  # only these need the driver, which is slow to load

        if environment == os.environ:
            borrowing.uuids_of(hold.status, job.settings.gpu_ids)
            borrowing.check_visible(hold.status, environment.get(HOLD_VARIABLE))
    if warning := checks.expiry_warning(job, hold.status):
        log.warning("%s", warning)
    return job


def _store(entry: Entry, environment: Mapping[str, str], holds_listener: Listener | None) -> None:
    holds_variables = holds_listener.environment if holds_listener else None
    try:
        Surroundings(dict(environment), entry.notify, holds_variables).write(entry.id)
        (log_file := history.job_log(entry.id)).parent.mkdir(parents=True, exist_ok=True)
        log_file.touch(0o600)
        entry.write(Stage.NEW)
    except OSError as error:
        raise SettingsError(
            f"cannot store the job in {spool.folder().parent}: {error.strerror}; make room there, "
            "or set XDG_STATE_HOME to another folder of yours"
        ) from None


def _hand_in(entry: Entry) -> protocol.Accepted:
    if (reply := dispatchers.ask_own(protocol.Submit(entry.id), _ANSWER_SECONDS)) is None:
        raise KeepGPUError("the dispatcher of your jobs does not answer, so the job is not queued")
    return protocol.read_reply(protocol.Accepted, reply, trusted=True)


def _withdraw(entry: Entry) -> None:
    """The dispatcher may have accepted it just now, as when Ctrl-C comes before its reply."""
    with suppress(KeepGPUError, OSError):
        if spool.move(entry.id, Stage.NEW, Stage.TAKEN) or not spool.has(entry.id, spool.scope()):
            discard(entry.id)
        else:
            with suppress(HoldEndedError):
                wanted = HoldStatus(name=entry.record.name, uid=os.geteuid(), id=entry.id)
                holds.find(wanted).stop(protocol.Stop("its submission was cut short"))


def discard(job_id: str) -> None:
    """Leave no trace of a job that was refused."""
    history.delete(job_id)
    for stage in Stage:
        spool.path(job_id, stage).unlink(missing_ok=True)


def lost_inputs(argv: tuple[str, ...]) -> Iterator[str]:
    """Warnings of input that a detached job cannot have. None of it is read."""
    import fcntl
    import termios

    with suppress(OSError):
        # An empty pipe is only how ssh, cron and CI start any command.
        if not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            yield "a detached job has no standard input, so it will not get what is piped in"
    for argument in argv[1:]:
        if any(folder in argument for folder in ("/dev/fd/", "/proc/self/fd/")):
            yield f"a detached job cannot read {argument}, which ends with this command; use a file"
