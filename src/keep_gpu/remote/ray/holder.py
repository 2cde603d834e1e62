"""The actor in a GPU bundle: the ordinary controller, on the one GPU that Ray shows it."""

import re
from typing import Any

import ray

from keep_gpu.coordinator import GlobalGPUController
from keep_gpu.devices.detect import find_backend
from keep_gpu.errors import KeepGPUError, NotObtainedError, UnavailableError
from keep_gpu.status import GPUStatus, State
from keep_gpu.text import first_line


class _Controller(GlobalGPUController):
    def expire_in(self, seconds: float) -> None:
        """Set the expiry, once. It is known only when the other GPUs are held too."""
        if (hold := self._hold) and hold.held and hold.expiry.timestamp is None:
            hold.extend(seconds)


class Holder:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._controller: _Controller | None = None

    def keep(self, seconds_left: float | None) -> GPUStatus | KeepGPUError:
        """Begin at the first call, and at each one say how it is going.

        With the expiry, the machine's own `keep-gpu status` shows it, and the memory is freed on
        time even if the keeper is gone.
        """
        try:
            controller = self._controller = self._controller or self._begin()
        except KeepGPUError as error:
            return _retold(error)
        if seconds_left is not None:
            controller.expire_in(seconds_left)
        (status,) = controller.status()
        if status.state is State.FAILED:
            return _retold(controller.allocation_status() or KeepGPUError(status.reason))
        return status

    def release(self) -> None:
        if self._controller:
            self._controller.release()

    def _begin(self) -> _Controller:
        if (visible := len(find_backend().gpus())) > 1:
            raise UnavailableError(
                f"Ray shows this holder {visible} GPUs instead of its own; start Ray on that node "
                "without RAY_EXPERIMENTAL_NOSET_*_VISIBLE_DEVICES"
            )
        controller = _Controller([0], **self._options)
        controller.keep(block=False)
        return controller


def _retold(error: KeepGPUError) -> KeepGPUError:
    """With the GPU numbered as on its node, and without advice that is for one machine only."""
    message = re.sub(r"\bGPU 0\b", f"GPU {ray.get_gpu_ids()[0]}", first_line(error))
    message = message.removesuffix(", or wait for the memory (--wait)")
    if type(error) is NotObtainedError:
        message += "\nRay does not know of that work, so cannot wait for it. --share holds anyway."
    return type(error)(message)
