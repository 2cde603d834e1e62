"""A hold's events as log lines. A steady hold is quiet."""

import logging
import time

from keep_gpu.hold.events import (
    Draining,
    Ended,
    Event,
    Expiring,
    GPUChanged,
    Idle,
    LoanEnded,
    LoanStarted,
    Obtained,
    Queued,
    Remark,
    Resized,
    StopIsDue,
    Taken,
)
from keep_gpu.status import Cause, HoldStatus, LoanStatus, State
from keep_gpu.system.text import ordinal, plural
from keep_gpu.units import format_bytes, format_duration, parse_time

log = logging.getLogger(__name__)


def write(event: Event, hold: HoldStatus) -> None:
    if isinstance(event, GPUChanged) and event.error:
        log.debug("%s failed", event.gpu, exc_info=event.error)
    if line := describe(event, hold):
        log.log(*line)


def write_briefly(event: Event, hold: HoldStatus) -> None:
    """For a hold that is only the means to something else: just waits and warnings."""
    line = describe(event, hold)
    routine = line and line[0] < logging.WARNING and not isinstance(event, Queued)
    if not routine or log.isEnabledFor(logging.DEBUG):
        write(event, hold)


def describe(event: Event, hold: HoldStatus) -> tuple[int, str] | None:
    """The level and the text of an event's line, if it has one."""
    match event:
        case Queued(reason, place):
            return logging.INFO, queued(hold, place, reason)
        case Obtained():
            return logging.INFO, summary(event, hold)
        case GPUChanged():
            return _describe_change(event, hold)
        case Remark(text):
            return logging.WARNING, text
        case Resized():
            held = format_bytes(sum(gpu.held_bytes or 0 for gpu in hold.gpus))
            return logging.INFO, f"{hold.label} is resized: it has {_gpus(hold)}, with {held} held"
        case Taken():
            return logging.WARNING, f"{hold.label}: {hold.taken_notice or 'another user has come'}"
        case LoanStarted(loan):
            part = f"{format_bytes(loan.need_bytes)} " if loan.need_bytes else ""
            return logging.INFO, f"{_gpus(hold, loan)}: {part}lent to {_borrower(loan)}"
        case LoanEnded(loan):
            return logging.INFO, f"{_gpus(hold, loan)}: back from {_borrower(loan)}"
        case Idle(left):
            return (
                logging.WARNING,
                f"{hold.label} is idle, and ends in {format_duration(left)} unless it is used",
            )
        case StopIsDue(left, ending):
            return (
                logging.WARNING,
                f"in {format_duration(left)}, {hold.label} will be {ending.reason}",
            )
        case Expiring() if hold.waiting_jobs:
            return logging.WARNING, expiry_notice(hold)
        case Draining():
            return (
                logging.INFO,
                f"{hold.ending_words}, and ends when the work on it does{jobs_left(hold)}",
            )
        case Ended() if hold.waiting_jobs:
            return logging.WARNING, hold.ending_words + jobs_left(hold)
        case Ended(ending) if ending.cause is Cause.STOPPED and not hold.held_since:
            return logging.INFO, hold.ending_words  # no GPU says it
    return None


def queued(hold: HoldStatus, place: int | None, reason: str = "") -> str:
    where = f" on {hold.borrows_from}" if hold.borrows_from else ""
    text = f"{hold.name} is queued{where}" + (f", in {ordinal(place)} place" if place else "")
    return f"{text}: {reason}." if reason else f"{text}."


def expiry_notice(hold: HoldStatus) -> str:
    left = format_duration(parse_time(hold.expires_at) - time.time() if hold.expires_at else 0)
    waiting = (
        f", with {plural(hold.waiting_jobs, 'job')} still waiting" if hold.waiting_jobs else ""
    )
    if hold.due_stop:
        return f"in {left}, {hold.label} will be {hold.due_stop}{waiting}"
    return f"{hold.label} ends in {left}{waiting}; add time with `keep-gpu extend {hold.name} 2h`"


def jobs_left(hold: HoldStatus) -> str:
    """The end of a sentence about a hold's end, or nothing."""
    if not hold.waiting_jobs:
        return ""
    jobs = plural(hold.waiting_jobs, "waiting job")
    return f". It leaves {jobs}, which `keep-gpu rerun --unfinished` queues again"


def summary(event: Obtained, hold: HoldStatus) -> str:
    what = ",".join([str(event.gpus[0]), *(gpu.number for gpu in event.gpus[1:])])
    left = event.seconds_left
    if event.size.kind == "all":
        what += f" ({event.size})"
    until = "until it is stopped" if left is None else f"for {format_duration(left)}"
    if event.idle_timeout:
        until += f", or until it is unused for {format_duration(event.idle_timeout)}"
    return f"{hold.name} holds {what} {until}"


def _gpus(hold: HoldStatus, loan: LoanStatus | None = None) -> str:
    numbers = ",".join(str(gpu.index) for gpu in hold.gpus if not loan or gpu.uuid in loan.uuids)
    return f"simulated GPU {numbers}" if hold.simulated else f"GPU {numbers}"


def _borrower(loan: LoanStatus) -> str:
    return loan.command or "a block of its program"


def _describe_change(event: GPUChanged, hold: HoldStatus) -> tuple[int, str] | None:
    before, status = event.before, event.status
    text = f"{event.gpu}: {status.reason}"
    if status.state.holds_memory:
        text = f"{event.gpu}: {format_bytes(status.held_bytes)} held; {status.reason}"
    elif status.state.ended:
        text = f"{event.gpu}: {status.state}: {status.reason}"
    # Taking memory back is tried without end, so only its first failure is news.
    if status.attempts > before.attempts and (
        status.state is State.ALLOCATING or not before.attempts
    ):
        return logging.WARNING, text
    has_loan = any(status.uuid in loan.uuids for loan in hold.loans)  # which has its own lines
    if status.state is before.state or (status.state is State.YIELDED and has_loan):
        return None
    # A failure to start is raised to whoever asked for the hold. Later, nobody is asking.
    late_failure = status.state is State.FAILED and before.state is not State.ALLOCATING
    return logging.WARNING if late_failure else logging.INFO, text
