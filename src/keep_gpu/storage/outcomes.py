"""How a job or a hold went: as a kind to select by, in words, and as `--notify` hears it."""

import signal
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from keep_gpu.status import Cause, how_it_ended
from keep_gpu.storage.history import LOST, HistoryRecord
from keep_gpu.system.notify import Listener
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes, format_duration

OF_JOBS = ("completed", "failed", "oom", "timeout", "cancelled", LOST, "not_run")

# The `cause` of a job that was cancelled
BY_NAME, BY_STOP_ALL, BY_KEYBOARD, BY_SIGNAL = "stopped", "stop_all", "interrupted", "signal"

_SHUTDOWN_CODES = (128 + signal.SIGTERM, 128 + signal.SIGHUP)

_TALLY_WORDS = {"oom": "out of memory", "timeout": "timed out", "not_run": "not run"}


def cause_of_stop(by_name: bool) -> str:
    return BY_NAME if by_name else BY_STOP_ALL


def was_not_run(record: HistoryRecord) -> bool:
    """A lost job may have started just before its runner was killed, so it is not one of these."""
    return (
        record.kind == "job" and record.outcome in ("failed", "cancelled") and not record.started_at
    )


def has_failed(record: HistoryRecord) -> bool:
    """Whether it is a job that ran, and then failed, ran out of memory or timed out."""
    ran = record.kind == "job" and record.started_at is not None
    return ran and record.outcome in ("failed", "oom", "timeout")


def is_unfinished(record: HistoryRecord) -> bool:
    """Whether it is a job that came to no end of its own, and that nobody picked out to cancel."""
    if record.outcome == "cancelled":
        return record.cause in (BY_STOP_ALL, BY_SIGNAL)
    # A shutdown's signal may reach a job before it reaches the job's runner.
    shut_down = record.outcome == "failed" and record.exit_code in _SHUTDOWN_CODES
    return record.kind == "job" and (record.outcome == LOST or was_not_run(record) or shut_down)


def _shortfall(record: HistoryRecord) -> str:
    short = max((gpu.shortfall_bytes or 0 for gpu in record.gpus.values()), default=0)
    return f", {format_bytes(short)} short" if short else ""


def as_label(record: HistoryRecord) -> str:
    """For a table."""
    return f"edited, {_label(record)}" if record.changed_files else _label(record)


def _label(record: HistoryRecord) -> str:
    if was_not_run(record):
        return f"not run: {record.reason}"
    if record.outcome == "oom":
        return f"out of memory{_shortfall(record)}"
    if record.outcome == "failed" and record.kind == "job":
        return f"failed: {record.error}" if record.error else f"failed, exit {record.exit_code}"
    if record.outcome == "cancelled":
        return _cancelled(record)
    if record.kind == "hold" and record.is_over and record.outcome not in (LOST, Cause.RELEASED):
        return how_it_ended(record.outcome, record.reason).removeprefix("has ").removeprefix("was ")
    strays = ",".join(number for number, gpu in record.gpus.items() if not gpu.given)
    label = "timed out" if record.outcome == "timeout" else record.outcome
    return f"{label}, strayed to GPU {strays}" if strays else label


def _cancelled(record: HistoryRecord) -> str:
    if record.cause in (BY_KEYBOARD, BY_SIGNAL):
        return f"cancelled by {'Ctrl-C' if record.cause == BY_KEYBOARD else 'a signal'}"
    return record.reason if record.cause and record.reason else "cancelled"


def as_clause(record: HistoryRecord) -> str:
    """For a sentence that begins with the name of a job that has ended."""
    runtime = format_duration(record.report.runtime_seconds if record.report else 0)
    if was_not_run(record):
        return f"was not run: {record.reason}"
    match record.outcome:
        case "completed":
            return f"completed in {runtime}"
        case "oom":
            return f"ran out of memory{_shortfall(record)}"
        case "timeout":
            return f"timed out after {runtime}"
        case "cancelled":
            return f"was {_cancelled(record)}"
        case "failed":
            return f"failed with exit {record.exit_code}" + (
                f": {record.error}" if record.error else ""
            )
    return f"was {record.outcome}" + (f": {record.reason}" if record.reason else "")


def notify_of_end(listeners: Iterable[Listener | None], record: HistoryRecord) -> None:
    message = f"{record.name} {as_clause(record)}"
    _send(listeners, "job_ended", asdict(record) | {"message": message})


def _counts(records: Iterable[HistoryRecord]) -> Counter[str]:
    return Counter("not_run" if was_not_run(each) else each.outcome for each in records)


def tally_of(records: Iterable[HistoryRecord]) -> str:
    counts = _counts(records).most_common()
    return ", ".join(f"{count} {_TALLY_WORDS.get(kind, kind)}" for kind, count in counts)


def notify_of_empty_queue(
    listeners: Iterable[Listener | None], hold: str | None, records: Sequence[HistoryRecord]
) -> None:
    counts = _counts(records)
    where = f" on {hold}" if hold else ""
    message = f"the queue{where} is empty after {plural(len(records), 'job')}: {tally_of(records)}"
    if any(map(is_unfinished, records)):
        message += "; `keep-gpu rerun --unfinished` queues the unfinished ones again"
    tally = dict.fromkeys(OF_JOBS, 0) | counts
    details = {"hold": hold, "jobs": len(records), "tally": tally, "message": message}
    _send(listeners, "queue_empty", details)


def _send(listeners: Iterable[Listener | None], event: str, details: Mapping[str, object]) -> None:
    """A config file may give one command to a hold and to its jobs, and it hears only once."""
    for listener in {each.command: each for each in listeners if each}.values():
        listener.send(event, details)
