"""Submit past jobs again, from their records."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.jobs.checks import is_ending
from keep_gpu.jobs.job import Job
from keep_gpu.machine import dispatchers, holds, spool
from keep_gpu.machine.ipc.protocol import Accepted
from keep_gpu.reports import history, outcomes
from keep_gpu.reports.history import Stored
from keep_gpu.sweeps.entry import Surroundings, read_surroundings
from keep_gpu.sweeps.submission import submit
from keep_gpu.system import marks, processes
from keep_gpu.system.text import is_pattern
from keep_gpu.units import now_text

log = logging.getLogger(__name__)

DEFAULT_SINCE_SECONDS = 7 * 86400


def select(
    names: Sequence[str], failed: bool, unfinished: bool, since: float | None
) -> list[Stored]:
    """The latest use of each name, if it is a job that has ended so. In the order of submission."""
    dispatchers.settle()
    latest: dict[str, Stored] = {}
    for each in history.find(names):
        if each.is_own and (each.is_here or each.record.name in names):
            latest.setdefault(each.record.name, each)
    for name in names:
        if not is_pattern(name) and (name not in latest or latest[name].record.kind != "job"):
            raise SettingsError(f"there is no job {name!r}; `keep-gpu history` lists them")

    def is_wanted(each: Stored) -> bool:
        record, seconds = each.record, since
        if record.name not in names:  # one that is named in full may be of any age
            seconds = since or DEFAULT_SINCE_SECONDS
        if record.kind != "job" or (seconds and record.last_heard < time.time() - seconds):
            return False
        if failed or unfinished:
            return (failed and outcomes.has_failed(record)) or (
                unfinished and outcomes.is_unfinished(record)
            )
        return True

    return sorted(filter(is_wanted, latest.values()), key=lambda each: each.id)


def why_not_now(past: Stored) -> str | None:
    """For a job that would run beside itself."""
    if not past.record.is_over:
        where = "" if past.is_here else f" on {past.record.host}, unless it was lost there"
        return f"it is still {past.record.outcome}{where}"
    if past.record.outcome == history.LOST and (left := marks.find(spool.mark_of(past.id))):
        return f"its runner was killed, but {processes.describe(left)} still runs"
    return None


def plan(past: Stored, changes: Mapping[str, Any], notify: str | None) -> tuple[Job, Surroundings]:
    """The new job, and what it runs in. `notify` is for one whose own command is gone."""
    if not (past.record.argv and past.record.folder):
        raise SettingsError(
            "it cannot be run again, as its record has no folder; those before 0.2.0 have none"
        )
    surroundings = read_surroundings(past.id)
    if surroundings is None:
        log.warning("%s: its environment is not kept, so it gets this command's", past.record.name)
        surroundings = Surroundings(dict(os.environ), notify)
    job = Job.from_record(history.new_id(past.record.name), past.record, surroundings.notify)
    former = job.settings.hold
    hold = changes.get("hold") or (former if former and _takes_jobs(former) else None)
    # Its numbers may have been those of a hold's shell, or of a hold that has other GPUs now.
    if (former and not hold) or (hold and job.settings.gpu_ids):
        job = job.on_machine()
    gpu_ids = None if "count" in changes else job.settings.gpu_ids
    settings = replace(job.settings, **{**changes, "hold": hold}, wait=True, gpu_ids=gpu_ids)
    return replace(job, settings=settings, queued_at=now_text()), surroundings.outside_its_hold()


def _takes_jobs(name: str) -> bool:
    own = [each.status for each in holds.find_all(name, spooled=False) if each.is_own]
    return any(not (each.for_job or is_ending(each)) for each in own)


def submit_again(past: Stored, job: Job, surroundings: Surroundings) -> Accepted:
    spool.withdraw_elsewhere(past.id)
    accepted = submit(job, surroundings.environment)
    with suppress(OSError, KeepGPUError):  # the new job has its own copy
        spool.environment_path(past.id).unlink()
    return accepted
