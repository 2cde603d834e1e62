"""Borrow GPUs from one of the caller's holds, in turn."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from keep_gpu.devices.base import GPU, Backend
from keep_gpu.devices.detect import find_backend, select
from keep_gpu.errors import (
    HoldEndedError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.machine import holds
from keep_gpu.machine.holds import HoldClient, NoAnswerError
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import LentGPU
from keep_gpu.parsers import GPUSelector
from keep_gpu.settings import MOST_SIMULATED
from keep_gpu.status import HoldStatus
from keep_gpu.units import format_duration

_ASK_AGAIN_SECONDS = 0.25  # for a hold of the first release, which refuses at once
_ANSWER_SECONDS = 1  # however little of the wait is left, freeing takes a moment
_RETURN_SECONDS = 5  # the hold also notices by itself that the borrower has gone


def find_own(name: str) -> HoldClient:
    hold = holds.find(name)
    if not hold.is_own:
        raise NotPermittedError(f"{name} is {hold.status.user}'s hold; you can use only your own")
    return hold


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


def as_seen_here(backend: Backend, uuids: Sequence[str]) -> list[GPU]:
    visible = {gpu.uuid: gpu for gpu in backend.gpus()}
    for uuid in uuids:
        if uuid not in visible:
            raise SettingsError(f"the hold's GPU {uuid} is hidden by this environment's mask")
    return [visible[uuid] for uuid in uuids]


def borrow(
    hold: HoldClient,
    request: protocol.Lend,
    wait_seconds: float,
    on_queued: Callable[[str], None] = lambda reason: None,
) -> tuple[LentGPU, ...]:
    """Return once the memory is free. `on_queued` hears why, the first time that it has to wait."""
    deadline, queued = time.monotonic() + (wait_seconds or math.inf), False
    while True:
        asked_at = time.monotonic()
        left = max(0.0, deadline - asked_at)
        patience = min(left, protocol.LONGEST_PATIENCE) if queued else 0
        timeout = min(left + _ANSWER_SECONDS, patience + holds.ORDER_SECONDS)
        try:
            lent = hold.ask(replace(request, patience_seconds=patience), protocol.Lent, timeout)
        except (HoldEndedError, NeverFitsError):
            raise
        except (NotObtainedError, NoAnswerError) as refusal:
            if time.monotonic() >= deadline:
                waited = format_duration(wait_seconds)
                raise NotObtainedError(f"gave up after waiting {waited}: {refusal}") from None
            if isinstance(refusal, NoAnswerError):
                raise
            if not wait_seconds:
                raise NotObtainedError(f"{refusal}; queue for it with --wait") from None
            if queued:
                time.sleep(max(0.0, asked_at + _ASK_AGAIN_SECONDS - time.monotonic()))
            else:
                on_queued(str(refusal))
                queued = True
        else:
            return _as_asked(lent.gpus, request)


def _as_asked(lent: Sequence[LentGPU], request: protocol.Lend) -> tuple[LentGPU, ...]:
    """In the order asked for. A hold of the first release lends all that it has, whatever it is."""
    by_uuid = {gpu.uuid: gpu for gpu in lent}
    gpus = tuple(by_uuid[uuid] for uuid in request.uuids or by_uuid if uuid in by_uuid)
    if len(gpus) < (need := request.count or len(request.uuids) or 1):
        raise NotObtainedError(f"the hold could lend only {len(gpus)} of {need} GPUs")
    return gpus[: request.count]


def give_back(hold: HoldClient, mark: str) -> None:
    """End the loan, or leave the line for it."""
    # The first release refuses this from a borrower that it has lent nothing to.
    with suppress(HoldEndedError, SettingsError):
        hold.ask(protocol.Return(mark), protocol.Done, _RETURN_SECONDS)
