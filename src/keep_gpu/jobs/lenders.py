"""Where a job's GPUs come from: a hold of its own, or one that is borrowed."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from keep_gpu.api import RELEASE_SECONDS
from keep_gpu.control.policy import Loan
from keep_gpu.coordinator import begin_hold
from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import find_backend
from keep_gpu.errors import NotObtainedError, NotPermittedError
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.loans import LentGPU
from keep_gpu.machine import holds
from keep_gpu.settings import MOST_SIMULATED, HoldSettings
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

Pause = Callable[[float | None], None]  # sleeps until woken, and raises if the run is cancelled

_ASK_AGAIN_SECONDS = 0.25
_RETURN_SECONDS = 5  # the hold also notices by itself that the job has gone


class Lender(Protocol):
    backend: Backend
    pid: int
    helpers: set[int]  # children of this process that are not the job

    def lend(self, pause: Pause) -> list[LentGPU]:
        """Wait for the GPUs, and return once their memory is free."""

    def vacate(self, uuid: str) -> None:
        """Close the lender's context."""

    def end(self) -> None: ...


class OwnHold:
    def __init__(
        self,
        settings: HoldSettings,
        command: str,
        wake: Callable[[], None],
        cancel: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._command, self._wake, self._cancel = command, wake, cancel
        self._hold: Hold | None = None
        self.backend = find_backend(settings.simulate)
        self.pid = os.getpid()
        self.helpers: set[int] = set()

    def lend(self, pause: Pause) -> list[LentGPU]:
        self._hold = hold = begin_hold(self._settings, self._wake, self._command)
        hold.cancel_job, self.helpers = self._cancel, hold.notifier.pids
        while not (hold.held or hold.ended):
            pause(None)
        if hold.error:
            raise hold.error
        loan = Loan.to_job(self._command, self._settings.target_utilization)
        return hold.lending.lend(loan, self._command)

    def vacate(self, uuid: str) -> None:
        if self._hold:
            self._hold.lending.vacate(uuid)

    def end(self) -> None:
        if self._hold:
            self._hold.release("its job has ended", RELEASE_SECONDS)


class BorrowedHold:
    def __init__(self, name: str, settings: HoldSettings, command: str, mark: str) -> None:
        self._entry = holds.find(name)
        record = self._entry.record
        if not self._entry.is_own:
            raise NotPermittedError(f"{name} is {record.user}'s hold; you can borrow only your own")
        self._settings, self._command, self._mark = settings, command, mark
        self._lent = False
        self.backend = find_backend(MOST_SIMULATED if record.simulated else None)
        self.pid = record.pid or 0
        self.helpers: set[int] = set()

    def lend(self, pause: Pause) -> list[LentGPU]:
        began, timeout, said = time.monotonic(), self._settings.wait_timeout, None
        target = self._settings.target_utilization
        while True:
            try:
                reply = self._entry.order(
                    "lend", command=self._command, mark=self._mark, target=target
                )
            except holds.EndedError:
                raise
            except NotObtainedError as refusal:
                if not self._settings.wait:
                    raise NotObtainedError(f"{refusal}; queue for it with --wait") from None
                if timeout is not None and time.monotonic() - began >= timeout:
                    waited = format_duration(timeout)
                    raise NotObtainedError(f"gave up after waiting {waited}: {refusal}") from None
                if said != (said := str(refusal)):
                    log.info("waiting: %s", said)
                pause(_ASK_AGAIN_SECONDS)
            else:
                self._lent = True
                return [
                    LentGPU(each["uuid"], each["context_bytes"], each["closes_context"])
                    for each in reply["gpus"]
                ]

    def vacate(self, uuid: str) -> None:
        self._entry.order("vacate", uuid=uuid)

    def end(self) -> None:
        if self._lent:
            with suppress(holds.EndedError):
                self._entry.order("return", _RETURN_SECONDS)
