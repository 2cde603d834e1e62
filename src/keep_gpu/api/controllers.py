"""The controllers: a hold inside the user's own program."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from keep_gpu.controller.controller import blank_status
from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import Backend
from keep_gpu.hold.events import Recording
from keep_gpu.hold.hold import RELEASE_SECONDS, Hold
from keep_gpu.hold.launch import candidates, launch
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.options import GPUSelector, HoldOptions, HoldSettings, checked, whole_number
from keep_gpu.status import Cause, GPUStatus, Phase, State
from keep_gpu.units import parse_duration

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _Controller:
    """What the controllers for one GPU and for many have in common."""

    def __init__(self, settings: HoldSettings, backend: Backend) -> None:
        backend.start_driver()
        self.settings = settings
        self._backend, self._gpus = backend, candidates(settings, backend)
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

    @property
    def vram_to_keep(self) -> int | str:
        """For each GPU: bytes, or `all` or a share such as `50%`."""
        return self.settings.vram_to_keep.as_typed()

    @property
    def interval(self) -> float:
        return self.settings.interval

    @property
    def busy_threshold(self) -> float:
        return self.settings.busy_threshold

    def keep(self, block: bool = True) -> None:
        """Start holding, and return once the memory is held, or at once if `block` is false.

        Raises `NotObtainedError` if the GPUs are occupied or the memory does not fit, and then
        holds nothing. Without `block`, `allocation_status()` has that error instead.
        """
        with self._beginning:
            hold = self._hold
            if hold and hold.phase is Phase.DRAINING:  # a new hold would take the job's memory
                hold.check_not_ending()
            if hold is None or hold.ending:
                self.release()
                hold = launch(self.settings, self._backend, self._gpus, recording=Recording())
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
        if hold is None or hold.phase is Phase.ENDED:
            return False
        hold.release_or_raise(Ending(Cause.RELEASED, "released by its program"), timeout)
        return True

    @contextmanager
    def released(self) -> Iterator[None]:
        """Free the memory for a block, and take it back afterwards. The GPUs stay claimed.

        If it no longer fits then, the state stays `yielded` and the hold keeps trying.
        """
        with ExitStack() as stack:
            if (hold := self._hold) and not hold.ending:
                hold.wait_until_held()
                with suppress(HoldEndedError):  # then the memory is free anyway
                    stack.enter_context(hold.freed())
            yield

    def extend(self, duration: str | float) -> None:
        """Add to the time left. A hold without an expiry gets one, this far from now."""
        hold = self._hold
        if hold is None or hold.phase in (Phase.STOPPING, Phase.ENDED):
            raise SettingsError("there is no hold to extend; call keep() first")
        hold.extend(checked("duration", parse_duration, duration))

    def allocation_status(self) -> KeepGPUError | None:
        """Why memory that should be held is not, or `None`."""
        return self._hold.failure if self._hold else None

    def _statuses(self) -> list[GPUStatus]:
        if hold := self._hold:
            return hold.statuses()
        return [blank_status(gpu, State.RELEASED, "not kept by this process") for gpu in self._gpus]

    def __enter__(self) -> Self:
        self.keep()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class BaseGPUController(_Controller, ABC):
    """Holds one GPU on a thread of its own. `rank` is its ordinal, as in `cuda:1`."""

    def __init__(self, rank: int = 0, **options: Unpack[HoldOptions]) -> None:
        for name in options.keys() & {"gpu_ids", "count"}:
            raise SettingsError(f"{name} is for GlobalGPUController; name this one's GPU with rank")
        rank = checked("rank", whole_number(0), rank)
        settings = HoldSettings.parse({**options, "gpu_ids": [rank]})
        pretend = settings.simulate
        backend = detect.simulated_backend(pretend) if pretend else self.find_backend()
        super().__init__(settings, backend)

    @staticmethod
    @abstractmethod
    def find_backend() -> Backend:
        """This vendor's GPUs, telemetry and engines."""

    @property
    def rank(self) -> int:
        return self._gpus[0].index

    @property
    def gpu_ids(self) -> list[int]:
        return [self.rank]

    def status(self) -> GPUStatus:
        """A snapshot of what the GPU is doing, and why."""
        return self._statuses()[0]


class CudaGPUController(BaseGPUController):
    """Holds one NVIDIA GPU.

    with CudaGPUController(rank=0, vram_to_keep="20GiB"):
        preprocess()
    """

    @staticmethod
    def find_backend() -> Backend:
        return detect.nvidia_backend()


class RocmGPUController(BaseGPUController):
    """Holds one AMD GPU. `iterations` is this vendor's name for `relu_iterations`."""

    def __init__(
        self, rank: int = 0, *, iterations: int | None = None, **options: Unpack[HoldOptions]
    ) -> None:
        if iterations is not None:
            if options.get("relu_iterations") is not None:
                raise SettingsError("give iterations or relu_iterations, not both")
            options["relu_iterations"] = checked("iterations", whole_number(1), iterations)
        super().__init__(rank, **options)

    @staticmethod
    def find_backend() -> Backend:
        return detect.amd_backend()


class GlobalGPUController(_Controller):
    """Holds several GPUs, started in parallel and all or nothing.

    `gpu_ids` is a list of ordinals or UUID prefixes, or text as for `--gpus`. Without it, every
    GPU that no other user occupies is held. With `count`, that many free ones among them are.
    """

    def __init__(
        self,
        gpu_ids: Iterable[GPUSelector] | str | None = None,
        *,
        count: int | None = None,
        **options: Unpack[HoldOptions],
    ) -> None:
        settings = HoldSettings.parse({**options, "gpu_ids": gpu_ids, "count": count})
        super().__init__(settings, detect.find_backend(settings.simulate))

    def status(self) -> tuple[GPUStatus, ...]:
        """A snapshot of each GPU: those held, or until they are chosen, the candidates."""
        return tuple(self._statuses())

    @property
    def gpu_ids(self) -> list[int]:
        """The numbers of the GPUs in `status()`."""
        return [status.index for status in self._statuses()]

    @property
    def controllers(self) -> list[GPUView]:
        """Each of those GPUs, to look at. They are kept and released together."""
        return [
            GPUView(rank, self.vram_to_keep, self.interval, self.busy_threshold, self)
            for rank in self.gpu_ids
        ]


@dataclass(frozen=True)
class GPUView:
    """One GPU of a `GlobalGPUController`."""

    rank: int
    vram_to_keep: int | str
    interval: float
    busy_threshold: float
    _whole: GlobalGPUController = field(repr=False)

    def status(self) -> GPUStatus | None:
        """This GPU's status, or `None` if it was only a candidate and others were chosen."""
        return next((each for each in self._whole.status() if each.index == self.rank), None)

    def allocation_status(self) -> KeepGPUError | None:
        """The hold's error if this GPU is one that lacks its memory, or else `None`."""
        status = self.status()
        lacking = status and (status.state is State.FAILED or status.attempts)
        return self._whole.allocation_status() if lacking else None
