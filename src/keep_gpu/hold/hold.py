"""One hold, from the queue to its end: listed on the machine, started all or nothing, watched."""

import atexit
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict

from keep_gpu.control.controller import GPUController, blank_status
from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import (
    DeviceError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    ReleaseTimeoutError,
    SettingsError,
)
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.hold.lifecycle import Expiry
from keep_gpu.hold.loans import Lending
from keep_gpu.hold.requests import Reception
from keep_gpu.machine import registration
from keep_gpu.machine.admission.admission import Admission
from keep_gpu.settings import HoldSettings
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.notify import Notifier
from keep_gpu.system.text import first_line
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

Loop = Callable[[HoldSettings, Backend, GPUController], None]  # what each GPU's thread runs

_QUEUE_SECONDS = 0.2
_BORROWER_SECONDS = 0.5
_LONGEST_SLEEP_SECONDS = 3600
_EXIT_SECONDS = 2

# These change all the time in a waiter's reason, and are not worth a new log line.
_AMOUNTS = re.compile(r" ?[\d.]+(%| (B|[KMGT]iB|d|h|min|s)\b)")


class Hold:
    """Begins when it is made, on a thread of its own. Any thread may then use it."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        candidates: Sequence[GPU],
        loop: Loop,
        *,
        dedicated: bool = False,
        command: str | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`dedicated`: this process does nothing else. `command`: the job that it is for."""
        self.settings = settings
        self.name = settings.name or registration.new_name()
        self.dedicated, self.command = dedicated, command
        self.expiry = Expiry(settings.duration)
        self.notifier = Notifier(settings.notify)
        self.error: KeepGPUError | None = None
        self.queued = self.held = self.ended = False
        self.cancel_job: Callable[[], None] | None = None  # what `stop` does while our job runs
        self._backend, self._candidates, self._loop = backend, candidates, loop
        self._on_change = on_change
        self._began = time.monotonic()
        self._changed = threading.Condition()
        self._coordinator = Coordinator(self._changed)
        self.lending = Lending(self.name, self._coordinator)
        self._admission: Admission | None = None
        self._crewless = (State.ALLOCATING, "looking at the GPUs")  # the status until a crew starts
        self._stop_reason: str | None = None
        self._stop_after_loan: str | None = None
        self._freed = False
        self._reception = Reception(self)
        self._server = registration.register(self._reception)
        _live.add(self)
        threading.Thread(target=self._run, name="keep-gpu-hold", daemon=True).start()

    # For any thread

    def statuses(self) -> list[GPUStatus]:
        stations = self._coordinator.stations
        return [each.status for each in stations] or [
            blank_status(gpu, *self._crewless) for gpu in self._candidates
        ]

    @property
    def stations(self) -> list[GPUController]:
        return self._coordinator.stations

    @property
    def wants(self) -> list[str]:
        """The UUIDs that later waiters should leave to this one."""
        return self._admission.wants if self._admission else [g.uuid for g in self._candidates]

    @property
    def ending(self) -> bool:
        """Whether it has ended, or is about to."""
        return self._freed or self._stop_reason is not None

    def wait_until_held(self) -> None:
        """Return once the memory is held, or the hold was released. Raise if it failed."""
        self._wait_for(lambda: self.held or self.ended)
        if self.error and not self.held:
            raise self.error

    def request_stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._announce()

    def stop_after_loan(self, reason: str) -> None:
        self._stop_after_loan = reason
        self._announce()

    def release(self, reason: str, timeout: float) -> None:
        self.request_stop(reason)
        self.wait_until_freed(timeout)
        self._wait_for(lambda: self.ended)

    def wait_until_freed(self, timeout: float) -> None:
        if not self._wait_for(lambda: self._freed, timeout):
            stuck = ", ".join(str(each.gpu) for each in self._coordinator.active) or self.name
            raise ReleaseTimeoutError(
                f"{stuck}: not released after {format_duration(timeout)}; the driver is busy or "
                "hung, and the memory is freed when it returns or the process exits"
            )

    def extend(self, seconds: float) -> None:
        with self._changed:
            self.expiry.extend(seconds)
        self._announce()

    def _wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout))

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
        self._on_change()

    # The hold's own thread

    def _run(self) -> None:
        error = None
        try:
            if self._obtain():
                self._watch()
        except KeepGPUError as failure:
            error = failure
        except Exception as failure:
            log.debug("the hold failed", exc_info=True)
            error = KeepGPUError(f"unexpected {type(failure).__name__}: {first_line(failure)}")
            error.__cause__ = failure
        reason = self._stop_reason or "the hold as a whole failed"
        self._coordinator.stop(reason)
        self._crewless = (State.FAILED, str(error)) if error else (State.RELEASED, reason)
        self.error = error
        if self._server:
            self._server.drop_all()  # before `stop` hears back, so that the name is free again
        self._freed = True
        self._announce()
        if self._server:
            self._server.close()
        _live.discard(self)
        self.ended = True
        self._announce()

    def _obtain(self) -> bool:
        """True once every GPU is held; false if the hold was stopped first."""
        settings = self.settings
        for gpu in self._candidates:
            if gpu.exclusive and settings.yield_to != "none":
                raise SettingsError(
                    f"{gpu}: yielding needs to see processes arrive, but in exclusive-process "
                    "mode none can start during a hold; hand it over with `keep-gpu run`"
                )
        admission = Admission(
            settings, self._backend, self._candidates, self._server, self._for_job
        )
        self._admission = admission
        with closing(admission):
            lost_races = 0
            while not self._stop_reason:
                gpus = admission.attempt(abandoned=lambda: self.ending)
                if self.ending:
                    break
                if gpus:
                    if self._start(gpus):
                        return not self._stop_reason
                    admission.rejoin()
                    self._wait_for(lambda: self._stop_reason, settings.interval)
                elif error := admission.hopeless():
                    raise error
                elif settings.wait:
                    self._queue(admission.reason)
                elif admission.outrun and lost_races < len(self._candidates):
                    lost_races += 1
                else:
                    raise admission.refusal()
        return False

    @property
    def _for_job(self) -> bool:
        return self.command is not None

    def _queue(self, reason: str) -> None:
        timeout = self.settings.wait_timeout
        if timeout is not None and time.monotonic() - self._began >= timeout:
            raise NotObtainedError(f"gave up after waiting {format_duration(timeout)}: {reason}")
        if _AMOUNTS.sub("", reason) != _AMOUNTS.sub("", self._crewless[1]):
            log.info("waiting: %s", reason)
        self._crewless = (State.WAITING, reason)
        if not self.queued:
            self.queued = True
            self._announce()
        self._wait_for(lambda: self._stop_reason, _QUEUE_SECONDS)

    def _start(self, gpus: list[GPU]) -> bool:
        """Reserve on all GPUs at once. False if a job beat us to it and we are to wait on."""
        crew = self._coordinator
        stations = [GPUController(gpu, self.name, self.dedicated, self._announce) for gpu in gpus]
        crew.start(stations, functools.partial(self._loop, self.settings, self._backend))
        self._wait_for(lambda: self._stop_reason or crew.error or crew.all_started)
        if self._stop_reason or not (error := crew.error):
            return True
        passing = isinstance(error, NotObtainedError) and not isinstance(error, NeverFitsError)
        if not (self.settings.wait and passing):
            raise error
        crew.stop("another GPU of the hold was not to be had")
        crew.stations = []
        self._queue(str(error))
        return False

    def _watch(self) -> None:
        self.expiry.start()
        for station in self._coordinator.stations:
            if station.gpu.exclusive and not self._for_job:
                stays = station.status.engine == "torch"
                log.warning(
                    "%s is in exclusive-process mode: no other process can start on it %s",
                    station.gpu,
                    "until this one exits" if stays else "during the hold",
                )
        self._notify("obtained", self._coordinator.stations)
        self.held = True
        self._announce()
        mourned: set[GPUController] = set()
        while not self._stop_reason:
            if lost := [each for each in self._coordinator.failed if each not in mourned]:
                mourned.update(lost)
                self._notify("lost", lost)
                for station in lost:
                    if self._server and self._admission:
                        self._server.drop(self._admission.claimed[station.gpu])
            if len(mourned) == len(self._coordinator.stations):
                raise DeviceError("; ".join(str(each.error) for each in self._coordinator.failed))
            if self.expiry.take_notice():
                self._notify("expiring", self._coordinator.active)
            # A job's claim lasts for its whole life, so a hold outlives its time while lent.
            ending = "its time is up" if self.expiry.seconds_left == 0 else self._stop_after_loan
            if ending and not self.lending.has_borrower():
                self._stop_reason = ending
                return
            self.lending.check_borrower()
            with self._changed:
                if not self._stop_reason and len(self._coordinator.failed) == len(mourned):
                    lent = self.lending.borrower is not None
                    longest = _BORROWER_SECONDS if lent else _LONGEST_SLEEP_SECONDS
                    pause = 0 if self._stop_after_loan else self.expiry.seconds_to_next_event()
                    self._changed.wait(min(longest, pause or longest * lent))

    def _notify(self, event: str, stations: Sequence[GPUController]) -> None:
        gpus = [asdict(station.status) for station in stations]
        details = self._reception.describe() | {"pid": os.getpid(), "gpus": gpus}
        del details["state"]  # the event says what has become of it
        self.notifier.send(event, details)


_live: set[Hold] = set()
os.register_at_fork(after_in_child=_live.clear)


@atexit.register
def _release_all() -> None:
    """Get our threads out of the driver before the interpreter goes, but never wait long."""
    holds, deadline = list(_live), time.monotonic() + _EXIT_SECONDS
    reason = "the program is exiting"
    for hold in holds:
        hold.request_stop(reason)
    for hold in holds:
        with suppress(ReleaseTimeoutError):
            hold.release(reason, deadline - time.monotonic())
