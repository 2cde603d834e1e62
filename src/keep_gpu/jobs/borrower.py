"""A job as the machine knows it: its name, its place in line, and the loan of its GPUs.

It borrows from one of its owner's holds, or from a private hold in its own process.
"""

import functools
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from keep_gpu import __version__
from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.gpus import containers
from keep_gpu.gpus.base import HOLD_VARIABLE, Backend
from keep_gpu.gpus.detect import find_backend, visible_uuids
from keep_gpu.gpus.masks import drop_masks
from keep_gpu.hold import answers, events, launch
from keep_gpu.hold.events import Event, EventBus, Subscriber
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.rules import STOP_SECONDS
from keep_gpu.jobs.standby import Standby
from keep_gpu.machine import claims, loan_client, protocol, registration, requests
from keep_gpu.machine.handle import Handle, not_for_a_job
from keep_gpu.machine.requests import LentGPU, Stopped, StopResult
from keep_gpu.machine.server import Server
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import Cause, HeldGPU, HoldStatus, LoanKind, Phase, State
from keep_gpu.storage.job import Job
from keep_gpu.system import spawn
from keep_gpu.system.processes import user_name
from keep_gpu.system.threads import in_thread
from keep_gpu.units import Timestamp, now_text, time_in


class Cancellation(NamedTuple):
    reason: str
    by_name: bool


class Borrower(ABC):
    """The job is listed on the machine as soon as this is made."""

    loan: loan_client.LoanClient
    lender_pid: int

    def __init__(self, job: Job, subscriber: Subscriber, on_stop: Callable[[], None]) -> None:
        self.id, self._job, self._on_stop = job.id, job, on_stop
        self._subscribers: list[Subscriber] = [subscriber, self._hear]
        self._request = requests.Lend(
            LoanKind.JOB, job.command, job.mark, job.settings.target_utilization
        )
        self._timeout_at: Timestamp | None = None
        self._has_gpus, self._jobs_behind = False, 0
        self._ended = threading.Event()
        self.stop: Cancellation | None = None  # set by `keep-gpu stop`
        self.helper_pids: set[int] = set()  # our own child processes, which are no part of the job

    @property
    @abstractmethod
    def backend(self) -> Backend: ...

    @abstractmethod
    def status(self) -> HoldStatus: ...

    def borrow(self) -> tuple[LentGPU, ...]:
        """Wait for the GPUs, and return once their memory is free."""
        lent = self._take()
        self._has_gpus, self._timeout_at = True, time_in(self._job.settings.timeout)
        return lent

    @abstractmethod
    def _take(self) -> tuple[LentGPU, ...]: ...

    @abstractmethod
    def end(self, left_running: bool) -> None:
        """Give the GPUs back, even during `borrow`. `left_running`: the job still has processes."""

    def describe(self, hold: HoldStatus) -> HoldStatus:
        """The job's status, from that of its GPUs."""
        waiting_jobs = 0 if self._has_gpus else self._jobs_behind
        return self._job.describe(hold, timeout_at=self._timeout_at, waiting_jobs=waiting_jobs)

    def obey(self, peer: Peer, request: protocol.Request) -> Any:
        match request:
            case requests.Backlog(count):
                self._jobs_behind = count
                return None
            case requests.Stop(by_name=False) if self._has_gpus:
                return Stopped(StopResult.LEFT_RUNNING)
            case requests.Stop() if not request.is_for_later:
                self.stop = Cancellation(request.words(user_name(peer.uid)), request.by_name)
                self._on_stop()
                return in_thread(self._await_end)
        raise not_for_a_job(self._job.name, request)

    def _await_end(self) -> Stopped:
        if not self._ended.wait(STOP_SECONDS):
            raise KeepGPUError(f"{self._job.name} has had TERM, and is still ending")
        return Stopped(exiting=True)

    def _hear(self, event: Event, status: HoldStatus) -> None:
        if event.is_last:
            self._ended.set()


