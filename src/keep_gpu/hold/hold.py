"""One hold: the thread that keeps its book, and the calls that look at it and steer it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol

from keep_gpu.errors import AllocationError, DeviceError, KeepGPUError, ReleaseTimeoutError
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.hold import messages as m
from keep_gpu.hold import rules, waiters
from keep_gpu.hold.acquisition import Acquisition
from keep_gpu.hold.book import Book
from keep_gpu.hold.coordinator import Coordinator
from keep_gpu.hold.describer import Describer
from keep_gpu.hold.events import EventBus
from keep_gpu.hold.follower import LOOK_SECONDS, Follower
from keep_gpu.hold.lifecycle import Ending, Expiry
from keep_gpu.hold.lookout import Lookout
from keep_gpu.machine import claims, limits, protocol, requests
from keep_gpu.machine.limits import Limit
from keep_gpu.machine.loan_client import LoanClient
from keep_gpu.machine.protocol import Wanted
from keep_gpu.machine.registration import new_name
from keep_gpu.machine.server import Server, most_unanswered
from keep_gpu.machine.sockets import Peer
from keep_gpu.options import HoldSettings
from keep_gpu.status import Cause, GPUStatus, HoldStatus, LoanKind, Phase, State
from keep_gpu.storage import history
from keep_gpu.system.console import as_our_error
from keep_gpu.system.leftovers import Leftovers
from keep_gpu.system.processes import Process
from keep_gpu.system.records import Record
from keep_gpu.system.threads import Mailbox, best_effort, best_effort_in_thread

RELEASE_SECONDS = 10.0

_OBEY_SECONDS = 20


class ForJob(Protocol):
    """The job that a hold is made for. The machine knows the two as one, by the job's name."""

    id: str

    def describe(self, hold: HoldStatus) -> HoldStatus: ...

    def obey(self, peer: Peer, request: protocol.Request) -> Any: ...


