"""One hold: the thread that supervises it from the queue to its end, and calls to steer it."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from keep_gpu import __version__
from keep_gpu.control.controller import blank_status
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import (
    DeviceError,
    KeepGPUError,
    NotObtainedError,
    ReleaseTimeoutError,
)
from keep_gpu.hold import events
from keep_gpu.hold.acquisition import Acquisition
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.hold.events import Event, EventBus, Subscriber
from keep_gpu.hold.lending import Lending
from keep_gpu.hold.lifecycle import Cause, Ending, Lifecycle, Trigger
from keep_gpu.hold.state_machine import StateMachine
from keep_gpu.hold.timers import Timers
from keep_gpu.machine.admission.admission import Admission
from keep_gpu.machine.ipc.server import Server
from keep_gpu.machine.registration import new_name
from keep_gpu.settings import HoldSettings
from keep_gpu.status import UNRESPONSIVE, GPUStatus, HeldGPU, HoldStatus, Phase, State
from keep_gpu.system.console import as_our_error
from keep_gpu.system.processes import Process, user_name
from keep_gpu.system.records import LONGEST_TEXT
from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp, format_duration, format_time, now_text

RELEASE_SECONDS = 10.0

_BORROWER_SECONDS = 0.5
_FOLLOW_SECONDS = 0.25
_STUCK_SECONDS = 30
_SUBSCRIBER_SECONDS = 1.5
_LONGEST_GPU_REASON = 250  # so that a snapshot of 64 GPUs fits in one message


class Hold:
    """Any thread may use it. One lock guards every change; `snapshot` needs none."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        candidates: Sequence[GPU],
        *,
        dedicated: bool = False,
        command: str | None = None,
    ) -> None:
        """`dedicated`: this process does nothing else. `command`: the job that it is for."""
        self.name = settings.name or new_name()
        self.settings = replace(settings, name=self.name)
        self.dedicated, self.command = dedicated, command
        self._backend, self._candidates = backend, candidates
        self._state = state = StateMachine(self.name)
        self._events = EventBus()
        self.coordinator = Coordinator(
            self.settings, backend, dedicated, state.changed, self._publish
        )
        self.lending = Lending(state, self.coordinator, settings.share)
        self.acquisition = Acquisition(settings, state, self.coordinator, self._publish)
        # Of `all`, a job is promised the whole card.
        self._promised_bytes = {
            gpu.uuid: settings.vram_to_keep.on(gpu.total_bytes, gpu.total_bytes)
            for gpu in candidates
        }
        self._timers = Timers(settings, self._publish)
        self._started_at = now_text()
        self._held_since: Timestamp | None = None

    def subscribe(self, subscriber: Subscriber) -> None:
        """Before `start`."""
        self._events.subscribe(subscriber)

    def start(self, server: Server | None) -> None:
        """`server` has the hold's name, and will have its ticket and claims."""
        self.server = server
        self._thread = threading.Thread(target=self._run, name="keep-gpu-hold", daemon=True)
        self._publish(events.Launched())
        self._thread.start()

    # Looking

    @property
    def phase(self) -> Phase:
        return self._state.current.phase

    @property
    def ending(self) -> Ending | None:
        """Why it has ended, or is going to."""
        return self._state.current.ending

    @property
    def failure(self) -> KeepGPUError | None:
        """Why it has failed, or else why the first of its GPUs has."""
        if self.ending and self.ending.error and self.phase is Phase.ENDED:
            return self.ending.error
        return next((each.error for each in self.coordinator.failed), None)

    @property
    def was_held(self) -> bool:
        return self._held_since is not None

    def statuses(self) -> list[GPUStatus]:
        """Of the GPUs that were taken or, until then, of the candidates."""
        if controllers := self.coordinator.controllers:
            return [each.status for each in controllers]
        life = self._state.current
        return [blank_status(gpu, *self._untaken(gpu, life)) for gpu in self._candidates]

    def _untaken(self, gpu: GPU, life: Lifecycle) -> tuple[State, str]:
        if life.ending:
            return State.FAILED if life.ending.error else State.RELEASED, life.ending.reason
        if life.phase is not Phase.QUEUED:
            return State.ALLOCATING, "looking at the GPUs"
        obstacle = self.acquisition.waiting_for.passed_over.get(gpu)
        return State.WAITING, obstacle.text if obstacle else "free"

    def snapshot(self) -> HoldStatus:
        life, loans = self._state.current, self.lending.loans.current
        commands = [loan.request.command for loan in loans if loan.request.command]
        command = commands[0] if commands else self.command
        reason = self.acquisition.waiting_for.summary if life.phase is Phase.QUEUED else None
        reason = life.ending.reason if life.ending else reason
        left = self._timers.expiry.seconds_left(time.monotonic())
        if life.ending and life.ending.cause is not Cause.EXPIRED:
            left = None
        return HoldStatus(
            name=self.name,
            pid=os.getpid(),
            uid=os.geteuid(),
            user=user_name(os.geteuid()),
            state="holding" if life.phase is Phase.LENT and not command else life.state,
            phase=life.phase,
            reason=reason and printable(reason, LONGEST_TEXT),
            note=self.settings.note,
            command=command and printable(command, LONGEST_TEXT),
            started_at=self._started_at,
            held_since=self._held_since,
            expires_at=None if left is None else format_time(time.time() + left),
            for_job=self.command is not None,
            waiting_pids=self.lending.loans.waiting_pids,
            simulated=self._candidates[0].simulated,
            gpus=self._held_gpus(),
            version=__version__,
        )

    def _held_gpus(self) -> tuple[HeldGPU, ...]:
        # A guest's threads also stand still while its program keeps the GIL.
        overdue = self.coordinator.stuck(_STUCK_SECONDS) if self.dedicated else []
        stuck = {each.gpu.uuid for each in overdue}
        gpus = []
        for status in self.statuses():
            reason = printable(status.reason, _LONGEST_GPU_REASON)
            gpu = replace(HeldGPU(**vars(status)), reason=reason)
            if self.command:
                gpu = replace(gpu, promised_bytes=self._promised_bytes[gpu.uuid])
            if status.state.holds_memory and status.uuid in stuck:
                gpu = replace(gpu, state=UNRESPONSIVE, reason="its thread is stuck in the driver")
            gpus.append(gpu)
        return tuple(gpus)

    def snapshots(self, longest_seconds: float) -> Iterator[HoldStatus]:
        """One at each change, and at least this often. The last is of the ended hold."""
        while (status := self.snapshot()).phase is not Phase.ENDED:
            yield status
            with self._state.changed:
                if self.phase is status.phase:
                    self._state.changed.wait(longest_seconds)
        yield status

    def wait_until_held(self) -> None:
        """Return once the memory is held, or the hold was ended first. Raise if it failed."""
        self._state.wait_for(lambda: self.was_held or self.phase is Phase.ENDED)
        if not self.was_held and self.ending and self.ending.error:
            raise self.ending.error

    def wait_until_ended(self, timeout: float) -> None:
        if not self._state.wait_for(lambda: self.phase is Phase.ENDED, timeout):
            stuck = ", ".join(str(each.gpu) for each in self.coordinator.active) or self.name
            raise ReleaseTimeoutError(
                f"{stuck}: not released after {format_duration(timeout)}; the driver is busy or "
                "hung, and the memory is freed when it returns or the process exits"
            )

    # Steering

    def end(self, ending: Ending) -> None:
        """Begin to end: at once or, while it is lent, by draining."""
        with self._state.changed:
            self.lending.reclaim()
            was_lent = self.phase is Phase.LENT
            self._state.advance(Trigger.END, ending)
            if was_lent:
                self._publish(events.Draining(ending))
                for controller in self.coordinator.active:
                    if controller.gpu not in self.lending.loans.lent:
                        controller.order(stop=ending.reason)

    def abort(self, ending: Ending) -> None:
        """Begin to end at once, even if it is lent."""
        self._state.advance(Trigger.ABORT, ending)

    def release(self, ending: Ending, timeout: float = RELEASE_SECONDS) -> None:
        """Abort, and return once the memory is free and the subscribers have had their moment."""
        self.abort(ending)
        self.wait_until_ended(timeout)
        self._thread.join()

    def check_not_ending(self) -> None:
        self._state.check_not_ending()

    def extend(self, seconds: float) -> None:
        with self._state.changed:
            self._state.check_not_ending()
            self._timers.extend(seconds)
            self._state.changed.notify_all()

    def expire_within(self, seconds: float) -> None:
        with self._state.changed:
            self._timers.expiry = self._timers.expiry.capped(seconds, time.monotonic())
            self._state.changed.notify_all()

    def end_with(self, process: Process) -> None:
        """End when that process does."""

        def follow() -> None:
            while process.is_running():
                if self._state.wait_for(self._state.is_stopping, _FOLLOW_SECONDS):
                    return
            self.end(Ending(Cause.RELEASED, "the shell or program that it was for has ended"))

        threading.Thread(target=follow, name="keep-gpu-follow", daemon=True).start()

    def yield_to_owner(self) -> None:
        """From now on. Raises `SettingsError` where processes cannot be seen to come."""
        with self._state.changed:
            self._state.check_not_ending()
            if not self.was_held:
                raise NotObtainedError(f"{self.name} has no GPUs yet")
            self.coordinator.yield_to_owner()

    def _publish(self, event: Event) -> None:
        with self._state.changed:
            self._events.publish(event, self.snapshot())

    # The supervising thread

    def _run(self) -> None:
        server = self.server
        try:
            for_job = self.command is not None
            admission = self.acquisition.run(self._backend, self._candidates, server, for_job)
            with self._state.changed:
                if not self._state.is_stopping():
                    self._begin_holding()
                    self._supervise(admission)
        except Exception as error:
            self.abort(Ending.of(as_our_error(error)))
        assert self.ending
        self.coordinator.stop(self.ending.reason)
        if self.was_held:
            self.acquisition.end_turn()
        if server:
            server.drop_all()  # before `stop` hears back, so that the name is free again
        with self._state.changed:
            self._state.advance(Trigger.FREED)
            self._publish(events.Ended(self.ending))
        if server:
            server.close()
        self._events.join(_SUBSCRIBER_SECONDS)

    def _begin_holding(self) -> None:
        controllers, self._held_since = self.coordinator.controllers, now_text()
        self._timers.start()
        self._state.advance(Trigger.RESERVED)
        for each in controllers:
            if each.gpu.exclusive and self.command is None:
                closes = each.reservation.closes_context
                how_long = "during the hold" if closes else "until this one exits"
                text = f"is in exclusive-process mode: no other process can start on it {how_long}"
                self._publish(events.Remark(f"{each.gpu} {text}"))
        gpus, seconds = tuple(each.gpu for each in controllers), self._timers.expiry.duration
        size, idle_timeout = self.settings.vram_to_keep, self.settings.idle_timeout
        self._publish(events.Obtained(gpus, size, seconds, idle_timeout))

    def _supervise(self, admission: Admission) -> None:
        """Return once the hold is stopping. The lock is held, except while this sleeps."""
        claimed = list(self.coordinator.controllers)
        while not self._state.is_stopping():
            ended = [each for each in claimed if each.status.state.ended]
            for controller in ended:
                claimed.remove(controller)
                admission.unclaim(controller.gpu)
            if lost := tuple(each.gpu.uuid for each in ended if each.error):
                self._publish(events.Lost(lost))
            if not claimed:
                raise DeviceError("; ".join(str(each.error) for each in self.coordinator.failed))
            self.lending.reclaim()
            pause = self._check_timers()
            if self.lending.has_borrowers:
                pause = min(pause, _BORROWER_SECONDS)
            if not self._state.is_stopping():
                self._state.changed.wait(min(pause, threading.TIMEOUT_MAX))

    def _check_timers(self) -> float:
        """Returns the time until the next check."""
        if not self.ending:
            used_at = max(each.used_at for each in self.coordinator.controllers)
            if ending := self._timers.check(
                time.monotonic() if self.phase is Phase.LENT else used_at
            ):
                self.end(ending)
        return math.inf if self.ending else self._timers.next_check() - time.monotonic()
