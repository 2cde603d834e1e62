"""Submit past jobs again, from their records."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.jobs.intake import outside_its_hold
from keep_gpu.machine import directory, spool_access
from keep_gpu.status import mark_of
from keep_gpu.storage import history, outcomes, spool
from keep_gpu.storage.history import Stored
from keep_gpu.storage.job import Job, read_job
from keep_gpu.sweeps import submission
from keep_gpu.system import processes
from keep_gpu.system.spawn import Inheritance, Install
from keep_gpu.system.text import is_pattern
from keep_gpu.units import now_text

log = logging.getLogger(__name__)

DEFAULT_SINCE_SECONDS = 7 * 86400
_SETTLE_SECONDS = 120  # the end of a hold may leave thousands of records to write


def select(
    names: Sequence[str], failed: bool, unfinished: bool, since: float | None
) -> list[Stored]:
    """The latest use of each name, if it is a job that has ended so. In the order of submission."""
    if spool.ids(*spool.Stage):  # so that each job that will not run is recorded as such
        spool_access.wake(_SETTLE_SECONDS)
    latest: dict[str, Stored] = {}
    for each in history.find(names):
        if each.is_own and (each.is_here or each.record.name in names):
            latest.setdefault(each.record.name, each)
    for name in names:
        if not is_pattern(name) and (name not in latest or latest[name].record.kind != "job"):
            raise SettingsError(f"there is no job {name!r}; `keep-gpu history` lists them")

    def is_wanted(each: Stored) -> bool:
        record, oldest = each.record, time.time() - (since or DEFAULT_SINCE_SECONDS)
        # One that is named in full may be of any age.
        if record.kind != "job" or (record.name not in names and record.last_heard < oldest):
            return False
        if failed or unfinished:
            return (failed and outcomes.has_failed(record)) or (
                unfinished and outcomes.is_unfinished(record)
            )
        return True

    return sorted(filter(is_wanted, latest.values()), key=lambda each: each.record.id)


def why_not_now(past: Stored) -> str | None:
    """For a job that would run beside itself."""
    if not past.record.is_over:
        where = "" if past.is_here else f" on {past.record.host}, unless it was lost there"
        return f"it is still {past.record.outcome}{where}"
    if past.record.outcome == history.LOST and (left := processes.marked(mark_of(past.record.id))):
        return f"its runner was killed, but {processes.describe(left)} still runs"
    return None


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
    return job.changed(**{**changes, "hold": hold}, wait=True, gpu_ids=gpu_ids)


def _takes_jobs(name: str) -> bool:
    hold = directory.own(name)
    return hold is not None and not (hold.seen.for_job or hold.seen.is_ending)


def submit_again(past: Stored, job: Job) -> None:
    # So that no dispatcher of another scope can start a job that reads as lost after all.
    for entry in spool.folder().glob(f"*.{spool.Stage.WAITING.value}.{mark_of(past.record.id)}-*"):
        entry.unlink(missing_ok=True)
    submission.submit(job)
    with suppress(OSError):  # the new job has its own copy
        history.environment_path(past.record.id).unlink()
