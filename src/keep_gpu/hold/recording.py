"""A hold's events as its record in the history."""

from pathlib import Path

from keep_gpu.hold.events import Ended, Event, Launched, Obtained
from keep_gpu.reports import history
from keep_gpu.reports.report import GPUReport
from keep_gpu.status import HoldStatus
from keep_gpu.units import now_text


class Recording:
    """A subscriber."""

    def __init__(self, log: Path | None = None) -> None:
        self._log = log

    def __call__(self, event: Event, hold: HoldStatus) -> None:
        match event:
            case Launched():
                self._recorder = history.HistoryWriter(
                    history.new_id(hold.name),
                    name=hold.name,
                    kind="hold",
                    note=hold.note,
                    simulated=hold.simulated,
                    log=self._log and str(self._log),
                )
                self._recorder.update()
            case Obtained():
                gpus = {
                    str(gpu.index): GPUReport(uuid=gpu.uuid, keeper_bytes=gpu.held_bytes or 0)
                    for gpu in hold.gpus
                }
                self._recorder.update(
                    outcome=history.RUNNING, started_at=hold.held_since, gpus=gpus
                )
            case Ended(ending):
                self._recorder.update(
                    outcome=ending.cause.value,
                    reason=ending.reason,
                    exit_code=ending.error.exit_code if ending.error else 0,
                    ended_at=now_text(),
                )
