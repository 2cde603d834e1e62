"""The events of a hold's step, each with its one sentence. Pure."""

import logging

from keep_gpu.controller.controller import Report
from keep_gpu.hold.book import Book
from keep_gpu.hold.events import Event
from keep_gpu.hold.loans import Loan
from keep_gpu.status import Cause, GPUStatus, State, is_deliberate
from keep_gpu.system.text import plural, printable
from keep_gpu.units import format_bytes, format_duration


def obtained(book: Book) -> Event:
    first, *others = (report.gpu for report in book.active)
    what, settings = ",".join([str(first), *(gpu.number for gpu in others)]), book.settings
    if settings.vram_to_keep.kind == "all":
        what += f" ({settings.vram_to_keep})"
    duration = book.expiry.duration
    until = "until it is stopped" if duration is None else f"for {format_duration(duration)}"
    if settings.idle_timeout:
        until += f", or until it is unused for {format_duration(settings.idle_timeout)}"
    if settings.give_way:
        until += f", and gives way once idle for {format_duration(settings.give_way)}"
    return Event("obtained", f"{book.name} holds {what} {until}")


def gpu_changed(book: Book, before: GPUStatus, report: Report) -> Event:
    """For a new state, or a failed attempt to reserve."""
    status, level = report.status, logging.INFO
    text = f"{report.gpu}: {status.reason}"
    if status.state.holds_memory:
        text = f"{report.gpu}: {format_bytes(status.held_bytes)} held; {status.reason}"
    elif status.state.ended:
        text = f"{report.gpu}: {status.state}: {status.reason}"
    # Taking memory back is tried without end, so only its first failure is news.
    is_retried = status.state is State.ALLOCATING or not before.attempts
    has_loan = any(status.uuid in loan.uuids for loan in book.lent.values())
    if status.attempts > before.attempts and is_retried:
        level = logging.WARNING
    elif status.state is before.state or (status.state is State.YIELDED and has_loan):
        level = logging.DEBUG  # a loan has its own events
    elif status.state is State.FAILED and before.state is not State.ALLOCATING:
        level = logging.WARNING  # a failure to start is raised to whoever asked for the hold
    return Event("gpu", text, level, (status.uuid,), report.error)


def lost(book: Book, report: Report) -> Event:
    """The log has the GPU's own change."""
    text = f"{book.outline().label} has lost GPU {report.gpu.index}: {report.status.reason}"
    return Event("lost", text, logging.DEBUG, (report.gpu.uuid,))


def taken(book: Book) -> Event:
    hold = book.outline()
    visited = [gpu for gpu in hold.gpus if gpu.other_users]
    text = f"{hold.label}: {'; '.join(str(gpu.taken_notice) for gpu in visited)}"
    return Event("taken", text, logging.WARNING, tuple(gpu.uuid for gpu in visited))


def resized(book: Book) -> Event:
    held = format_bytes(sum(report.status.held_bytes for report in book.reports.values()))
    has = f"it has {_gpus(book, tuple(book.reports))}, with {held} held"
    return Event("resized", f"{book.outline().label} is resized: {has}")


def wanted(book: Book) -> Event:
    idle = tuple(report.gpu.uuid for report in book.idle)
    return Event("wanted", book.outline().wanted_words, logging.WARNING, idle)


def gave_way(book: Book, uuids: tuple[str, ...]) -> Event:
    users = printable(" and ".join(dict.fromkeys(book.allotted[uuid] for uuid in uuids)))
    what = f"{_gpus(book, uuids)} to {users}"
    text = f"{book.outline().label} gives {what}, and is first in line to have it back"
    return Event("resized", text, logging.WARNING, uuids)


def lent(book: Book, loan: Loan) -> Event:
    part = f"{format_bytes(loan.request.need_bytes)} " if loan.request.need_bytes else ""
    text = f"{_gpus(book, loan.uuids)}: {part}lent to {_borrower(loan)}"
    return Event("lent", text, uuids=loan.uuids)


def returned(book: Book, loan: Loan) -> Event:
    text = f"{_gpus(book, loan.uuids)}: back from {_borrower(loan)}"
    return Event("returned", text, uuids=loan.uuids)


def expiring(book: Book, now: float) -> Event:
    hold = book.outline()
    level = logging.WARNING if hold.waiting_jobs else logging.DEBUG
    active = tuple(report.gpu.uuid for report in book.active)
    return Event("expiring", hold.expiry_words(book.seconds_left(now) or 0), level, active)


def stop_is_due(book: Book, seconds: float, reason: str) -> Event:
    text = f"in {format_duration(seconds)}, {book.outline().label} will be {reason}"
    return Event("expiring", text, logging.WARNING)


def idle(book: Book, seconds_left: float) -> Event:
    ends = f"ends in {format_duration(seconds_left)} unless it is used"
    return Event("idle", f"{book.outline().label} is idle, and {ends}", logging.WARNING)


def draining(book: Book) -> Event:
    return Event("draining", book.outline().draining_words + _jobs_left(book))


def ended(book: Book) -> Event:
    ending = book.life.ending
    assert ending
    level = logging.DEBUG  # each GPU has said so, or the error is raised
    if book.waiting_jobs:
        level = logging.WARNING
    elif ending.cause is Cause.STOPPED and not book.was_held:
        level = logging.INFO
    text = book.outline().ending_words + _jobs_left(book)
    if ending.error and not book.was_held:
        return Event("gave_up", text, level, error=ending.error)
    return Event("ended", text, level, error=ending.error)


def _jobs_left(book: Book) -> str:
    if not book.waiting_jobs:
        return ""
    jobs = plural(book.waiting_jobs, "waiting job")
    if not (book.life.ending and is_deliberate(book.life.ending.cause)):
        return f". It leaves {jobs} to the machine's queue, except any with --no-requeue"
    return " ".join([".", *book.jobs_left.of_jobs()]).removesuffix(".")


def _gpus(book: Book, uuids: tuple[str, ...]) -> str:
    numbers = ",".join(str(each.gpu.index) for uuid, each in book.reports.items() if uuid in uuids)
    return f"simulated GPU {numbers}" if book.simulated else f"GPU {numbers}"


def _borrower(loan: Loan) -> str:
    return loan.status.command or "a block of its program"
