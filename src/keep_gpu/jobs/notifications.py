"""What `--notify` hears of jobs: each one's end, and the end of a sweep."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from keep_gpu.reports import outcomes
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.system import notify
from keep_gpu.system.notify import Listener
from keep_gpu.system.text import plural

_TALLY_WORDS = {"oom": "out of memory", "timeout": "timed out", "not_run": "not run"}


def job_ended(listeners: Iterable[Listener | None], record: HistoryRecord) -> None:
    message = f"{record.name} {outcomes.as_clause(record)}"
    _send(listeners, "job_ended", asdict(record) | {"message": message})


def queue_empty(
    listeners: Iterable[Listener | None], hold: str | None, records: Sequence[HistoryRecord]
) -> None:
    counts = Counter("not_run" if outcomes.was_not_run(each) else each.outcome for each in records)
    parts = ", ".join(
        f"{count} {_TALLY_WORDS.get(kind, kind)}" for kind, count in counts.most_common()
    )
    where = f" on {hold}" if hold else ""
    message = f"the queue{where} is empty after {plural(len(records), 'job')}: {parts}"
    if any(map(outcomes.is_unfinished, records)):
        message += "; `keep-gpu rerun --unfinished` queues the unfinished ones again"
    tally = dict.fromkeys(outcomes.OF_JOBS, 0) | counts
    details = {"hold": hold, "jobs": len(records), "tally": tally, "message": message}
    _send(listeners, "queue_empty", details)


def _send(listeners: Iterable[Listener | None], event: str, details: Mapping[str, object]) -> None:
    """A config file may give one command to a hold and to its jobs, and it hears only once."""
    for listener in {each.command: each for each in listeners if each}.values():
        notify.Notifier(listener.command, listener.folder, listener.environment).send(
            event, details
        )
