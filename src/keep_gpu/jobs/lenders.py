"""Where a job's GPUs come from: what any lender does, and the hold that a job has to itself."""

import os
from collections.abc import Callable
from typing import Protocol

from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import find_backend
from keep_gpu.hold.describer import ForJob
from keep_gpu.hold.events import Event, Subscriber, to_log_briefly
from keep_gpu.hold.launch import launch_dedicated
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.jobs.job import Job
from keep_gpu.jobs.standby import Standby
from keep_gpu.machine.ipc.protocol import LentGPU
from keep_gpu.status import Cause, HoldStatus


class Lender(Protocol):
    """Gets a job its GPUs. The job is listed on the machine as soon as its lender is made."""

    pid: int

    @property
    def backend(self) -> Backend: ...

    @property
    def stop(self) -> Ending | None:
        """Set once `keep-gpu stop` has cancelled the job."""

    @property
    def helper_pids(self) -> set[int]:
        """The lender's own child processes, which are no part of the job."""

    def status(self) -> HoldStatus: ...

    def borrow(self) -> tuple[LentGPU, ...]:
        """Wait for the GPUs, and return once their memory is free."""

    def job_started(self) -> None: ...

    def vacate(self, uuid: str) -> None:
        """Close the lender's context."""

    def end(self, left_running: bool) -> None:
        """Give the GPUs back, even during `borrow`. `left_running`: the job still has processes."""


class OwnHold:
    def __init__(
        self, job: Job, subscribers: list[Subscriber], on_stop: Callable[[], None]
    ) -> None:
        def listen(event: Event, status: HoldStatus) -> None:
            if event.kind == "draining" or event.is_last:
                on_stop()

        self._job = job
        self._hold = launch_dedicated(
            job.settings,
            to_log=to_log_briefly,
            subscribers=[*subscribers, listen],
            job=ForJob(job.id, job.command, job.queued_at, job.asked),
        )
        self._standby: Standby | None = None
        self.backend = find_backend(job.settings.simulate, dedicated=True)
        self.pid = os.getpid()

    @property
    def stop(self) -> Ending | None:
        ending = self._hold.ending
        return ending if ending and ending.cause is Cause.STOPPED else None

    @property
    def helper_pids(self) -> set[int]:
        return {self._standby.pid} if self._standby else set()

    def status(self) -> HoldStatus:
        return self._hold.snapshot()

    def borrow(self) -> tuple[LentGPU, ...]:
        hold = self._hold
        hold.wait_until_held()
        lent = hold.lend_to_own_job()
        if descriptors := hold.claim_descriptors():
            self._standby = Standby(hold.snapshot(), self._job.mark, descriptors)
        return lent

    def job_started(self) -> None:
        pass  # no other job waits for this hold

    def vacate(self, uuid: str) -> None:
        self._hold.close_context(uuid)

    def end(self, left_running: bool) -> None:
        if self._standby and not left_running:
            self._standby.dismiss()
        self._hold.release(Ending(Cause.RELEASED, "its job has ended"))
