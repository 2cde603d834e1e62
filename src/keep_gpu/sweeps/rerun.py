"""Submit past jobs again, from their records."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from keep_gpu.errors import SettingsError
from keep_gpu.jobs import named_files
from keep_gpu.jobs.intake import outside_its_hold
from keep_gpu.machine import directory, spool_access
from keep_gpu.status import mark_of
from keep_gpu.storage import history, outcomes, spool
from keep_gpu.storage.history import Stored
from keep_gpu.storage.job import Job, read_job
from keep_gpu.sweeps import submission
from keep_gpu.system import files, processes
from keep_gpu.system.spawn import Inheritance, Install
from keep_gpu.system.text import is_pattern, matcher
from keep_gpu.units import now_text, parse_time

log = logging.getLogger(__name__)

DEFAULT_SINCE_SECONDS = 7 * 86400
_SETTLE_SECONDS = 120  # the end of a hold may leave thousands of records to write


class Candidate(NamedTuple):
    past: Stored
    passed_over: str | None  # why


@contextmanager
def claimed(
    names: Sequence[str], failed: bool, unfinished: bool, since: float | None
) -> Iterator[list[Candidate]]:
    """The jobs to queue again, in the order of submission. No other call has them meanwhile."""
    began = time.time()
    with ExitStack() as claim:
        with suppress(OSError):  # then nothing can be submitted either
            fcntl.flock(
                claim.enter_context((files.state_folder() / "rerun.lock").open("a")), fcntl.LOCK_EX
            )
        if spool.ids(*spool.Stage):  # so that each job that will not run is recorded as such
            spool_access.wake(_SETTLE_SECONDS)
        in_full = names if not any(map(is_pattern, names)) else ()  # they need no other records
        everything = [each for each in history.find(in_full) if each.is_own]
        attempts: dict[object, Stored] = {}  # the latest of each command
        for each in everything:
            attempts.setdefault(_command_of(each), each)
        yield [
            Candidate(
                each,
                _why_not_now(each, began)
                or (
                    None
                    if each.record.name in names
                    else _why_not_unasked(each, attempts[_command_of(each)], failed or unfinished)
                ),
            )
            for each in _select(everything, names, failed, unfinished, since)
        ]


def _select(
    everything: Sequence[Stored],
    names: Sequence[str],
    failed: bool,
    unfinished: bool,
    since: float | None,
) -> list[Stored]:
    """The latest use of each name, if it is a job that has ended so."""
    latest: dict[str, Stored] = {}
    matches, in_full = matcher(names or ["*"]), {*names}
    for each in everything:
        if matches(each.record.name) and (each.is_here or each.record.name in in_full):
            latest.setdefault(each.record.name, each)
    for name in names:
        if not is_pattern(name) and (name not in latest or latest[name].record.kind != "job"):
            raise SettingsError(f"there is no job {name!r}; `keep-gpu history` lists them")

    def is_wanted(each: Stored) -> bool:
        record, oldest = each.record, time.time() - (since or DEFAULT_SINCE_SECONDS)
        # One that is named in full may be of any age.
        if record.kind != "job" or (record.name not in in_full and record.last_heard < oldest):
            return False
        if failed or unfinished:
            return (failed and outcomes.has_failed(record)) or (
                unfinished and outcomes.is_unfinished(record)
            )
        return True

    return sorted(filter(is_wanted, latest.values()), key=lambda each: each.record.id)


def _command_of(job: Stored) -> object:
    return job.record.argv, job.record.folder


def _why_not_now(past: Stored, began: float) -> str | None:
    """For a job that would run beside itself, or that a call beside this one has queued."""
    if not past.record.is_over:
        where = "" if past.is_here else f" on {past.record.host}, unless it was lost there"
        return f"it is still {past.record.outcome}{where}"
    if (
        past.record.outcome != history.LOST
        and past.record.started_at
        and (past.ended_at or 0) > began
    ):
        return "it has only just ended"
    if past.record.outcome == history.LOST and (left := processes.marked(mark_of(past.record.id))):
        return f"its runner was killed, but {processes.describe(left)} still runs"
    return None


def _why_not_unasked(past: Stored, last_attempt: Stored, by_outcome: bool) -> str | None:
    """For a job that could overwrite later work, or would not run as it did."""
    if past.record.argv and last_attempt is not past and _came_after(last_attempt, past):
        return f"its command was submitted again as {last_attempt.record.name}"
    if by_outcome and not past.record.log:
        return "it ran in the foreground"
    if by_outcome and not files.exists(history.environment_path(past.record.id)):
        return "its environment is no longer kept"
    return None


def _came_after(attempt: Stored, past: Stored) -> bool:
    """Whether it was submitted after the other had ended."""
    # An id is finer than a second, but runs ahead once the clock has been set back.
    submitted_at = min(
        history.seconds_in(attempt.record.id), parse_time(attempt.record.queued_at) + 1
    )
    if past.record.outcome != history.LOST:
        return submitted_at > (past.ended_at or 0)
    # Nobody saw its end, which may have come with its boot, or at any time since its start.
    began, has_run = past.record.started_at, attempt.record.started_at
    return attempt.scope != past.scope or bool(
        began and has_run and submitted_at > parse_time(began) + 1
    )


def plan(past: Stored, changes: Mapping[str, Any], notify: str | None) -> Job:
    """A copy of the job, with a new id. `notify` is for one whose own command is gone."""
    job = read_job(past.record.id)
    if not (job.argv and job.folder):
        raise SettingsError(
            "it cannot be run again, as its record has no folder; those before 0.2.0 have none"
        )
    if job.environment is None:
        log.warning("%s: its environment is not kept, so it gets this command's", job.name)
        job = replace(job, environment=dict(os.environ), notify=notify)
    job = replace(
        outside_its_hold(job),
        id=history.new_id(job.name),
        login=processes.login(),
        fingerprints=named_files.fingerprints(job.argv, job.folder),
        queued_at=now_text(),
        began=time.monotonic(),
        inheritance=job.inheritance or Inheritance(),
        hold_id=None,
        holds_listener=None,
        install=Install(),
    )
    hold = changes.get("hold") or (job.hold if job.hold and _takes_jobs(job.hold) else None)
    # Its numbers may have been those of a hold's shell, or of a hold that has other GPUs now.
    if (job.hold and not hold) or (hold and job.settings.gpu_ids):
        job = job.on_machine()
    gpu_ids = None if "count" in changes else job.settings.gpu_ids
    return job.changed(**{**changes, "hold": hold}, wait=True, next=None, gpu_ids=gpu_ids)


def _takes_jobs(name: str) -> bool:
    hold = directory.own(name)
    return hold is not None and not (hold.seen.for_job or hold.seen.is_ending)


def submit_again(past: Stored, job: Job) -> None:
    # So that no dispatcher of another scope can start a job that reads as lost after all.
    if past.scope:
        spool.path(past.record.id, spool.Stage.WAITING, past.scope).unlink(missing_ok=True)
    submission.submit(job)
    with suppress(OSError):  # the new job has its own copy
        history.environment_path(past.record.id).unlink()
