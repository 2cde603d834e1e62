"""A hold's dealings with the machine, on a thread of their own: queue, claim and unclaim."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from keep_gpu.devices.base import GPU, Backend
from keep_gpu.errors import NotObtainedError, SettingsError
from keep_gpu.hold.events import Queued, Remark
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.messages import (
    Claimed,
    End,
    EndTurn,
    Errand,
    Input,
    Leave,
    QueueAgain,
    Unclaim,
    Unclaimed,
)
from keep_gpu.machine.admission import queue
from keep_gpu.machine.admission.admission import Admission
from keep_gpu.machine.admission.choice import Choice
from keep_gpu.machine.admission.obstacles import Obstacle
from keep_gpu.machine.ipc.server import Server
from keep_gpu.settings import HoldSettings
from keep_gpu.system.best_effort import best_effort
from keep_gpu.system.console import as_our_error
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.units import format_duration


class Acquisition:
    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        candidates: Sequence[GPU],
        for_job: bool,
        tell: Callable[[Input], None],
    ) -> None:
        self.admission: Admission | None = None
        self.waiting_for = Choice([], {})
        self._settings, self._backend, self._candidates = settings, backend, candidates
        self._for_job, self._tell = for_job, tell
        self._errands: Mailbox[Errand] = Mailbox()
        self._leaving = threading.Event()
        self._began = time.monotonic()

    def start(self, server: Server | None) -> None:
        threading.Thread(
            target=self._run, args=[server], name="keep-gpu-claims", daemon=True
        ).start()

    def do(self, errand: Errand) -> None:
        """Returns at once. Errands are done in order."""
        self._errands.put(errand)
        if isinstance(errand, Leave):
            self._leaving.set()

    def _run(self, server: Server | None) -> None:
        """No failure ends this thread, since only it gives the claims up."""
        with self._failing_the_hold():
            self.admission = self._admission(server)
            self._claim(self.admission)
        while not isinstance(errand := self._errands.get(), Leave):
            assert self.admission
            match errand:
                case EndTurn(uuids):
                    self.admission.stop_looking()
                    with best_effort("taking turns with other users"):
                        queue.requeue_own(uuids)
                case Unclaim(gpu):
                    self.admission.unclaim(gpu)
                case QueueAgain(failed):
                    short = {report.gpu: Obstacle(report.status.reason) for report in failed}
                    with self._failing_the_hold():
                        self._claim(
                            self.admission, Choice([], short, "its memory was not to be had")
                        )
        if self.admission:
            self.admission.stop_looking()
        if server:
            server.drop_all()  # before `stop` hears back, so that the name is free again
        self._tell(Unclaimed())

    @contextmanager
    def _failing_the_hold(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tell(End(Ending.of(as_our_error(error)), drain=False))

    def _admission(self, server: Server | None) -> Admission:
        for gpu in self._candidates:
            if gpu.exclusive and self._settings.yield_to != "none":
                raise SettingsError(
                    f"{gpu}: yielding needs to see processes arrive, but in exclusive-process "
                    "mode none can start during a hold; hand it over with `keep-gpu run`"
                )
        return Admission(
            self._settings,
            self._backend,
            self._candidates,
            server,
            for_job=self._for_job,
            warn=lambda text: self._tell(Remark(text)),
        )

    def _claim(self, admission: Admission, setback: Choice | None = None) -> None:
        """Return once the GPUs are claimed, or the hold is leaving."""
        admission.join_queue()
        if setback:
            self._wait(setback, self._settings.interval, first=True)
        first = not setback
        while not self._leaving.is_set():
            choice = admission.attempt(self._leaving.is_set)
            if choice.gpus:
                self._tell(Claimed(tuple(choice.gpus)))
                return
            self._wait(choice, admission.look_seconds, first)
            first = False

    def _wait(self, choice: Choice, seconds: float, first: bool) -> None:
        if (timeout := self._settings.wait_timeout) is not None:
            if (left := self._began + timeout - time.monotonic()) <= 0:
                waited = format_duration(timeout)
                raise NotObtainedError(f"gave up after waiting {waited}: {choice.reason}")
            seconds = min(seconds, left)
        before, self.waiting_for = self.waiting_for, choice
        # Who is on which GPU changes all day, so later news is only how many are free or ahead.
        if first or choice.summary != before.summary:
            self._tell(Queued(choice.reason if first else choice.summary))
        self._leaving.wait(seconds)
