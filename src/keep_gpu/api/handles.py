"""Holds in processes of their own: start one, find one, and look at the machine."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keep_gpu.devices.detect import find_backend
from keep_gpu.devices.pytorch.loader import in_users_program
from keep_gpu.hold import background
from keep_gpu.machine import borrowing, dispatchers, snapshot
from keep_gpu.machine import holds as finding
from keep_gpu.machine.holds import HoldClient, StopResult
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.parsers import GPUSelector, checked
from keep_gpu.reports import history as records
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.settings import HoldOptions, HoldSettings
from keep_gpu.status import HoldStatus
from keep_gpu.system import marks
from keep_gpu.units import parse_duration, parse_seconds

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

GPUs = Iterable[GPUSelector] | str | None


class HoldHandle:
    """Controls one hold that runs in another process, and never a later hold of the same name.

    Once the hold has ended, calls raise `HoldEndedError`.
    """

    def __init__(self, hold: HoldClient) -> None:
        self._hold = hold
        self.name = hold.status.name

    def __repr__(self) -> str:
        return f"<hold {self.name}>"

    def status(self) -> HoldStatus:
        """As `keep-gpu status` lists it, with the GPUs numbered as this program counts them."""
        in_users_program.set()
        return snapshot.latest(self._hold.refresh().status)

    def wait(self, timeout: str | float | None = None) -> HoldStatus:
        """Return once the memory is held. Raises `NotObtainedError` if time runs out first."""
        self._hold.wait_until_held(time.monotonic() + _seconds(timeout))
        return self.status()

    def extend(self, duration: str | float) -> None:
        """Add to the time left. A hold without an expiry gets one, this far from now."""
        self._hold.extend(checked("duration", parse_duration, duration))

    def stop(self, reason: str | None = None) -> bool:
        """End the hold. True once it is free; False if it is lent, and ends with that work."""
        return self._hold.stop(reason) is StopResult.STOPPED

    @contextmanager
    def borrow(
        self, gpu_ids: GPUs = None, *, count: int | None = None, timeout: str | float | None = None
    ) -> Iterator[list[int]]:
        """Free GPUs for a block, waiting in line for them, and give their numbers in this program.

        Without `gpu_ids` or `count`, it borrows all that the hold has.
        """
        if not self._hold.is_own:
            raise finding.not_yours(self._hold.status)
        hold, mark = self._hold.answering(), marks.new_mark()
        wanted = HoldSettings.parse({"gpu_ids": gpu_ids, "count": count})
        uuids = borrowing.uuids_of(hold.status, wanted.gpu_ids)
        request = protocol.Lend(
            f"a block of pid {os.getpid()}", mark, 0, uuids, wanted.count, in_process=True
        )
        try:
            lent = [gpu.uuid for gpu in borrowing.borrow(hold, request, _seconds(timeout))]
            backend = borrowing.backend_of(hold.status)
            backend.start_driver()
            yield [gpu.index for gpu in borrowing.as_seen_here(backend, lent)]
        finally:
            borrowing.give_back(hold, mark)


class StartedHold(HoldHandle):
    """A hold from `start`. In a `with`, it ends with the block, or when the program dies."""

    def __enter__(self) -> Self:
        try:
            self._hold.ask(protocol.EndWithCaller(), protocol.Done)
            self._hold.wait_until_held()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop("its block has ended")


def _seconds(timeout: str | float | None) -> float:
    return math.inf if timeout is None else float(checked("timeout", parse_seconds, timeout))


def start(
    gpu_ids: GPUs = None, *, count: int | None = None, **options: Unpack[HoldOptions]
) -> StartedHold:
    """Start a hold in a process of its own, and return once it is held or queued.

    It takes the arguments of `GlobalGPUController`, and outlives this program.
    """
    started = background.start(HoldSettings.parse({**options, "gpu_ids": gpu_ids, "count": count}))
    return StartedHold(finding.find(started.status))


def attach(name: str) -> HoldHandle:
    """Your hold of this name, or else the only one. Raises `SettingsError` if there is none."""
    return HoldHandle(finding.find(name))


def holds() -> list[HoldStatus]:
    """Everybody's holds and jobs on this machine, oldest first."""
    in_users_program.set()
    dispatchers.revive()
    return list(snapshot.take().holds)


def list_gpus(simulate: int | None = None) -> list[ListedGPU]:
    """This program's GPUs, and who is on them. It opens no context."""
    in_users_program.set()
    count = HoldSettings.parse({"simulate": simulate}).simulate
    return list(snapshot.take(find_backend(count)).gpus)


def history(name: str | None = None, since: str | float | None = None) -> list[HistoryRecord]:
    """Your own holds and jobs, newest first. `since` is how far to look back, such as `2d`."""
    return records.records(
        [name] if name else (), None if since is None else checked("since", parse_duration, since)
    )