class OnPrivateHold(Borrower):
    """The hold lives in the job's process: a process of its own would add 0.2 s to `run`."""

    def __init__(self, job: Job, subscriber: Subscriber, on_stop: Callable[[], None]) -> None:
        super().__init__(job, subscriber, on_stop)
        self._hold = launch.launch_dedicated(
            replace(
                job.settings, vram_to_keep=job.settings.held_size, notify=None, yield_to="none"
            ),
            to_log=events.to_log_briefly,
            subscribers=[*self._subscribers, self._notify],
            job=self,
        )
        self._standby: Standby | None = None
        request = replace(self._request, at_once=job.settings.need == "all" or _is_container(job))
        self.loan, self.lender_pid = loan_client.LoanClient(self._hold, request), os.getpid()

    @property
    def backend(self) -> Backend:
        return find_backend(self._job.settings.simulate, dedicated=True)

    def _notify(self, event: Event, status: HoldStatus) -> None:
        """Of all but the hold's end, which is the job's: a job has one ending."""
        if self._job.settings.notify and not event.is_last:
            if event.kind == "obtained":  # the hold's words tell of an expiry
                event = event._replace(text=f"{status.label} has got its GPUs")
            events.to_command(self._job.settings.notify, event, status)

    def status(self) -> HoldStatus:
        return self._hold.snapshot()

    def _take(self) -> tuple[LentGPU, ...]:
        self._hold.wait_until_held()
        lent = self.loan.take(wait_seconds=0)
        if descriptors := self._hold.claim_descriptors():
            self._standby = Standby(self.status(), self._job.mark, descriptors)
            self.helper_pids = {self._standby.pid}
        return lent

    def end(self, left_running: bool) -> None:
        if self._standby and left_running:
            self._standby.take_over()
        elif self._standby:
            self._standby.dismiss()
        self._hold.release(Ending(Cause.RELEASED, "its job has ended"))


class OnHold(Borrower):
    """For `run --hold`. The job has a name and claims of its own."""

    def __init__(
        self,
        job: Job,
        subscriber: Subscriber,
        on_stop: Callable[[], None],
        hold: Handle,
        spooled: bool,
    ) -> None:
        super().__init__(job, subscriber, on_stop)
        self._hold, lender, settings = hold, hold.seen, job.settings
        loan_client.check_visible(lender, os.environ.get(HOLD_VARIABLE))
        request = replace(
            self._request.needing(settings.need or ("all" if _is_container(job) else None)),
            uuids=loan_client.uuids_of(lender, settings.gpu_ids),
            count=settings.count,
            spooled=spooled,
            requeue=bool(settings.requeue),
            is_next=bool(settings.next),
        )
        self.loan, self.lender_pid = loan_client.LoanClient(hold, request), lender.pid or 0
        self._gpus = HoldStatus(
            pid=os.getpid(),
            uid=lender.uid,
            user=lender.user,
            phase=Phase.LOOKING,
            simulated=lender.simulated,
            version=__version__,
        )
        self._server = Server(answers.responder(job.id, self.status, self.obey))
        registration.register(self._server, job.name)
        self._events = EventBus()
        for each in (events.to_log_briefly, *self._subscribers):
            self._events.subscribe(each)

    @functools.cached_property
    def backend(self) -> Backend:
        """Loaded late: on ROCm, a backend would cost each waiting job half a gigabyte."""
        return loan_client.backend_of(self._hold.seen)

    def status(self) -> HoldStatus:
        return self.describe(self._gpus)

    def _take(self) -> tuple[LentGPU, ...]:
        settings = self._job.settings
        try:
            lent = self.loan.take(settings.wait_seconds, self._on_queued)
        except HoldEndedError as error:
            raise HoldEndedError(f"its hold {error}") from None
        if os.environ.get(HOLD_VARIABLE) == settings.hold:
            _see_past_the_shells_mask([gpu.uuid for gpu in lent if gpu.is_new])
        reason, simulated = f"borrowed from {settings.hold}", self._gpus.simulated
        borrowed = HeldGPU(state=State.YIELDED, reason=reason, held_bytes=0, simulated=simulated)
        gpus = tuple(replace(borrowed, uuid=gpu.uuid) for gpu in lent)
        self._gpus = replace(
            self._gpus, phase=Phase.LENT, reason=None, held_since=now_text(), gpus=gpus
        )
        for gpu in lent:  # the job keeps its GPUs even if the hold is ended at once, or killed
            claims.add(self._server, gpu.uuid)
        return lent

    def _on_queued(self, refusal: str) -> None:
        reason = f"waiting for its turn on {self._job.hold}"
        self._gpus = replace(self._gpus, phase=Phase.QUEUED, reason=reason)
        lender, pid = self._hold.status(), os.getpid()
        place = lender.waiting_pids.index(pid) + 1 if pid in lender.waiting_pids else None
        # That the GPUs are lent to earlier jobs goes without saying.
        words = self.status().queued_words(place, "" if lender.is_lent else refusal)
        self._events.publish(Event("queued", words), self.status())

    def end(self, left_running: bool) -> None:
        """The hold itself follows whatever was left running."""
        self._server.drop_all()
        try:
            self.loan.give_back()
        finally:
            self._events.publish(Event("ended", "its job has ended", logging.DEBUG), self.status())
            self._server.close()
            self._events.join()


def _see_past_the_shells_mask(added_uuids: list[str]) -> None:
    """The hold may have grown since the job was submitted. A driver reads the mask only once."""
    if added_uuids and not {*added_uuids} <= {*spawn.call(visible_uuids)}:
        drop_masks()


def _is_container(job: Job) -> bool:
    """It cannot be paused while the memory is freed, so that is done first."""
    return containers.first_option(job.argv) is not None
