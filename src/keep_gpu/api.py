"""The Python face of a hold, which the controllers for one GPU and for many have in common."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from keep_gpu.control.controller import blank_status
from keep_gpu.control.policy import Loan
from keep_gpu.devices import detect
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import (
    AllocationError,
    DeviceError,
    KeepGPUError,
    SettingsError,
)
from keep_gpu.hold.hold import Hold, Loop
from keep_gpu.settings import HoldSettings, checked
from keep_gpu.status import GPUStatus, State
from keep_gpu.units import parse_duration

if TYPE_CHECKING:
    from typing_extensions import Self

RELEASE_SECONDS = 10.0


def candidates(settings: HoldSettings, backend: Backend) -> list[GPU]:
    """The GPUs that the settings name. Raises `SettingsError` if this machine cannot obey."""
    if settings.engine == "driver" and backend.vendor == "amd":
        raise SettingsError("the driver engine is for NVIDIA GPUs; use 'auto' or 'torch' on ROCm")
    return detect.select(backend.gpus(), settings.gpu_ids)


class Holder:
    def __init__(
        self, settings: HoldSettings, backend: Backend, gpus: Sequence[GPU], loop: Loop
    ) -> None:
        self.settings = settings
        self._backend, self._gpus, self._loop_of_gpu = backend, gpus, loop
        self._last: Hold | None = None
        self._last_pid = 0
        self._beginning = threading.RLock()

    @property
    def _hold(self) -> Hold | None:
        """The latest hold. A forked child has a copy of it, but neither threads nor memory."""
        return self._last if self._last_pid == os.getpid() else None

    @property
    def name(self) -> str | None:
        """The name under which `keep-gpu status` lists the hold, once there is one."""
        return self._hold.name if self._hold else self.settings.name

    def keep(self, block: bool = True) -> None:
        """Start holding, and return once the memory is held, or at once if `block` is false.

        Raises `NotObtainedError` if the GPUs are occupied or the memory does not fit, and then
        holds nothing. Without `block`, `allocation_status()` has that error instead.
        """
        with self._beginning:
            hold = self._hold
            if hold is None or hold.ending:
                self.release()
                hold = Hold(self.settings, self._backend, self._gpus, self._loop_of_gpu)
                self._last, self._last_pid = hold, os.getpid()
        if block:
            try:
                hold.wait_until_held()
            except BaseException:
                with suppress(KeepGPUError):
                    self.release()
                raise

    def release(self, timeout: float = RELEASE_SECONDS) -> bool:
        """End the hold and return once its memory is free. False if there was none to end.

        Raises `ReleaseTimeoutError` if the driver has not let go after `timeout` seconds, and
        `DeviceError` if it fails to.
        """
        hold = self._hold
        if hold is None or hold.ended:
            return False
        holding = [station for station in hold.stations if station.status.held_bytes]
        hold.release("released by its program", timeout)
        for station in holding:
            if isinstance(station.error, DeviceError):
                raise station.error
        return True

    @contextmanager
    def released(self) -> Iterator[None]:
        """Free the memory for a block, and take it back afterwards. The GPUs stay claimed.

        If it no longer fits then, the state stays `yielded` and the hold keeps trying.
        """
        hold = self._hold
        if hold and not hold.ending:
            hold.wait_until_held()
        if hold is None or hold.ending or hold.lending.loan:
            yield
            return
        hold.lending.lend(Loan("released for a block of its program"))
        try:
            yield
        finally:
            if self._hold is hold:
                hold.lending.take_back()

    def extend(self, duration: str | float) -> None:
        """Add to the time left. A hold without an expiry gets one, this far from now."""
        hold = self._hold
        if hold is None or hold.ending:
            raise SettingsError("there is no hold to extend; call keep() first")
        hold.extend(checked("duration", parse_duration, duration))

    def allocation_status(self) -> KeepGPUError | None:
        """Why memory that should be held is not, or `None`."""
        hold = self._hold
        if hold is None or hold.error:
            return hold.error if hold else None
        for station in hold.stations:
            status = station.status
            if status.state is State.FAILED:
                return station.error
            if status.state is State.YIELDED and status.attempts:
                return AllocationError(f"{station.gpu}: {status.reason}", status.shortfall_bytes)
        return None

    def _statuses(self) -> list[GPUStatus]:
        if hold := self._hold:
            return hold.statuses()
        return [blank_status(gpu, State.RELEASED, "not kept by this process") for gpu in self._gpus]

    def __enter__(self) -> Self:
        self.keep()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
