"""The actor in a GPU bundle: the ordinary controller, on the one GPU that Ray shows it."""

import re
from contextlib import suppress
from typing import Any

import ray

from keep_gpu.coordinator import GlobalGPUController
from keep_gpu.devices.detect import find_backend
from keep_gpu.errors import KeepGPUError, NotObtainedError, SettingsError, UnavailableError
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.text import first_line

_HELD = (State.WORKING, State.RESTING, State.YIELDED)


class Holder:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._controller: GlobalGPUController | None = None
        self._expiring = False

    def keep(self, seconds_left: float | None) -> GPUStatus | KeepGPUError:
        """Begin at the first call, and at each one say how it is going.

        With the expiry, the machine's own `keep-gpu status` shows it, and the memory is freed on
        time even if the keeper is gone.
        """
        try:
            controller = self._controller = self._controller or self._begin()
        except KeepGPUError as error:
            return _retold(error)
        (status,) = controller.status()
        # Once, as extensions add up, and no sooner, as the controller's clock starts when it holds.
        if seconds_left and status.state in _HELD and not self._expiring:
            self._expiring = True
            with suppress(SettingsError):  # it has just been stopped on its own machine
                controller.extend(seconds_left)
        if status.state is State.FAILED:
            return _retold(controller.allocation_status() or KeepGPUError(status.reason))
        return status

    def release(self) -> None:
        if self._controller:
            self._controller.release()

    def _begin(self) -> GlobalGPUController:
        if (visible := len(find_backend().gpus())) > 1:
            raise UnavailableError(
                f"Ray shows this holder {visible} GPUs instead of its own; start Ray on that node "
                "without RAY_EXPERIMENTAL_NOSET_*_VISIBLE_DEVICES"
            )
        controller = GlobalGPUController([0], **self._options)
        controller.keep(block=False)
        return controller


def _retold(error: KeepGPUError) -> KeepGPUError:
    """With the GPU numbered as on its node, and without advice that is for one machine only."""
    message = re.sub(r"\bGPU 0\b", f"GPU {ray.get_gpu_ids()[0]}", first_line(error))
    if type(error) is NotObtainedError:
        message += "\nRay does not know of that work, so cannot wait for it. --share holds anyway."
    return type(error)(message)