class Hold:
    """Any thread may use it. Only its own thread takes steps, and nothing there can block."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        candidates: Sequence[GPU],
        *,
        dedicated: bool = False,
        job: ForJob | None = None,
    ) -> None:
        """`dedicated`: this process does nothing else."""
        self.name = settings.name or new_name()
        self.id, self.job = job.id if job else history.new_id(self.name), job
        settings, self.notify_command = replace(settings, name=self.name), settings.notify
        for_job = job is not None
        self._book = Book(
            settings,
            Expiry(settings.duration),
            for_job,
            dedicated,
            candidates[0].simulated,
            most_unanswered(),
        )
        self._inputs: Mailbox[m.Input] = Mailbox()
        self._changed = threading.Condition()  # notified of each new phase
        self._coordinator = Coordinator(settings, backend, dedicated, self._inputs.put)
        self._acquisition = Acquisition(settings, backend, candidates, for_job, self._inputs.put)
        self._lessee: Process | None = None
        self._follower = Follower(self._inputs.put)
        self._lookout = Lookout(backend, lambda: self._book, self._inputs.put)
        self._device = backend.device
        self._describer = Describer(self.id, candidates, self._coordinator, self._acquisition)

    def start(self, server: Server | None, bus: EventBus) -> None:
        """`server` has the hold's name, and will have its ticket and claims."""
        self._server, self._bus = server, bus
        self._thread = threading.Thread(target=self._run, name="keep-gpu-hold", daemon=True)
        self._driver = DriverWatch(self._device, self._wake_watchers)
        self._follower.start()
        self._thread.start()
        self._acquisition.start(server)
        if server and not self.job:
            best_effort_in_thread("minding the queue", self._mind_the_queue)

    def _mind_the_queue(self) -> None:
        while not self._wait_until(lambda: self._book.life.is_stopping, waiters.LOOK_SECONDS):
            with best_effort("a look at the queue", logging.DEBUG):
                found = waiters.look(book := self._book)
                if found.tickets or book.wanted_by or book.allotted:
                    self._inputs.put(found)

    def _wake_watchers(self) -> None:
        self._coordinator.wake_all()
        self._lookout.wake()

    # Looking

    @property
    def phase(self) -> Phase:
        return self._book.life.phase

    @property
    def ending(self) -> Ending | None:
        """Why it has ended, or is going to."""
        return self._book.life.ending

    @property
    def was_held(self) -> bool:
        return self._book.was_held

    @property
    def failure(self) -> KeepGPUError | None:
        """Why it has failed, or else why one of its GPUs lacks its memory."""
        if self.ending and self.ending.error and self.phase is Phase.ENDED:
            return self.ending.error
        reports = self._describer.reports(self._book)
        refused = (
            AllocationError(f"{each.gpu}: {each.status.reason}", each.status.shortfall_bytes)
            for each in reports
            if each.status.state is State.YIELDED and each.status.attempts
        )
        return next((each.error for each in reports if each.error), None) or next(refused, None)

    def statuses(self) -> list[GPUStatus]:
        return [each.status for each in self._describer.reports(self._book)]

    def snapshot(self) -> HoldStatus:
        status = self._describer.status(self._book)
        return self.job.describe(status) if self.job else status

    def is_stuck(self, seconds: float) -> bool:
        """Whether all its GPUs should have been heard from this long ago."""
        stuck = [self._coordinator.is_stuck(each.gpu, seconds) for each in self._book.active]
        return bool(stuck) and all(stuck)

    def wants(self) -> Wanted:
        """What later waiters should leave to it."""
        admission = self._acquisition.admission
        wanted, book = admission.wants() if admission else Wanted(), self._book
        # Or two idle holds would give way to each other for ever.
        is_idle = book.is_reclaiming and book.given.keys() <= book.still_idle
        return replace(wanted, within_reach=()) if is_idle else wanted

    def claim_descriptors(self) -> list[int]:
        """A child that inherits these keeps the GPUs claimed."""
        return self._server.descriptors(claims.FOLDER) if self._server else []

    # Waiting

    def _wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)

    def snapshots(self, longest_seconds: float) -> Iterator[HoldStatus]:
        """One at each new phase, and at least this often. The last is of the ended hold."""
        while (status := self.snapshot()).phase is not Phase.ENDED:
            yield status
            self._wait_until(lambda: self._book.phase is not status.phase, longest_seconds)
        yield status

    def wait_until_held(self) -> None:
        """Return once the memory is held, or the hold was ended first. Raise if it failed."""
        self._wait_until(lambda: self.was_held or self.phase is Phase.ENDED)
        if not self.was_held and self.ending and self.ending.error:
            raise self.ending.error

    # Steering

    def post(self, call: m.Call[Any]) -> futures.Future[Any]:
        """Cancelling the future of a request for a loan gives up its place."""

        def on_done(future: futures.Future[Any]) -> None:
            if future.cancelled() and isinstance(call.request, requests.Lend):
                self._inputs.put(m.HungUp(call))

        call.future.add_done_callback(on_done)
        self._inputs.put(call)
        if self.phase is Phase.ENDED:  # its thread may have gone, and the book no longer changes
            self._carry_out(rules.step(self._book, call, time.monotonic())[1])
        return call.future

    def ask(self, request: object, reply: type[Record], timeout: float = _OBEY_SECONDS) -> Record:
        """As another process would, for this one. Only a driver that hangs keeps the reply back."""
        future: futures.Future[Record] = self.post(m.Call(request))
        if not futures.wait([future], min(timeout, _OBEY_SECONDS)).done:
            raise ReleaseTimeoutError(f"{self.name} could not free its memory in time")
        return future.result()

    def end(self, ending: Ending, drain: bool = True) -> None:
        """Begin to end. With `drain`, a hold that is lent goes on until its loans are over."""
        self.post(m.Call(m.End(ending, drain))).result()

    def release(self, ending: Ending, timeout: float = RELEASE_SECONDS) -> None:
        """End at once, and return when the memory is free. Raises `ReleaseTimeoutError`."""
        deadline = time.monotonic() + timeout
        self.post(m.Call(m.End(ending, drain=False)))
        if not self._wait_until(lambda: self.phase is Phase.ENDED, timeout):
            raise self._book.release_timeout(timeout)
        self.wait_for_subscribers(deadline - time.monotonic())

    def wait_for_subscribers(self, timeout: float | None = None) -> None:
        """If it has ended, until the log, the history and the others have heard so."""
        if self.phase is Phase.ENDED:
            self._thread.join(timeout)

    def release_or_raise(self, ending: Ending, timeout: float = RELEASE_SECONDS) -> None:
        """As `release`, and raise the error of a GPU that fails to free its memory."""
        reports = self._describer.reports(self._book)
        holding = {each.gpu for each in reports if each.status.held_bytes}
        self.release(ending, timeout)
        for report in self._book.failed:
            if report.gpu in holding and isinstance(report.error, DeviceError):
                raise report.error

    def check_not_ending(self) -> None:
        self._book.check_not_ending()

    def extend(self, seconds: float, callers_limit: Limit | None = None) -> None:
        """Raises `NotPermittedError` beyond the limit, which the admin may have changed since."""
        known = filter(None, [limits.current().duration, callers_limit])
        limit = min(known, key=lambda each: each.value, default=None)
        self.post(m.Call(requests.Extend(seconds, limit))).result()

    def expire_within(self, seconds: float) -> None:
        self.post(m.Call(m.CapTime(seconds))).result()

    def lease_to(self, process: Process, mark: str | None = None) -> None:
        """End once that process has, and all that carry the mark, unless `confirm` comes first."""

        def follow() -> None:
            leftovers = Leftovers(mark) if mark else None
            while not self._wait_until(lambda: self._book.life.is_stopping, LOOK_SECONDS):
                is_over = process.has_ended() and not (leftovers and leftovers.look_or("unknown"))
                if is_over and self._lessee is process:
                    reason = "the shell or program that it was for has ended"
                    self.end(Ending(Cause.RELEASED, reason))
                    return

        self._lessee = process
        best_effort_in_thread("following a process", follow)

    def confirm(self) -> None:
        self.check_not_ending()
        self._lessee = None
        self._bus.release_withheld()

    def requeue(self, uuids: Collection[str], at_ns: int) -> None:
        if admission := self._acquisition.admission:
            admission.requeue(uuids, at_ns)

    @contextmanager
    def freed(self) -> Iterator[None]:
        """Free all the memory for a block of this program. Raises if the hold is ending."""
        loan, pid = LoanClient(self, requests.Lend(LoanKind.BLOCK, at_once=True)), os.getpid()
        try:
            loan.take(wait_seconds=0)
            yield
        finally:
            if os.getpid() == pid:  # a child that was forked in the block has no hold
                with suppress(ReleaseTimeoutError):  # it goes on trying to take its memory back
                    loan.give_back()

    # The hold's thread

    def _run(self) -> None:
        stepped_at = time.monotonic()
        while self.phase is not Phase.ENDED:
            message = self._inputs.get(self._book.next_deadline(stepped_at) - time.monotonic())
            self._step(message, stepped_at := time.monotonic())
        while message := self._inputs.get(0):
            self._step(message, stepped_at)
        self._follower.close()
        self._driver.close()
        self._lookout.wake()  # to end
        if self._server:
            self._server.close()
        self._bus.join()

    def _step(self, message: m.Input, now: float) -> None:
        before = self._book
        try:
            book, effects = rules.step(before, message, now)
        except Exception as error:  # a bug, which must not leave the GPUs held
            failure = as_our_error(error)
            abort = m.Call(m.End(Ending.of(failure), drain=False))
            book, effects = rules.step(before, abort, now)
            effects += [m.Reply(message, failure)] if isinstance(message, m.Call) else []
        self._describer.note_times(before, book)
        self._book = book
        self._carry_out(effects)
        if book.has_given_masks or book.notebook_pids:
            self._lookout.start(self._driver)
        if book.life != before.life:
            with self._changed:
                self._changed.notify_all()

    def _carry_out(self, effects: list[m.Effect]) -> None:
        for effect in effects:
            with best_effort("an effect of the hold's step"):
                match effect:
                    case m.Reply(call, answer):
                        _reply(call.future, answer)
                    case m.Order(gpu, orders):
                        self._coordinator.order(gpu, orders, self._driver)
                    case m.Follow(loans):
                        self._follower.follow(loans)
                    case m.Errand():
                        self._acquisition.do(effect)
                    case _:
                        self._bus.publish(effect, self.snapshot())


def _reply(future: futures.Future[Any], answer: object) -> None:
    with suppress(futures.InvalidStateError):  # its caller has given up
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)
