"""Follow a hold or a job by its name: wait for it, or read its log."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.machine import holds
from keep_gpu.machine.holds import POLL_SECONDS, WaitTimeoutError
from keep_gpu.reports import history
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus, Phase

_RECORD_SECONDS = 1  # a record is written a moment after its hold or job is listed
_CHUNK_BYTES = 64 * 1024


class Followed:
    """The hold or job that has this name now, or else the last that had it."""

    def __init__(self, name: str) -> None:
        self.name = name
        named = holds.find_all(name)
        self._live = next((hold for hold in named if hold.is_own), None)
        self._id = self._find_record()
        if self._id is None:  # then another user's hold of that name will do
            self._live = self._live or next(iter(named), None)
        if self._id is None and self._live is None:
            raise SettingsError(
                f"there is no hold or job {name!r}; `keep-gpu status` and `keep-gpu history` "
                "list them"
            )

    def _find_record(self) -> str | None:
        found = list(history.find(self._live.status.name if self._live else self.name))
        ours = [(key, each) for key, each in found if each.host == socket.gethostname()]
        if self._live:
            return next((key for key, each in ours if _is_of(each, self._live.status)), None)
        return next((key for key, _ in ours or found), None)

    def record(self) -> HistoryRecord | None:
        """The history record. `None` if there is none, as for a hold of the first release."""
        self._id = self._id or self._find_record()
        return history.load(self._id) if self._id else None

    def status(self) -> HoldStatus | None:
        """`None` once it has ended."""
        with suppress(HoldEndedError):
            return self._live.refresh().status if self._live else None
        return None

    def wait(self, deadline: float = math.inf) -> HoldStatus | HistoryRecord:
        """Until a hold has its memory or a job has ended, or `deadline` on the monotonic clock.

        Raises `NotObtainedError` if time runs out, or the hold has ended without its GPUs.
        """
        if self._live:
            with suppress(HoldEndedError):
                return self._live.wait_until(lambda it: it.has_gpus and not it.for_job, deadline)
        # Its record is written a moment after its name has gone, or is another machine's.
        while (record := self.record()) and not record.is_over:
            if record.kind == "hold" and record.started_at:
                return record
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"time is up, and {self.name} is still {record.outcome}")
            time.sleep(POLL_SECONDS)
        if record is None:
            raise HoldEndedError(f"{self.name} has ended, and left no record of how")
        if record.kind == "hold" and not record.started_at:
            raise HoldEndedError(f"{self.name} ended without its GPUs: {record.reason}")
        return record

    def log(self, follow: bool = False) -> Iterator[bytes]:
        """Its log in pieces. With `follow`, what is added too, until it has ended."""
        path = self.log_path()
        try:
            with path.open("rb") as file:
                while True:
                    last_round = not (follow and self._may_write_more())
                    while chunk := file.read(_CHUNK_BYTES):
                        yield chunk
                    if last_round:
                        break
                    time.sleep(POLL_SECONDS)
        except OSError as error:
            raise KeepGPUError(f"cannot read {path}: {error.strerror}") from None

    def log_path(self) -> Path:
        deadline = time.monotonic() + _RECORD_SECONDS
        while not (record := self.record()) and self._live and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if record:
            if record.log is None:
                raise SettingsError(f"{self.name} ran in the foreground, so it has no log")
            if record.is_over and not record.started_at and not os.path.exists(record.log):
                raise KeepGPUError(f"{self.name} has no log, as it did not start: {record.reason}")
            return Path(record.log)
        if self._live and not self._live.is_own:
            raise holds.not_yours(self._live.status)
        return history.hold_log(self.name)

    def _may_write_more(self) -> bool:
        record = self.record()
        return not record.is_over if record else self.status() is not None


def _is_of(record: HistoryRecord, hold: HoldStatus) -> bool:
    """Whether the record is this hold's, and not that of an earlier one of the same name."""
    by_its_standby = hold.for_job and hold.phase is Phase.LENT  # a standby has its own pid
    return record.queued_at >= (hold.started_at or "") and (
        hold.pid in (None, record.pid) or by_its_standby
    )


def exit_code_of(result: HoldStatus | HistoryRecord) -> int:
    """For what `wait` returns. A job that was lost has no code of its own."""
    if isinstance(result, HoldStatus) or result.kind == "hold":
        return 0
    return 1 if result.exit_code is None else result.exit_code
