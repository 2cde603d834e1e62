"""Borrow GPUs from one of the caller's holds, in turn."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from keep_gpu.errors import HoldEndedError, NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.gpus.detect import find_backend, select
from keep_gpu.machine import claims, handle, protocol, requests
from keep_gpu.machine.handle import NoAnswerError
from keep_gpu.machine.requests import LentGPU
from keep_gpu.options import MOST_SIMULATED, GPUSelector
from keep_gpu.status import HoldStatus
from keep_gpu.system.records import Record
from keep_gpu.units import format_duration

# A hold answers at the borrower's turn, unless its line is very long.
_ASK_AGAIN_SECONDS = 2
_LONGEST_ASK_SECONDS = 86400
_ANSWER_SECONDS = 1  # however little of the wait is left, freeing takes a moment
_RETURN_SECONDS = 5  # the hold also notices by itself that the borrower has gone


def backend_of(hold: HoldStatus) -> Backend:
    return find_backend(MOST_SIMULATED if hold.simulated else None)


def uuids_of(hold: HoldStatus, selectors: Sequence[GPUSelector] | None) -> tuple[str, ...]:
    """For a request. The selectors count as this process does, and none means the hold's all."""
    if selectors is None:
        return ()
    gpus = select(backend_of(hold).gpus(), selectors)
    for gpu in gpus:
        if hold.gpus and gpu.uuid not in [each.uuid for each in hold.gpus]:
            raise SettingsError(
                f"{hold.label} does not hold {gpu}; `keep-gpu status` shows its GPUs"
            )
    return tuple(gpu.uuid for gpu in gpus)


def check_visible(hold: HoldStatus, current_hold: str | None) -> None:
    """In another hold's shell, fail now and not after the wait."""
    if current_hold not in (None, hold.name):
        as_seen_here(backend_of(hold), [gpu.uuid for gpu in hold.gpus])


def as_seen_here(backend: Backend, uuids: Sequence[str]) -> list[GPU]:
    visible = {gpu.uuid: gpu for gpu in backend.gpus()}
    for uuid in uuids:
        if uuid not in visible:
            raise SettingsError(f"the hold's GPU {uuid} is hidden by this environment's mask")
    return [visible[uuid] for uuid in uuids]


class Lender(Protocol):
    """A hold, in another process or in this one."""

    def ask(
        self, request: protocol.Request, reply: type[Record], timeout: float = ...
    ) -> Record: ...


class LoanClient(NamedTuple):
    """The borrower's side of one loan."""

    hold: Lender
    request: requests.Lend

    def take(
        self, wait_seconds: float, on_queued: Callable[[str], None] = lambda reason: None
    ) -> tuple[LentGPU, ...]:
        """Return once the memory is free. `on_queued` hears why, when it first has to wait."""
        deadline, queued = time.monotonic() + (wait_seconds or math.inf), False
        while True:
            asked_at = time.monotonic()
            left = max(0.0, deadline - asked_at)
            patience = min(left, _LONGEST_ASK_SECONDS) if queued else 0
            # One that may wait outlasts any silence. If it hung up, it could miss its own loan.
            timeout = left + _ANSWER_SECONDS if wait_seconds else handle.ORDER_SECONDS
            try:
                return self._ask(patience, timeout)
            except (HoldEndedError, NeverFitsError):
                raise
            except (NotObtainedError, NoAnswerError) as refusal:
                if time.monotonic() >= deadline:
                    waited = format_duration(wait_seconds)
                    raise NotObtainedError(f"gave up after waiting {waited}: {refusal}") from None
                if not wait_seconds and isinstance(refusal, NoAnswerError):
                    raise
                if not wait_seconds:
                    raise NotObtainedError(str(refusal)).advising(
                        python="Pass wait=True to queue.", flags="Add --wait to queue."
                    ) from None
                if queued:
                    again_at = min(asked_at + _ASK_AGAIN_SECONDS, deadline)
                    time.sleep(max(0.0, again_at - time.monotonic()))
                else:
                    on_queued(str(refusal))
                    queued = True

    def _ask(self, patience: float, timeout: float) -> tuple[LentGPU, ...]:
        """A hold knows only its own promises, so the borrower brings it those of the others."""
        if promised := self._promised_elsewhere():
            patience = min(patience, _ASK_AGAIN_SECONDS)  # they may change
        asking = replace(self.request, patience_seconds=patience, promised_elsewhere=promised)
        lent = self.hold.ask(asking, requests.Lent, timeout).gpus
        # Ours is public now. So of two promises made at once, at least one sees the other.
        if spare := {gpu.uuid: gpu.spare_bytes for gpu in lent if gpu.spare_bytes is not None}:
            promised = self._promised_elsewhere()
            if any(promised.get(uuid, 0) > most for uuid, most in spare.items()):
                self.give_back()
                raise NotObtainedError("that memory has just been promised to another hold")
        return lent

    def _promised_elsewhere(self) -> dict[str, int]:
        if self.request.need_bytes and isinstance(self.hold, handle.Handle):
            return claims.promised_besides(self.hold.seen.pid)
        return {}

    def job_has_started(self) -> None:
        self.hold.ask(requests.JobStarted(self.request.mark), protocol.Done)

    def vacate(self, uuid: str) -> None:
        """Return once the lender has left this GPU, which stays claimed."""
        self.hold.ask(requests.Vacate(self.request.mark, uuid), protocol.Done)

    def reoccupy(self, uuid: str) -> None:
        self.hold.ask(requests.Reoccupy(self.request.mark, uuid), protocol.Done, _ANSWER_SECONDS)

    def give_back(self) -> None:
        """End the loan, or leave the line for it."""
        with suppress(HoldEndedError):
            self.hold.ask(requests.Return(self.request.mark), protocol.Done, _RETURN_SECONDS)
