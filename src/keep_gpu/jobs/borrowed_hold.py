"""A job on one of its owner's holds. It has a name, a place in line and claims of its own."""

import functools
import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from keep_gpu import __version__
from keep_gpu.devices.base import HOLD_VARIABLE, Backend
from keep_gpu.devices.detect import drop_masks, visible_uuids
from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.hold import requests
from keep_gpu.hold.events import Event, EventBus, Subscriber, to_log_briefly
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.rules import STOP_SECONDS
from keep_gpu.jobs.job import Job
from keep_gpu.machine import borrowing, registration
from keep_gpu.machine.admission import claims
from keep_gpu.machine.holds import HoldClient
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import LentGPU
from keep_gpu.machine.ipc.server import Server
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.status import HeldGPU, HoldStatus, LoanKind, Phase, State
from keep_gpu.system import detach
from keep_gpu.system.best_effort import in_thread
from keep_gpu.system.text import printable
from keep_gpu.units import now_text, time_in


class BorrowedHold:
    """The `Lender` for `run --hold`: it asks a hold in another process for a loan."""

    def __init__(
        self,
        job: Job,
        hold: HoldClient,
        subscribers: list[Subscriber],
        on_stop: Callable[[], None],
        spooled: bool,
    ) -> None:
        self._job, self._hold, self._on_stop = job, hold, on_stop
        lender, settings = hold.status, job.settings
        borrowing.check_visible(lender, os.environ.get(HOLD_VARIABLE))
        self._request = protocol.Lend(
            LoanKind.JOB,
            job.command,
            job.mark,
            settings.target_utilization,
            uuids=borrowing.uuids_of(lender, settings.gpu_ids),
            count=settings.count,
            spooled=spooled,
            need_bytes=job.settings.need,
        )
        self._status = HoldStatus(
            name=job.name,
            pid=os.getpid(),
            uid=lender.uid,
            user=lender.user,
            phase=Phase.LOOKING,
            note=settings.note,
            command=printable(job.command),
            started_at=job.queued_at,
            for_job=True,
            borrows_from=lender.name,
            simulated=lender.simulated,
            version=__version__,
            id=job.id,
            asked=job.asked,
        )
        self.pid = lender.pid or 0
        self.helper_pids: set[int] = set()
        self.stop: Ending | None = None
        self._ended = threading.Event()
        self._server = Server(requests.responder(self.status, self._obey))
        registration.register(self._server, job.name)
        self._events = EventBus()
        for subscriber in (to_log_briefly, *subscribers):
            self._events.subscribe(subscriber)

    @functools.cached_property
    def backend(self) -> Backend:
        """Loaded late: on ROCm, a backend would cost each waiting job half a gigabyte."""
        return borrowing.backend_of(self._hold.status)

    def status(self) -> HoldStatus:
        return self._status

    def borrow(self) -> tuple[LentGPU, ...]:
        settings = self._job.settings
        wait_seconds = (settings.wait_timeout or math.inf) if settings.wait else 0
        try:
            lent = borrowing.borrow(self._hold, self._request, wait_seconds, self._on_queued)
        except HoldEndedError as error:
            raise HoldEndedError(f"its hold {error}") from None
        if os.environ.get(HOLD_VARIABLE) == self._hold.status.name:
            _see_past_the_shells_mask([gpu.uuid for gpu in lent if gpu.is_new])
        reason = f"borrowed from {self._status.borrows_from}"
        self._status = replace(
            self._status,
            phase=Phase.LENT,
            reason=None,
            held_since=now_text(),
            asked=None,
            timeout_at=time_in(self._job.allowed_seconds),
            gpus=tuple(
                HeldGPU(
                    uuid=gpu.uuid,
                    state=State.YIELDED,
                    reason=reason,
                    held_bytes=0,
                    simulated=self._status.simulated,
                )
                for gpu in lent
            ),
        )
        for gpu in lent:  # the job keeps its GPUs even if the hold is ended at once, or killed
            claims.add(self._server, gpu.uuid)
        return lent

    def _on_queued(self, refusal: str) -> None:
        reason = f"waiting for its turn on {self._status.borrows_from}"
        self._status = replace(self._status, phase=Phase.QUEUED, reason=reason)
        lender = self._hold.refresh().status
        place = (
            lender.waiting_pids.index(os.getpid()) + 1
            if os.getpid() in lender.waiting_pids
            else None
        )
        # That the GPUs are lent to earlier jobs goes without saying.
        words = self._status.queued_words(place, "" if lender.is_lent else refusal)
        self._events.publish(Event("queued", words), self._status)

    def job_started(self) -> None:
        self._hold.ask(protocol.JobStarted(self._job.mark), protocol.Done)

    def vacate(self, uuid: str) -> None:
        self._hold.ask(protocol.Vacate(self._job.mark, uuid), protocol.Done)

    def end(self, left_running: bool) -> None:
        """The hold itself follows whatever was left running."""
        self._server.drop_all()
        try:
            borrowing.give_back(self._hold, self._job.mark)
        finally:
            self._ended.set()
            self._events.publish(Event("ended", "its job has ended", logging.DEBUG), self._status)
            self._server.close()
            self._events.join()

    def _obey(self, peer: Peer, request: protocol.Request) -> Future[protocol.Stopped]:
        if not isinstance(request, protocol.Stop):
            raise requests.not_for_a_job(self._job.name, request)
        return in_thread(lambda: self._stop(peer, request))

    def _stop(self, peer: Peer, request: protocol.Stop) -> protocol.Stopped:
        self.stop = requests.stop_ending(peer, request)
        self._on_stop()
        if not self._ended.wait(STOP_SECONDS):
            raise KeepGPUError(f"{self._job.name} has had TERM, and is still ending")
        return protocol.Stopped(exiting=True)


def _see_past_the_shells_mask(added_uuids: list[str]) -> None:
    """The hold may have grown since the job was submitted. A driver reads the mask only once."""
    if added_uuids and not {*added_uuids} <= {*detach.call(visible_uuids)}:
        drop_masks()
