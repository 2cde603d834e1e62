"""Follow each spooled job to its end, and tell the owner what no runner is there to tell.

A sweep is the jobs on one hold, or those for the machine, from one empty queue to the next.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from keep_gpu.jobs import notifications
from keep_gpu.jobs.report_file import ReportFile
from keep_gpu.machine import spool
from keep_gpu.machine.spool import Stage
from keep_gpu.reports import history
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus
from keep_gpu.sweeps.entry import Entry
from keep_gpu.sweeps.lines import Lines
from keep_gpu.system import notify
from keep_gpu.system.best_effort import best_effort, in_thread
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.system.notify import Listener
from keep_gpu.units import now_text

_NOTIFY_SECONDS = 5  # for one command, before the next starts beside it


@dataclass
class _Sweep:
    ids: set[str] = field(default_factory=set)
    open: dict[str, Entry] = field(default_factory=dict)  # those that have not ended
    listeners: set[Listener] = field(default_factory=set)


class Tally:
    def __init__(self) -> None:
        self._sweeps: dict[HoldStatus | None, _Sweep] = {}
        self._sweep_of: dict[str, _Sweep] = {}  # by id, for the open ones
        self._outbox: Mailbox[Callable[[], None] | None] = Mailbox()
        self._sender = in_thread(self._send_in_order)

    def __bool__(self) -> bool:
        return bool(self._sweeps)

    def holds(self) -> list[HoldStatus]:
        return [hold for hold in self._sweeps if hold]

    def add(self, entry: Entry) -> None:
        self._sweep_of[entry.id] = sweep = self._sweeps.setdefault(entry.hold, _Sweep())
        sweep.ids.add(entry.id)
        sweep.open[entry.id] = entry
        if not sweep.listeners.issuperset(entry.listeners):
            sweep.listeners.update(entry.read_listeners())

    def remove(self, entry: Entry) -> None:
        """A job that was refused after all."""
        sweep = self._sweep_of.pop(entry.id)
        sweep.ids.remove(entry.id)
        del sweep.open[entry.id]

    def end(self, entry: Entry, record: HistoryRecord) -> None:
        """Record the end of a job that has no runner to do so."""
        with best_effort(f"the log and the report of {record.name}"):
            with history.job_log(entry.id).open("a") as log:
                print(f"keep-gpu: {record.reason}", file=log)
            if record.report and (path := record.options.get("report", "-")) != "-":
                ReportFile(path).deliver_unless_a_stream(record.report)
        with best_effort(f"recording the end of {record.name}"):
            history.store(entry.id, record)
        del self._sweep_of.pop(entry.id).open[entry.id]
        if entry.listeners:
            self._outbox.put(lambda: notifications.job_ended(entry.read_listeners(), record))

    def update(self, lines: Lines, alive: Collection[str]) -> None:
        """`alive` has the marks of the jobs that have a runner."""
        for hold, sweep in list(self._sweeps.items()):
            for job_id in sweep.open.keys() - lines.ids():
                if spool.mark_of(job_id) not in alive:
                    self._close(sweep.open[job_id])
            if not sweep.open:
                del self._sweeps[hold]
                self._conclude((hold and hold.name) or None, sweep)

    def _close(self, entry: Entry) -> None:
        """For a job that was taken, and whose runner has gone."""
        record = history.load(entry.id, as_stored=True) or entry.record
        if record.is_over:
            del self._sweep_of.pop(entry.id).open[entry.id]
        else:
            reason = "its runner was killed"
            self.end(
                entry, replace(record, outcome=history.LOST, reason=reason, ended_at=now_text())
            )

    def _conclude(self, hold: str | None, sweep: _Sweep) -> None:
        if sweep.listeners and (records := list(filter(None, map(history.load, sweep.ids)))):
            self._outbox.put(lambda: notifications.queue_empty(sweep.listeners, hold, records))
        for job_id in sweep.ids:
            spool.path(job_id, Stage.TAKEN).unlink(missing_ok=True)

    def _send_in_order(self) -> None:
        """One at a time, since the end of a hold may drop thousands of jobs at once."""
        while send := self._outbox.get():
            with best_effort("a notification"):
                send()
            notify.wait(_NOTIFY_SECONDS)

    def close(self) -> None:
        self._outbox.put(None)
        self._sender.result()
