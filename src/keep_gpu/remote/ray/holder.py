"""The actor in a GPU bundle: an ordinary hold, on the one GPU that Ray shows it."""

from dataclasses import replace
from typing import Any

import ray

from keep_gpu.devices.detect import find_backend
from keep_gpu.devices.nvidia.backend import holding_variables
from keep_gpu.errors import KeepGPUError, NotObtainedError, UnavailableError
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.launch import candidates, launch
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.settings import HoldSettings
from keep_gpu.status import Cause, GPUStatus, State
from keep_gpu.system.text import first_line


class Holder:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._hold: Hold | None = None
        self._expiring = False

    def keep(self, seconds_left: float | None) -> GPUStatus | KeepGPUError | dict[str, str]:
        """Begin at the first call, and at each one say how it is going.

        With the expiry, the machine's own `keep-gpu status` shows it, and the memory is freed on
        time even if the keeper is gone.

        If it lacks variables for the driver, it returns those instead. Setting one here could
        crash the process, since Ray's own threads read the environment.
        """
        if self._hold is None and (lacking := holding_variables(self._options["engine"])):
            return lacking
        try:
            hold = self._hold = self._hold or self._launch()
        except KeepGPUError as error:
            return _for_ray(error)
        # Set the expiry only now, as the hold's clock starts when it has its memory.
        if seconds_left and hold.was_held and not self._expiring:
            self._expiring = True
            hold.expire_within(seconds_left)
        (status,) = hold.statuses()
        if status.state is State.FAILED:
            return _for_ray(hold.failure or KeepGPUError(status.reason))
        return status

    def release(self) -> None:
        if self._hold:
            self._hold.release(Ending(Cause.RELEASED, "released by its Ray hold"))

    def _launch(self) -> Hold:
        settings = HoldSettings.parse({**self._options, "gpu_ids": [0]})
        backend = find_backend(dedicated=True, engine=settings.engine)
        if (visible := len(backend.gpus())) > 1:
            raise UnavailableError(
                f"Ray shows this holder {visible} GPUs instead of its own; start Ray on that node "
                "without RAY_EXPERIMENTAL_NOSET_*_VISIBLE_DEVICES"
            )
        (gpu,) = candidates(settings, backend)
        as_on_its_node = replace(gpu, shown_as=str(ray.get_gpu_ids()[0]))
        return launch(settings, backend, [as_on_its_node], dedicated=True)


def _for_ray(error: KeepGPUError) -> KeepGPUError:
    """The error without the advice on its later lines, which does not apply on Ray."""
    message = first_line(error)
    if type(error) is NotObtainedError:
        message += "\nRay does not know of that work, so cannot wait for it. --share holds anyway."
    return type(error)(message)
