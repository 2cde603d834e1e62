"""Put a job into the spool. It is on disk, and runs or has its place, before this returns."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError, SettingsError
from keep_gpu.gpus import masks
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.hold.background import Started, await_start
from keep_gpu.jobs import intake
from keep_gpu.machine import registration, spool_access
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.requests import Place, Stop
from keep_gpu.status import HoldStatus
from keep_gpu.storage import history, spool
from keep_gpu.storage.job import Job
from keep_gpu.storage.outcomes import was_not_run
from keep_gpu.storage.spool import Entry, Stage
from keep_gpu.system import files, spawn
from keep_gpu.system.text import plural


def submit(job: Job) -> Started:
    """If this raises, the job will not run."""
    if job.folder is None:
        raise SettingsError("the folder that you are in has been deleted; change to another")
    if not os.path.isabs(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "/")):
        raise SettingsError("for a detached job, XDG_STATE_HOME must be an absolute path")
    intake.check_program(job.argv[0], job.folder, job.environment or {})
    intake.check_limits(job)
    if job.hold:
        job, hold = intake.bound_to_its_hold(job)
        _check_sees_its_gpus(job, hold.seen)
    elif job.settings.need_bytes or "vram_to_keep" in job.options:
        _check_can_fit(job)
    try:
        with spool_access.attend(job.id, "submitter"):  # so that the dispatcher starts no runner
            with spool_access.naming(job.name):
                if spool.waiting_named(job.name) or registration.is_registered(job.name):
                    raise registration.name_is_taken(job.name)
                _store(job)
            known = spool_access.place_of(job.id)
            ahead = _jobs_ahead(job, known or _place_in_spool(job))
            started = _queued_behind(job, ahead) if ahead else _start_first(job)
            if spool.is_waiting(job.id):
                if not known:  # first, as a dispatcher from this login makes a deputy needless
                    spool_access.revive()
                spool_access.appoint_deputy()
        if not (known and ahead):
            spool_access.wake()
    except OSError as error:
        _discard(job.id)
        raise SettingsError(
            f"cannot store the job in {spool.folder().parent}: {error.strerror}; make room there, "
            "or set XDG_STATE_HOME to another folder of yours"
        ) from None
    except KeyboardInterrupt:
        Handle.of(job.id).stop(Stop("its submission was cut short"))
        raise
    _check_has_not_given_up(job)
    return started


def _check_sees_its_gpus(job: Job, hold: HoldStatus) -> None:
    shell_of = (job.environment or {}).get(HOLD_VARIABLE, job.hold)
    if (job.settings.gpu_ids or shell_of != job.hold) and job.environment == dict(os.environ):
        from keep_gpu.machine import loan_client  # it loads the driver, which is slow

        loan_client.uuids_of(hold, job.settings.gpu_ids)
        loan_client.check_visible(hold, shell_of)


def _check_can_fit(job: Job) -> None:
    """Behind a job of another size, it would hear that only at its turn."""
    from keep_gpu.controller.reservation import check_fit  # these load the driver too
    from keep_gpu.gpus.detect import find_backend

    if job.environment == dict(os.environ):
        gpus = find_backend(job.settings.simulate).gpus()
        check_fit(max(gpus, key=lambda gpu: gpu.total_bytes), job.settings.held_size)


def _place_in_spool(job: Job) -> Place:
    waiting, line = [each for each in spool.entries() if each.stage is Stage.WAITING], _line_of(job)
    return Place(sum(each.line == line and each.id < job.id for each in waiting), len(waiting))


def _jobs_ahead(job: Job, place: Place) -> int:
    """If there is no room for it, this raises, and it leaves no trace."""
    if place.waiting > spool.MOST_WAITING:
        refusal = (
            f"you have {spool.MOST_WAITING:,} jobs waiting, which is the most; submit more later"
        )
    elif place.ahead and not job.settings.wait:
        refusal = "other jobs of yours are ahead of it; queue for it with --wait"
    else:
        return place.ahead
    _discard(job.id)
    raise NotObtainedError(refusal)


def _queued_behind(job: Job, ahead: int) -> Started:
    status = job.waiting_status()
    if job.hold:
        words, settings = status.queued_words(ahead + 1), job.settings
        if ahead == 1 and (settings.hold_gpus or 0) > 1 and not settings.asked_count:
            words += "\nEach borrows all its hold's GPUs; with --count 1 they run side by side."
        return Started(status, words)
    return Started(status, f"{job.name} is queued, behind {plural(ahead, 'job')} of yours.")


def _start_first(job: Job) -> Started:
    """Only its runner can tell whether it is refused. A job that is, leaves no trace."""
    try:
        return start_runner(job, submitter_waits=True)
    except KeepGPUError as refusal:
        if isinstance(refusal, HoldEndedError) and job.settings.requeue:  # the dispatcher moves it
            return Started(
                job.waiting_status(), f"{job.name} is queued for the machine: {refusal}."
            )
        with spool_access.moving(job.id):
            is_ours = spool.take(job.id)
        if is_ours:
            _discard(job.id)
        else:  # its record may say better why, once whoever has dropped it is done
            with spool_access.moving(job.id):
                _check_has_not_given_up(job)
        raise


def _check_has_not_given_up(job: Job) -> None:
    if job.settings.wait_timeout and (record := history.load(job.id)) and was_not_run(record):
        raise NotObtainedError(record.reason)


def start_runner(job: Job, submitter_waits: bool = False) -> Started:
    """Return once the job runs or has its place with its lender. If this raises, it has neither."""
    main, task = "keep_gpu.sweeps.runner:main", (job.id, submitter_waits)
    log = history.job_log(job.id)
    child = spawn.Child(main, job.name, task, log, job.environment or {}, job.install)
    return await_start(child) if submitter_waits else await_start(child, lambda warning: None)


def _store(job: Job) -> None:
    """It waits only once all its files are there. If this raises, it has none."""
    try:
        job.store_private()
        spool.write(replace(_entry_of(job), stage=Stage.TAKEN))  # or its record would read as lost
        history.store(job.record(detached=True), job.public)
        files.point(spool.name_link(job.name), job.id)
        spool.move(job.id, Stage.TAKEN, Stage.WAITING)
    except BaseException:
        _discard(job.id)
        raise


def move_to_machine(job: Job) -> None:
    """For a job with no runner. It waits throughout, so a move that is cut short is made again."""
    job = intake.outside_its_hold(job.on_machine())
    with spool_access.moving(job.id):
        if spool.is_waiting(job.id):
            job.store_private()
            history.store(job.record(detached=True), job.public)
            spool.write(_entry_of(job))


def _entry_of(job: Job) -> Entry:
    timeout = job.settings.wait_timeout
    return Entry(
        job.id,
        _line_of(job),
        job.hold_id,
        timeout,
        timeout and job.began + timeout,
        job.login,
        bool(job.settings.requeue),
    )


def _line_of(job: Job) -> str:
    """For the machine, those have one line that compete for the same GPUs in the same way.

    Each line costs a process, so sizes do not count: a sweep may have another for each job.
    """
    request, seen = job.settings, sorted(masks.masks_in(job.environment or {}).items())
    wanted = request.count, request.gpu_ids, request.share, request.simulate, not request.need_bytes
    line = job.hold_id or f"{zlib.crc32(ascii((wanted, seen)).encode()):08x}"
    return f"{line} next" if request.next else line  # so it has a runner, which passes the others'


def _discard(job_id: str) -> None:
    for stage in Stage:
        with suppress(OSError):
            spool.remove(job_id, stage)
    with suppress(OSError):
        history.delete(job_id)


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
