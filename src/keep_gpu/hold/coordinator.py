"""The controllers of one hold, one for each GPU: started, ordered and stopped together."""

import threading
import time
from collections.abc import Callable, Collection, Sequence

from keep_gpu.control.controller import GPUController
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import SettingsError
from keep_gpu.hold.events import Event, GPUChanged, Remark
from keep_gpu.settings import HoldSettings
from keep_gpu.status import GPUStatus, State

_OBEY_SECONDS = 20


class Coordinator:
    """Its waits are on `changed`, and so let go of that lock meanwhile."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        dedicated: bool,
        changed: threading.Condition,
        publish: Callable[[Event], None],
    ) -> None:
        self.controllers: tuple[GPUController, ...] = ()
        self._settings, self._backend, self._dedicated = settings, backend, dedicated
        self._changed, self._publish = changed, publish
        self._remarks: set[str] = set()

    @property
    def active(self) -> list[GPUController]:
        return [each for each in self.controllers if not each.status.state.ended]

    @property
    def failed(self) -> list[GPUController]:
        return [each for each in self.controllers if each.status.state is State.FAILED]

    def on(self, gpus: Collection[GPU]) -> list[GPUController]:
        return [each for each in self.active if each.gpu in gpus]

    def start(self, gpus: Sequence[GPU], abandoned: Callable[[], bool]) -> None:
        """Reserve on all GPUs at once. If one fails, stop the others and raise its error."""
        with self._changed:
            for gpu in gpus:
                controller = self._build(gpu)
                controller.start()
                self.controllers += (controller,)  # only one that has started will ever report
            self._changed.wait_for(lambda: abandoned() or self.failed or self._all_hold())
            if self.failed and (error := self.failed[0].error) and not abandoned():
                self.stop("another GPU of the hold was not to be had")
                raise error

    def _all_hold(self) -> bool:
        return all(each.status.state is not State.ALLOCATING for each in self.controllers)

    def _build(self, gpu: GPU) -> GPUController:
        return GPUController(
            gpu,
            self._backend,
            self._settings,
            dedicated=self._dedicated,
            changed=self._changed,
            on_change=self._on_change,
            on_remark=self._on_remark,
        )

    def _on_change(self, controller: GPUController, before: GPUStatus) -> None:
        self._publish(GPUChanged(controller.gpu, before, controller.status, controller.error))

    def _on_remark(self, text: str) -> None:
        with self._changed:
            if text not in self._remarks:  # every GPU may have the same to say
                self._remarks.add(text)
                self._publish(Remark(text))

    def reset(self) -> None:
        """Forget the controllers of a start that failed."""
        self.controllers = ()

    def yield_to_owner(self) -> None:
        """Return once every controller is watching for the owner's processes."""
        for controller in self.active:
            if controller.gpu.exclusive:
                raise SettingsError(
                    "in exclusive-process mode, no process can arrive during a hold"
                )
            if controller.why_blind and self._settings.yield_to == "none":
                raise SettingsError(f"processes cannot be seen to arrive: {controller.why_blind}")
        for controller in self.active:
            controller.order(yield_to_owner=True)
        self.wait_until_obeyed([each.gpu for each in self.active])

    def wait_until_obeyed(self, gpus: Collection[GPU]) -> bool:
        """Taking memory back counts as obeyed after one attempt."""
        with self._changed:
            return self._changed.wait_for(
                lambda: all(each.up_to_date for each in self.on(gpus)), _OBEY_SECONDS
            )

    def stop(self, reason: str) -> None:
        """Return once every controller has freed what it held, however long that takes."""
        with self._changed:
            for controller in self.active:
                controller.order(stop=reason)
            self._changed.wait_for(lambda: not self.active)

    def stuck(self, seconds: float) -> list[GPUController]:
        """Those that should have been heard from this long ago."""
        return [each for each in self.active if each.due < time.monotonic() - seconds]

    def all_stuck(self, seconds: float) -> bool:
        return 0 < len(self.stuck(seconds)) == len(self.active)
