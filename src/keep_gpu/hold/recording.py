"""A hold's events as its record in the history."""

import socket
from pathlib import Path

from keep_gpu.hold.events import Ended, Event, Launched, Obtained, Queued, Resized
from keep_gpu.reports import history
from keep_gpu.reports.report import GPUReport
from keep_gpu.status import HoldStatus
from keep_gpu.units import now_text


class Recording:
    """A subscriber."""

    def __init__(self, log: Path | None = None) -> None:
        self._log, self._has_waited = log, False

    def __call__(self, event: Event, hold: HoldStatus) -> None:
        match event:
            case Launched():
                record = history.HistoryRecord(
                    name=hold.name,
                    kind="hold",
                    note=hold.note,
                    host=socket.gethostname(),
                    queued_at=hold.started_at or now_text(),
                    outcome=history.QUEUED,
                    simulated=hold.simulated,
                    log=str(self._log) if self._log else None,
                )
                self._recorder = history.HistoryWriter(history.new_id(hold.name), record)
            case Queued() if not self._has_waited:
                self._has_waited = True
                self._recorder.update()
            case Obtained() | Resized():
                gpus = dict(self._recorder.record.gpus)  # also those that it has given back
                for gpu in hold.gpus:
                    earlier = gpus.get(str(gpu.index), GPUReport())
                    most = max(earlier.keeper_bytes, gpu.held_bytes or 0)
                    gpus[str(gpu.index)] = GPUReport(uuid=gpu.uuid, keeper_bytes=most)
                self._recorder.update(
                    outcome=history.RUNNING, started_at=hold.held_since, gpus=gpus
                )
            # One that is refused at once leaves no record, or a retry loop would fill the history.
            case Ended(ending) if hold.held_since or self._has_waited or not ending.error:
                self._recorder.update(
                    outcome=ending.cause.value,
                    reason=ending.reason,
                    exit_code=ending.error.exit_code if ending.error else 0,
                    ended_at=now_text(),
                )
