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

MOST_RUNNERS = 8  # for one job. With the pauses between them, they outlast an upgrade


class Attempt(NamedTuple):
    """The latest runner that was started for a job."""

    number: int
    started_at: float
    is_starting: bool  # it has neither a place nor left, so it may not attend its job yet

    @property
    def retry_at(self) -> float:
        return self.started_at + 2.0 ** (self.number - 2) - 0.5


@dataclass(frozen=True)
class SpoolState:
    entries: Sequence[Entry]  # oldest first
    now: float
    attended: Collection[str] = ()  # the marks of the jobs that some process sees to
    attempts: Mapping[str, Attempt] = field(default_factory=dict)  # by the job's id
    ended_holds: Mapping[str, str] = field(default_factory=dict)  # how each has, by its id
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
    """Move the job to the machine's queue if it has asked for that, and else drop it."""

    job_id: str
    reason: str


@dataclass(frozen=True)
class TellEnd:
    """Nobody attends this taken job any more. If its record has no end, it is lost."""

    job_id: str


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
        TellEnd(entry.id)
        for entry in state.entries
        if entry.stage is Stage.TAKEN and mark_of(entry.id) not in state.attended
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
    if (reason := state.ended_holds.get(line[0].hold_id or "")) and not _has_runner(line, state):
        yield from (LeaveHold(entry.id, reason) for entry in line)
        return
    patient = []
    for entry in line:
        if state.now < (entry.give_up_at or math.inf):
            patient.append(entry)
        else:
            waited = format_duration(entry.wait_seconds or 0)
            yield Drop(entry.id, f"gave up after waiting {waited}", NotObtainedError.exit_code)
    if reason or not patient or _has_runner(patient, state):
        return
    first, last = patient[0], state.attempts.get(patient[0].id)
    if last and last.number >= MOST_RUNNERS:
        yield Drop(first.id, f"its runner ended {last.number} times; its log may say why", 1)
    elif not last or state.now >= last.retry_at:
        yield StartRunner(first.id)


def _has_runner(line: list[Entry], state: SpoolState) -> bool:
    """Not always for the first: a job that is requeued may be older than the one that has it."""
    starting = {job_id for job_id, attempt in state.attempts.items() if attempt.is_starting}
    return any(mark_of(each.id) in state.attended or each.id in starting for each in line)


def next_deadline(state: SpoolState) -> float:
    """When the passing of time alone calls for the next step."""
    times = [each.give_up_at or math.inf for each in state.entries if each.stage is Stage.WAITING]
    times += [attempt.retry_at for attempt in state.attempts.values()]
    return min((each for each in times if each > state.now), default=math.inf)
