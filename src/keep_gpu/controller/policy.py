"""What one GPU's thread does next. Pure: no I/O, no threads, no clock."""

import math
from enum import Enum, auto
from typing import NamedTuple

from keep_gpu.gpus.base import CONTEXT_BYTES, Reading
from keep_gpu.options import NEVER_BACK_OFF, HoldSettings
from keep_gpu.status import State

WORKING_CHECK_SECONDS = 0.25

_LENT_CHECK_SECONDS = 0.4
_ROUNDING_POINTS = 1  # the telemetry gives whole percents
_VISIBILITY_MARGIN_POINTS = 5


class Step(Enum):
    STAY = auto()
    RESERVE = auto()  # grow or shrink to what is wanted
    FREE = auto()
    CLOSE = auto()  # the context too
    OPEN = auto()  # only the context
    BEGIN_LENT = auto()  # the owner's work has the room, so the hold counts as yielded to it
    GIVE_UP = auto()


class LoanTerms(NamedTuple):
    """What to do while the memory, or a part of it, is lent."""

    reason: str
    lent_bytes: float = math.inf  # the hold keeps the rest
    target: float = 0  # utilization to keep up meanwhile
    vacate: bool = False  # give the context up too, while anybody else shows on the GPU
    alone: bool = False  # give it up in any case, as the GPU takes one process only
    ids: frozenset[int] = frozenset()  # so that each new loan gets a fresh look at the GPU
    for_shell: bool = False  # whatever comes to the GPU is the owner's program, and no job
    open_ended: bool = False  # no job or block is among the loans
    gated: bool = False  # a job's runner looks out for arrivals, so we need not
    borrowers: frozenset[int | None] = frozenset()  # the pids with a need. None: any of the owner's
    programs: frozenset[int] = frozenset()  # those that borrow for their own process


class Memory(NamedTuple):
    """How our reservation stands."""

    context_open: bool = False
    held_bytes: int = 0
    wanted_bytes: int = 0  # the hold's size, less what is lent
    ever_held: bool = False
    has_tried: bool = False  # since the wanted amount last changed
    attempts: int = 0  # that have failed in a row
    attempted_at: float = 0
    shortfall_bytes: int | None = None
    problem: str = ""  # with the last attempt


class Facts(NamedTuple):
    memory: Memory
    reading: Reading
    own_duty: tuple[float, float] = (0, 0)  # the least and the most that the reading may include
    others_share: float | None = None  # from per-process figures, where they can be trusted
    yielded_to: str | None = None  # a process that we yield to
    yields_to_stranger: bool = False  # one of those is not known to be the owner's
    other_users_process: str | None = None  # another user's process, which arrived after us
    owners_work_bytes: int = 0  # of the programs that we would yield to, were they not there first
    others_present: bool | None = None  # whether any other process shows on the GPU
    loan: LoanTerms | None = None


class Plan(NamedTuple):
    state: State = State.ALLOCATING
    reason: str = "reserving memory"
    step: Step = Step.STAY
    duty: float = 0  # percent of the time in which to run batches
    other: float | None = None  # our estimate of other work
    pause: float = 0  # until the next look
    occupied_at: float | None = None  # when we last saw a stranger who keeps us yielded
    capped: bool = False  # the duty is below the target, so that a job can be seen


def decide(settings: HoldSettings, last: Plan, facts: Facts, now: float) -> Plan:
    memory, loan = facts.memory, facts.loan
    if loan and not memory.wanted_bytes:
        return _lend(settings, last, facts, loan)
    if not memory.ever_held:
        if _owner_has_the_room(settings, facts):
            return Plan(step=Step.BEGIN_LENT)
        return _first_reservation(settings, memory, now)
    if facts.yielded_to or not memory.held_bytes:
        return _yield(settings, last, facts, now)
    retry_is_due = memory.attempts and now >= memory.attempted_at + settings.interval
    if retry_is_due or not memory.has_tried:
        return last._replace(step=Step.RESERVE)
    if loan and not loan.open_ended:
        plan = _beside_job(settings, last, facts, loan)
    else:
        plan = _keep_busy(settings, last, facts, settings.target_utilization)
    short = f"cannot hold more yet: {memory.problem}; {plan.reason}"
    return plan._replace(reason=short) if memory.attempts else plan


def _owner_has_the_room(settings: HoldSettings, facts: Facts) -> bool:
    free, work = facts.reading.free_bytes, facts.owners_work_bytes
    if free is None or not work:
        return False
    wanted = facts.memory.wanted_bytes + CONTEXT_BYTES * (not facts.memory.context_open)
    return settings.vram_to_keep.kind == "all" or free < wanted <= free + work + CONTEXT_BYTES


def _first_reservation(settings: HoldSettings, memory: Memory, now: float) -> Plan:
    if not memory.attempts:
        return Plan(step=Step.RESERVE)
    most = settings.max_allocation_retries + 1
    reason = f"attempt {memory.attempts} of {most}: {memory.problem}"
    if memory.attempts >= most:
        return Plan(State.ALLOCATING, reason, Step.GIVE_UP)
    return _retry(State.ALLOCATING, reason, memory.attempted_at + settings.interval - now)


