"""A hold's dealings with the machine, on a thread of their own: queue, claim and unclaim."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from keep_gpu.errors import NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.gpus.base import GPU, Backend
from keep_gpu.hold import messages as m
from keep_gpu.hold.events import remark
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.machine import claims, limits, queue
from keep_gpu.machine.admission import Admission
from keep_gpu.machine.choice import Choice, Obstacle
from keep_gpu.machine.server import Server
from keep_gpu.options import HoldSettings
from keep_gpu.system.console import as_our_error
from keep_gpu.system.text import plural
from keep_gpu.system.threads import Mailbox, best_effort
from keep_gpu.units import format_duration


class Acquisition:
    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        candidates: Sequence[GPU],
        for_job: bool,
        tell: Callable[[m.Input], None],
    ) -> None:
        self.admission: Admission | None = None  # of the latest request
        self.waiting_for = Choice([], {})
        self._settings, self._backend, self._candidates = settings, backend, candidates
        self._for_job, self._tell = for_job, tell
        self._errands: Mailbox[m.Errand] = Mailbox()
        self._leaving = threading.Event()
        self._growth: m.Acquire | None = None  # None: the request is for the hold's first GPUs
        self._claimed_by: dict[GPU, Admission] = {}
        self._look_at = math.inf  # finite while a request waits
        self._give_up_at = time.monotonic() + (settings.wait_timeout or math.inf)

    def start(self, server: Server | None) -> None:
        self._server = server
        threading.Thread(target=self._run, name="keep-gpu-claims", daemon=True).start()

    def do(self, errand: m.Errand) -> None:
        """Returns at once. Errands are done in order."""
        self._errands.put(errand)
        if isinstance(errand, m.Leave):
            self._leaving.set()

    def _run(self) -> None:
        """No failure ends this thread, since only it gives the claims up."""
        errand: m.Errand | None = None
        while not isinstance(errand, m.Leave):
            try:
                self._carry_out(errand)
            except Exception as error:
                self._withdraw()
                failure = as_our_error(error)
                if self._growth:
                    self._tell(m.Acquiring(self._growth, error=failure))
                else:
                    self._tell(m.Call(m.End(Ending.of(failure), drain=False)))
            errand = self._errands.get(self._look_at - time.monotonic())
        self._withdraw()
        if self._server:
            self._server.drop_all()  # before `stop` hears back, so that the name is free again
        self._tell(m.Unclaimed())

    def _carry_out(self, errand: m.Errand | None) -> None:
        match errand:
            case None:
                self._look(self.admission or self._ask(self._settings, self._candidates))
            case m.Acquire():
                self._growth, self.waiting_for = errand, Choice([], {})
                self._ask_for_more(errand)
                self._look_at = time.monotonic() + errand.is_retry * self._settings.interval
            case m.StopAcquiring():
                self._withdraw()
            case m.EndTurn(uuids):
                if self._look_at == math.inf:
                    self._withdraw()
                with best_effort("taking turns with other users"):
                    queue.requeue_own(uuids)
            case m.Unclaim(gpu, context_stays) if gpu in self._claimed_by:
                if context_stays and self._server:
                    claims.mark_idle_context(self._server, gpu.uuid)
                self._claimed_by.pop(gpu).unclaim(gpu)
            case m.QueueAgain(failed) if self.admission:
                short = {report.gpu: Obstacle(report.status.reason) for report in failed}
                self.admission.join_queue()
                self.waiting_for = Choice([], {})
                setback = Choice([], short, "its memory was not to be had")
                self._wait(setback, self._settings.interval)

    def _ask(self, settings: HoldSettings, candidates: Sequence[GPU]) -> Admission:
        self._withdraw()
        for gpu in candidates:
            if gpu.exclusive and settings.yield_to in ("me", "anyone"):
                raise SettingsError(
                    f"{gpu}: --yield-to needs to see processes arrive, but in exclusive-process "
                    "mode none can start during a hold; lend it with `keep-gpu run`"
                )
        self.admission = Admission(
            settings,
            self._backend,
            candidates,
            self._server,
            for_job=self._for_job,
            warn=lambda text: self._tell(remark(text)),
            gave_way_at=self._growth.gave_way_at if self._growth else None,
        )
        self.admission.join_queue()
        return self.admission

    def _ask_for_more(self, errand: m.Acquire) -> None:
        goal, visible = errand.goal, {gpu.uuid: gpu for gpu in self._backend.gpus()}
        limits.check_count(limits.current().gpus, goal.count or 0)
        if hidden := [uuid for uuid in goal.among if uuid not in visible]:
            raise SettingsError(f"{hidden[0]} is hidden by the mask under which the hold began")
        others = [visible[uuid] for uuid in goal.among or visible if uuid not in errand.besides]
        if len(others) < errand.count:
            raise NeverFitsError(
                f"{plural(errand.count, 'more GPU')} can never be had, as the hold sees "
                f"{plural(len(others), 'other')}; ask for fewer"
            )
        self._give_up_at = math.inf
        settings = replace(self._settings, vram_to_keep=errand.size, wait=goal.wait)
        if goal.count == len(goal.among):  # as for a new hold, named GPUs need not be empty
            self._ask(
                replace(settings, count=None, gpu_ids=tuple(gpu.uuid for gpu in others)), others
            )
        else:
            self._ask(replace(settings, count=errand.count, gpu_ids=None), others)

    def _look(self, admission: Admission) -> None:
        self._look_at, choice = math.inf, admission.attempt(self._leaving.is_set)
        if gpus := tuple(choice.gpus):
            self._claimed_by |= dict.fromkeys(gpus, admission)
            claimed = m.Claimed(gpus, admission.vacant)
            self._tell(m.Acquiring(self._growth, gpus) if self._growth else claimed)
        else:
            self._wait(choice, admission.look_seconds)

    def _wait(self, choice: Choice, seconds: float) -> None:
        if (now := time.monotonic()) >= self._give_up_at:
            waited = format_duration(self._settings.wait_timeout or 0)
            raise NotObtainedError(f"gave up after waiting {waited}: {choice.reason}")
        self._look_at = min(now + seconds, self._give_up_at)
        before, self.waiting_for = self.waiting_for, choice
        # Who is on which GPU changes all day, so later news is only how many are free or ahead.
        if choice.summary == before.summary:
            return
        if self._growth:
            self._tell(m.Acquiring(self._growth, reason=choice.summary))
        else:
            self._tell(m.Blocked(choice.reason, None if choice.over_limit else choice.ahead + 1))

    def _withdraw(self) -> None:
        """Stop asking. What has been claimed stays so."""
        self._look_at = math.inf
        if self.admission:
            self.admission.withdraw()
