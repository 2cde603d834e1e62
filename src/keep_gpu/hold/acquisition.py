"""A hold's way to its GPUs: look, queue, claim and reserve, and queue again if that fails."""

import time
from collections.abc import Callable, Sequence

from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.hold.events import Event, Queued, Remark
from keep_gpu.hold.lifecycle import Trigger
from keep_gpu.hold.state_machine import StateMachine
from keep_gpu.machine.admission import queue
from keep_gpu.machine.admission.admission import Admission
from keep_gpu.machine.admission.choice import Choice
from keep_gpu.machine.admission.occupancy import Obstacle
from keep_gpu.machine.ipc.protocol import Wanted
from keep_gpu.machine.ipc.server import Server
from keep_gpu.settings import HoldSettings
from keep_gpu.status import Phase
from keep_gpu.units import format_duration


class Acquisition:
    def __init__(
        self,
        settings: HoldSettings,
        state: StateMachine,
        coordinator: Coordinator,
        publish: Callable[[Event], None],
    ) -> None:
        self.admission: Admission | None = None
        self.waiting_for = Choice([], {})
        self._settings, self._state = settings, state
        self._coordinator, self._publish = coordinator, publish
        self._began = time.monotonic()

    def run(
        self, backend: Backend, candidates: Sequence[GPU], server: Server | None, for_job: bool
    ) -> Admission:
        """Return once every GPU is held, or the hold is stopping. The result has the claims."""
        for gpu in candidates:
            if gpu.exclusive and self._settings.yield_to != "none":
                raise SettingsError(
                    f"{gpu}: yielding needs to see processes arrive, but in exclusive-process "
                    "mode none can start during a hold; hand it over with `keep-gpu run`"
                )
        self.admission = admission = Admission(
            self._settings, backend, candidates, server, for_job=for_job, warn=self._warn
        )
        try:
            admission.join_queue()
            while not self._state.is_stopping():
                choice = admission.attempt(self._state.is_stopping)
                if not choice.gpus:
                    self._queue(choice, admission.look_seconds)
                elif self._reserve(choice.gpus, admission):
                    self.end_turn()
                    break
        finally:
            admission.stop_looking()
        return admission

    def wants(self) -> Wanted:
        return self.admission.wants() if self.admission else Wanted()

    def end_turn(self) -> None:
        """Users take turns. A hold has had one when it gets its GPUs, and when it ends."""
        queue.requeue_own([each.gpu.uuid for each in self._coordinator.controllers])

    def _warn(self, text: str) -> None:
        self._publish(Remark(text))

    def _reserve(self, gpus: list[GPU], admission: Admission) -> bool:
        """False if a job was quicker to the memory, and we are back in the queue."""
        self._state.advance(Trigger.CLAIMED)
        try:
            self._coordinator.start(gpus, self._state.is_stopping)
        except NotObtainedError as error:
            if not self._settings.wait or isinstance(error, NeverFitsError):
                raise
            short = {each.gpu: Obstacle(each.status.reason) for each in self._coordinator.failed}
            self._coordinator.reset()
            admission.join_queue()
            self._queue(Choice([], short, "its memory was not to be had"), self._settings.interval)
            return False
        return True

    def _queue(self, choice: Choice, seconds: float) -> None:
        state, timeout = self._state, self._settings.wait_timeout
        if timeout is not None:
            if (left := self._began + timeout - time.monotonic()) <= 0:
                waited = format_duration(timeout)
                raise NotObtainedError(f"gave up after waiting {waited}: {choice.reason}")
            seconds = min(seconds, left)
        with state.changed:
            first, before = state.current.phase is not Phase.QUEUED, self.waiting_for
            self.waiting_for = choice
            # Who is on which GPU changes all day, so later news is only how many are free or ahead.
            if (first or choice.summary != before.summary) and not state.is_stopping():
                state.advance(Trigger.BLOCKED)
                self._publish(Queued(choice.reason if first else choice.summary))
            state.wait_for(state.is_stopping, seconds)