def _retry(state: State, reason: str, seconds_left: float) -> Plan:
    if seconds_left > 0:
        return Plan(state, reason, pause=seconds_left)
    return Plan(state, reason, Step.RESERVE)


def _lend(settings: HoldSettings, last: Plan, facts: Facts, loan: LoanTerms) -> Plan:
    if facts.memory.held_bytes:
        return Plan(State.YIELDED, loan.reason, Step.FREE)
    if facts.memory.context_open and (loan.alone or (loan.vacate and facts.others_present)):
        return Plan(State.YIELDED, loan.reason, Step.CLOSE)
    # Between a job's GPU processes the card would look free to those who do not use keep-gpu.
    looks_empty = not facts.memory.context_open and facts.others_present is False
    if looks_empty and not loan.alone and last.step is not Step.OPEN:
        return Plan(State.YIELDED, loan.reason, Step.OPEN)
    return _beside_job(settings, last, facts, loan)


def _beside_job(settings: HoldSettings, last: Plan, facts: Facts, loan: LoanTerms) -> Plan:
    if loan.target and facts.memory.context_open:
        busy = _keep_busy(settings, last, facts, loan.target)
        return Plan(State.YIELDED, loan.reason, duty=busy.duty, other=busy.other, pause=busy.pause)
    pause = min(settings.interval, _LENT_CHECK_SECONDS)
    return Plan(State.YIELDED, loan.reason, other=facts.reading.utilization, pause=pause)


def _yield(settings: HoldSettings, last: Plan, facts: Facts, now: float) -> Plan:
    memory, other = facts.memory, facts.reading.utilization
    pause = min(settings.interval, WORKING_CHECK_SECONDS)
    stranger = None if settings.share else facts.other_users_process
    if process := facts.yielded_to or stranger:
        reason = f"lent to {process}" if facts.yielded_to else f"left to {process}"
        step = Step.FREE if memory.held_bytes else Step.STAY
        # Another user's loop may have gaps. The owner's next program gets the memory again.
        if stranger or facts.yields_to_stranger:
            return Plan(State.YIELDED, reason, step, other=other, pause=pause, occupied_at=now)
        plan = _keep_busy(settings, last, facts, settings.target_utilization * memory.context_open)
        return plan._replace(state=State.YIELDED, reason=reason, step=step, pause=pause)
    if last.occupied_at is not None and now - last.occupied_at < settings.settle:
        reason = "the GPU is clear, and will be taken back if it stays so"
        return Plan(State.YIELDED, reason, other=other, pause=pause, occupied_at=last.occupied_at)
    if not memory.attempts:
        return Plan(State.YIELDED, "taking the memory back", Step.RESERVE)
    reason = f"cannot take the memory back yet: {memory.problem}"
    return _retry(State.YIELDED, reason, memory.attempted_at + settings.interval - now)


def _keep_busy(settings: HoldSettings, last: Plan, facts: Facts, target: float) -> Plan:
    other = estimate_other_work(last.other, facts)
    threshold = settings.busy_threshold
    duty, capped = 0.0, False
    if not target:
        reason = "holding memory only"
    elif threshold == NEVER_BACK_OFF:
        duty, reason = target, f"running batches {target:g}% of the time, whatever else runs"
    elif other is None and facts.reading.shows_one_process:
        duty, reason = target, "utilization is unknown, but no other process is on the GPU"
    elif other is None:
        cause = facts.reading.error or "other processes may be on the GPU"
        reason = f"utilization is unknown: {cause}"
    elif other >= threshold:
        reason = f"other work uses {other:.0f}%, and the busy threshold is {threshold:g}%"
    elif target - other < _ROUNDING_POINTS:
        reason = f"other work uses {other:.0f}%, which meets the target of {target:g}%"
    else:
        duty, reason = target - other, f"topping utilization up to {target:g}%"
        if facts.others_share is None and duty > (cap := duty_cap(threshold, target)):
            duty, capped = cap, True
            reason = f"batches are capped at {cap:g}% of the time, so that an arriving job shows"
    pause = min(settings.interval, WORKING_CHECK_SECONDS) if duty else settings.interval
    state = State.WORKING if duty else State.RESTING
    return Plan(state, reason, duty=duty, other=other, pause=pause, capped=capped)


def duty_cap(threshold: float, target: float) -> float:
    """The most duty that still leaves room, below 100%, for enough other work to stop us."""
    if threshold == NEVER_BACK_OFF:
        return 100
    return max(_VISIBILITY_MARGIN_POINTS, 100 - min(threshold, target) - _VISIBILITY_MARGIN_POINTS)


def estimate_other_work(previous: float | None, facts: Facts) -> float | None:
    """Total utilization less our own.

    A reading covers an unknown stretch of the recent past, so our part of it is known only as a
    range, and other work likewise. The estimate moves only as far as that range forces it to.
    Subtracting our present duty instead would make each correction look like new work.
    """
    total = facts.reading.utilization
    if total is None:
        return None
    own_least, own_most = facts.own_duty
    least = total - own_most - (_ROUNDING_POINTS if own_most else 0)
    bounded = min(max(previous or 0, least), total - own_least)
    return max(bounded, facts.others_share or 0, 0)
