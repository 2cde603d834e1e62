"""Where a job's GPUs come from: a hold of its own, or one that is borrowed."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Protocol

from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import find_backend
from keep_gpu.errors import HoldEndedError, NotObtainedError, NotPermittedError
from keep_gpu.hold import log as hold_log
from keep_gpu.hold.events import Draining, Ended, Event
from keep_gpu.hold.launch import launch_dedicated
from keep_gpu.hold.lifecycle import Cause, Ending
from keep_gpu.hold.loans import LoanRequest
from keep_gpu.machine import holds
from keep_gpu.machine.admission import claims
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import LentGPU
from keep_gpu.machine.ipc.server import Server
from keep_gpu.settings import MOST_SIMULATED, HoldSettings
from keep_gpu.status import HoldStatus
from keep_gpu.units import format_duration, format_time

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 0.25
_LEAST_ANSWER_SECONDS = 1  # however little of the wait is left, freeing takes a moment
_RETURN_SECONDS = 5  # the hold also notices by itself that the job has gone


class Lender(Protocol):
    backend: Backend
    pid: int

    @property
    def was_stopped(self) -> bool:
        """Whether `keep-gpu stop` has cancelled the job."""

    def borrow(self) -> tuple[LentGPU, ...]:
        """Wait for the GPUs, and return once their memory is free."""

    def vacate(self, uuid: str) -> None:
        """Close the lender's context."""

    def end(self) -> None:
        """Also while another thread is still in `borrow`."""


class OwnHold:
    def __init__(self, settings: HoldSettings, command: str, on_stop: Callable[[], None]) -> None:
        def listen(event: Event, status: HoldStatus) -> None:
            if isinstance(event, Draining | Ended):
                on_stop()

        self._hold = launch_dedicated(settings, [hold_log.write_briefly, listen], command)
        self._request = LoanRequest(command, settings.target_utilization)
        self.backend = find_backend(settings.simulate)
        self.pid = os.getpid()

    @property
    def was_stopped(self) -> bool:
        return self._hold.ending is not None and self._hold.ending.cause is Cause.STOPPED

    def borrow(self) -> tuple[LentGPU, ...]:
        self._hold.wait_until_held()
        self._loan = self._hold.lending.lend(self._request)
        return self._hold.lending.describe(self._loan)

    def vacate(self, uuid: str) -> None:
        self._hold.lending.vacate(self._loan, uuid)

    def end(self) -> None:
        self._hold.release(Ending(Cause.RELEASED, "its job has ended"))


class BorrowedHold:
    was_stopped = False

    def __init__(self, name: str, settings: HoldSettings, command: str, mark: str) -> None:
        self._hold = holds.find(name)
        status = self._hold.status
        if not self._hold.is_own:
            raise NotPermittedError(f"{name} is {status.user}'s hold; you can borrow only your own")
        self._settings = settings
        self._request = protocol.Lend(command, mark, settings.target_utilization)
        self._claims: Server | None = None
        self.backend = find_backend(MOST_SIMULATED if status.simulated else None)
        self.pid = status.pid or 0

    def borrow(self) -> tuple[LentGPU, ...]:
        lent = self._wait_for_loan().gpus
        # The job keeps its GPUs even if the hold is ended at once, or killed.
        status = replace(
            self._hold.status,
            state="running",
            command=self._request.command,
            held_since=format_time(time.time()),
        )
        self._claims = server = Server(lambda peer, message: asdict(status))
        for gpu in lent:
            claims.claim(server, gpu.uuid, blocks=lambda hold: False)
        return lent

    def _wait_for_loan(self) -> protocol.Lent:
        timeout, said = self._settings.wait_timeout or math.inf, None
        deadline = time.monotonic() + timeout
        while True:
            patience = max(deadline - time.monotonic(), _LEAST_ANSWER_SECONDS)
            try:
                return self._hold.ask(
                    self._request, protocol.Lent, min(patience, holds.ORDER_SECONDS)
                )
            except HoldEndedError:
                raise
            except (NotObtainedError, holds.NoAnswerError) as refusal:
                if time.monotonic() >= deadline:
                    waited = format_duration(timeout)
                    raise NotObtainedError(f"gave up after waiting {waited}: {refusal}") from None
                if isinstance(refusal, holds.NoAnswerError):
                    raise
                if not self._settings.wait:
                    raise NotObtainedError(f"{refusal}; queue for it with --wait") from None
                if str(refusal) != said:
                    said = str(refusal)
                    log.info("waiting: %s", said)
            time.sleep(_ASK_AGAIN_SECONDS)

    def vacate(self, uuid: str) -> None:
        self._hold.ask(protocol.Vacate(uuid), protocol.Done)

    def end(self) -> None:
        if self._claims:
            self._claims.close()
            with suppress(HoldEndedError):
                self._hold.ask(protocol.Return(), protocol.Done, _RETURN_SECONDS)
