"""What the dispatcher is to do about the spool. Pure: no I/O, threads or clock.

It keeps a runner waiting for the first job of each line, so that to holds and to the machine's
queue a sweep is one ordinary request at a time. A sweep is the jobs on one hold, or those for the
machine, from one empty queue to the next.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from keep_gpu.errors import NotObtainedError
from keep_gpu.status import mark_of
from keep_gpu.storage.spool import Entry, Stage
from keep_gpu.units import format_duration

PATIENT_ATTEMPTS = 8  # with the pauses between them, they outlast an upgrade
LONGEST_RETRY_SECONDS = 15  # a job that cannot be started just now is tried for ever


class Attempt(NamedTuple):
    """The latest runner that was started for a job."""

    number: int
    started_at: float
    is_starting: bool  # it has neither a place nor left, so it may not attend its job yet

    @property
    def retry_at(self) -> float:
        return self.started_at + min(2.0 ** min(self.number - 2, 9) - 0.5, LONGEST_RETRY_SECONDS)


@dataclass(frozen=True)
class SpoolState:
    entries: Sequence[Entry]  # oldest first
    now: float
    attendants: Mapping[str, Collection[str]] = field(default_factory=dict)  # roles, by job's mark
    attempts: Mapping[str, Attempt] = field(default_factory=dict)  # by the job's id
    ended_holds: Collection[str] = ()  # their ids
    silent_holds: Collection[str] = ()  # they have yet to hear how many jobs wait for them


@dataclass(frozen=True)
class StartRunner:
    job_id: str


@dataclass(frozen=True)
class Drop:
    job_id: str
    reason: str
    exit_code: int


@dataclass(frozen=True)
class LeaveHold:
    """Move the job to the machine's queue if it outlives that end, and else drop it."""

    job_id: str
    hold_id: str


@dataclass(frozen=True)
class TellEnd:
    """Nobody attends this taken job any more. If its record has no end, it is lost."""

    job_id: str
    stage: Stage = Stage.TAKEN  # or cancelled, which its record is yet to say


@dataclass(frozen=True)
class ConcludeSweep:
    hold_id: str | None
    job_ids: tuple[str, ...]


Action = StartRunner | Drop | LeaveHold | TellEnd | ConcludeSweep


def lines_of(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    lines: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.stage is Stage.WAITING:
            lines.setdefault(entry.line, []).append(entry)
    return lines


def step(state: SpoolState) -> list[Action]:
    actions: list[Action] = [
        TellEnd(entry.id, entry.stage)
        for entry in state.entries
        if entry.stage in (Stage.TAKEN, Stage.CANCELLED)
        and mark_of(entry.id) not in state.attendants
    ]
    for line in lines_of(state.entries).values():
        actions += _serve(line, state)
    sweeps: dict[str | None, list[Entry]] = {}
    for entry in state.entries:
        sweeps.setdefault(entry.hold_id, []).append(entry)
    for hold_id, sweep in sweeps.items():
        if hold_id not in state.silent_holds and all(each.stage is Stage.ENDED for each in sweep):
            actions.append(ConcludeSweep(hold_id, tuple(each.id for each in sweep)))
    return actions


def _serve(line: list[Entry], state: SpoolState) -> Iterator[Action]:
    # A runner leaves when its hold ends. Until then it could take a job that is being moved.
    hold_id = line[0].hold_id or ""
    if (has_ended := hold_id in state.ended_holds) and not _is_attended(line, state):
        yield from (LeaveHold(entry.id, hold_id) for entry in line)
        return
    patient = []
    for entry in line:
        if state.now < (entry.give_up_at or math.inf):
            patient.append(entry)
        else:
            waited = format_duration(entry.wait_seconds or 0)
            yield Drop(entry.id, f"gave up after waiting {waited}", NotObtainedError.exit_code)
    if has_ended or not patient or _has_runner(patient, state):
        return
    first, last = patient[0], state.attempts.get(patient[0].id)
    if not last or state.now >= last.retry_at:
        yield StartRunner(first.id)


def _is_attended(entries: list[Entry], state: SpoolState) -> bool:
    starting = {job_id for job_id, attempt in state.attempts.items() if attempt.is_starting}
    return any(mark_of(each.id) in state.attendants or each.id in starting for each in entries)


def _has_runner(line: list[Entry], state: SpoolState) -> bool:
    """Not always for the first: a job that is requeued may be older than the one that has it."""
    # Submissions may follow each other for minutes, and must not keep the first waiting.
    others = [each for each in line[1:] if state.attendants.get(mark_of(each.id)) != {"submitter"}]
    return _is_attended([line[0], *others], state)


def next_deadline(state: SpoolState) -> float:
    """When the passing of time alone calls for the next step."""
    times = [each.give_up_at or math.inf for each in state.entries if each.stage is Stage.WAITING]
    times += [attempt.retry_at for attempt in state.attempts.values()]
    return min((each for each in times if each > state.now), default=math.inf)
