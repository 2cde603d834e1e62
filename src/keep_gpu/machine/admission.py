"""Get a request its GPUs: look without a context, wait in turn, and claim all or nothing."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from keep_gpu import occupancy
from keep_gpu.controller.reservation import check_fit
from keep_gpu.errors import (
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    UnavailableError,
)
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.monitor import Monitors
from keep_gpu.gpus.simulated import PRETEND_PREFIX
from keep_gpu.gpus.torch_loader import torch_footprint
from keep_gpu.machine import choice, claims, limits, queue
from keep_gpu.machine.choice import Choice, Demand, Obstacle, Rules, Sighting, assess, next_end
from keep_gpu.machine.limits import Limit
from keep_gpu.machine.protocol import Wanted
from keep_gpu.machine.server import Server
from keep_gpu.occupancy import View
from keep_gpu.options import HoldSettings, JobSettings
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import plural

GRANTED_BY = "_KEEP_GPU_GRANTED_BY"  # in a job's environment: the pids of the holds it was given

_LOOK_SECONDS = 0.25
_LONGEST_LOOK_SECONDS = 15
_RECOUNT_SECONDS = 2  # between looks at the queue while there is nothing to compete for
_HUNG_SECONDS = 5


def granted_by(*pids: int) -> dict[str, str]:
    """The variable with which a child gets past the claims of these processes."""
    earlier = os.environ.get(GRANTED_BY)
    return {GRANTED_BY: ",".join(dict.fromkeys(map(str, [earlier, *pids] if earlier else pids)))}


def _demand(settings: HoldSettings, for_job: bool, limit: Limit | None) -> Demand:
    named = settings.gpu_ids is not None and settings.count is None
    needs_free_gpus = settings.count is not None or settings.wait
    granted = os.environ.get(GRANTED_BY, "").split(",")
    packs = isinstance(settings, JobSettings) and settings.need_bytes is not None
    rules = Rules(
        uid=os.getuid(),
        pid=os.getpid(),
        granted_by=frozenset(int(pid) for pid in granted if pid.isdecimal()),
        share=settings.share,
        own_holds=needs_free_gpus or for_job,
        own_jobs=settings.count is not None or for_job,
        unknown_use=settings.wait or not named,
        needs_telemetry=needs_free_gpus,
        size=settings.vram_to_keep,
        needs_room=needs_free_gpus or (for_job and settings.share) or packs,
        may_begin_lent=settings.yield_to != "none",
        packs=packs,
    )
    need = settings.asked_count
    limits.check_count(limit, need or 1)
    return Demand(
        rules,
        need,
        most_gpus=limit.value if limit else math.inf,
        emptiest_first=settings.count is not None,
        settle_seconds=settings.settle if settings.wait else 0,
    )


class Admission:
    """Gets one request its GPUs. Without a server it has no sockets, so no claims or queue."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        gpus: Sequence[GPU],
        server: Server | None,
        *,
        for_job: bool,
        warn: Callable[[str], None],
        gave_way_at: float | None = None,
    ) -> None:
        """Raises `NeverFitsError` if too few of the GPUs could ever do, and
        `NotPermittedError` if it asks for more than any user may have.
        """
        self._limit, self._server, self._warn = limits.current().gpus, server, warn
        self._demand = _demand(settings, for_job, self._limit)
        self._gpus = self._large_enough(gpus, settings)
        self._may_wait = settings.wait
        self._claims = claims.ClaimReader()
        self._own_claims: dict[GPU, str] = {}  # the name of each one's socket
        self._sightings: dict[GPU, Sighting] = {}
        self._wants = [gpu.uuid for gpu in self._gpus]
        self._ahead: list[queue.Ticket] = []
        self._counted_at = float("-inf")
        self._looked_at = time.monotonic()
        self._queue, self._joined_ns = queue.QueueReader(), time.monotonic_ns()
        self._is_first, self._within_reach = gave_way_at is not None, list[str]()
        if gave_way_at is not None:
            self._joined_ns = queue.before_everybody(gave_way_at)
        elif isinstance(settings, JobSettings) and settings.next:
            self._joined_ns = queue.before_own_jobs()
        self._ticket = queue.ticket(self._joined_ns) if settings.wait else None
        self._owned_before: set[str] = set()
        self._in_queue = False
        self._ticket_lock = threading.Lock()
        self._monitors = Monitors(backend, self._gpus)

    def _large_enough(self, gpus: Sequence[GPU], settings: HoldSettings) -> list[GPU]:
        need = self._demand.need
        if need and need > len(gpus):
            there = f"{len(gpus)} simulated" if gpus[0].simulated else len(gpus)
            raise NeverFitsError(
                f"{plural(need, 'GPU')} can never be had from {there}; ask for fewer"
            )
        fitting, refusals = [], []
        for gpu in gpus:
            try:
                if not gpu.error:
                    check_fit(gpu, settings.vram_to_keep)
                fitting.append(gpu)
            except NeverFitsError as error:
                refusals.append(NeverFitsError(f"{gpu}: {error}", error.shortfall_bytes))
        if len(fitting) < (need or 1):
            raise refusals[0]
        if need is None:
            for refusal in refusals:
                self._warn(f"skipping {refusal}")
        return fitting

    def wants(self) -> Wanted:
        """The GPUs that later waiters should leave to us: none, if our polling has hung."""
        hung = time.monotonic() - self._looked_at > self.look_seconds + _HUNG_SECONDS
        wants, demand = () if hung else tuple(self._wants), self._demand
        within_reach = () if hung else tuple(self._within_reach)
        return Wanted(wants, demand.rules.share, demand.need or 1, within_reach)

    @property
    def vacant(self) -> frozenset[GPU]:
        """With not even an idle context at the last look. None if we would share them anyway."""
        seen = {} if self._demand.rules.share else self._sightings
        return frozenset(
            gpu
            for gpu, each in seen.items()
            if each.view.vacant
            and not (each.view.processes or self._claims.idle_contexts.get(gpu.uuid))
        )

    @property
    def look_seconds(self) -> float:
        """The time until the next look. Those far back in a long queue can look seldom."""
        wants, shares = set(self._wants), self._demand.rules.share
        before_us = [each for each in self._ahead if each.wants >= wants and each.shares == shares]
        # Users take turns, so all of another user's requests may at any moment count as just one.
        users = [each.user for each in before_us]
        own = users.count(user_name(os.getuid()))
        turns = max(own, len(set(users))) // len(self._gpus)
        return min(_LOOK_SECONDS * (1 + 2 * turns), _LONGEST_LOOK_SECONDS)

    def join_queue(self) -> None:
        """Give up any claims and, if we may wait, stand at our original place."""
        self._unclaim_all()
        with self._ticket_lock, suppress(OSError):
            if self._server and self._ticket:
                self._server.listen(self._ticket)
                self._in_queue = True

    def requeue(self, uuids: Collection[str], at_ns: int) -> None:
        """If we wait for any of these GPUs, go behind all who were waiting at that time."""
        with self._ticket_lock:
            concerned = not self._is_first and any(gpu.uuid in uuids for gpu in self._gpus)
            if self._server and self._ticket and self._in_queue and concerned:
                before, self._ticket = self._ticket, queue.ticket(self._joined_ns, at_ns)
                self._server.listen(self._ticket)
                self._server.drop(before)

    def attempt(self, abandoned: Callable[[], bool]) -> Choice:
        """Claim the GPUs, or say why to wait. Raises if waiting cannot help, or is not wanted."""
        chosen = self._look(abandoned)
        races_left = len(self._gpus)
        while chosen.gpus and not abandoned():
            if (lost := self._claim(chosen.gpus)) is None:
                self._admit(chosen)
                return chosen
            outrun = Obstacle("another request has just claimed it")
            chosen = Choice([], {lost: outrun}, "another request was quicker")
            if races_left:
                chosen, races_left = self._look(abandoned), races_left - 1
        self._check_enough_are_sound()
        if not self._may_wait:
            raise self._refusal(chosen)
        return chosen._replace(gpus=[])

    def _look(self, abandoned: Callable[[], bool]) -> Choice:
        holds = self._claims.read(afresh=self._demand.rules.may_join)
        readings = self._monitors.read(Detail.FULL, abandoned)
        self._looked_at = now = time.monotonic()
        for gpu, reading in zip(self._gpus, readings, strict=True):
            view = self._view(gpu, reading, holds)
            self._sightings[gpu] = choice.sight(self._demand, view, self._sightings.get(gpu), now)
        sightings = list(self._sightings.values())
        self._owned_before = owned = self._owned(holds)
        alone = choice.choose(self._demand, sightings, [], now, owned)
        could_take = alone.gpus
        self._wants = [] if alone.over_limit else choice.wants(sightings, now)
        self._within_reach = [] if alone.over_limit else choice.within_reach(sightings)
        if could_take or now - self._counted_at > _RECOUNT_SECONDS:
            self._ahead = self._queue.ahead_of(self._ticket, afresh=bool(could_take))
            self._counted_at = now
        return choice.choose(self._demand, sightings, self._ahead, now, owned)

    def _view(self, gpu: GPU, reading: Reading, holds: dict[str, list[HoldStatus]]) -> View:
        return occupancy.look(
            gpu,
            reading,
            holds.get(gpu.uuid, []),
            idle_contexts=self._claims.idle_contexts.get(gpu.uuid, ()),
            own_torch_bytes=torch_footprint(gpu),
        )

    def _owned(self, holds: dict[str, list[HoldStatus]]) -> set[str]:
        """The GPUs that count against this user's limit. Pretend ones are counted apart."""
        return {
            uuid
            for uuid, there in holds.items()
            if uuid.startswith(PRETEND_PREFIX) == self._gpus[0].simulated
            and any(each.uid == os.getuid() for each in there)
        }

    def _claim(self, gpus: list[GPU]) -> GPU | None:
        """Claim all, or else none, and return the GPU that another request claimed first."""
        if self._server is None:
            return None
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):  # one order, so one request wins all
            name = claims.claim(self._server, gpu.uuid, self._demand.rules.claim_blocks)
            if name is not None:
                self._own_claims[gpu] = name
            if name is None or self._overbooked(gpu):
                self._unclaim_all()
                return gpu
        return None

    def _overbooked(self, gpu: GPU) -> bool:
        """Whether a claim that ours does not clash with has taken our room since we looked."""
        rules = self._demand.rules
        if not (rules.may_join or self._limit):
            return False
        holds = self._claims.read(afresh=True)
        if gpu.uuid not in self._owned_before and len(self._owned(holds)) > self._demand.most_gpus:
            return True
        reading = self._sightings[gpu].view.reading
        view = self._view(gpu, reading, holds)
        return rules.may_join and assess(view, rules).obstacle is not None

    def _leave_queue(self) -> None:
        with self._ticket_lock:
            if self._server and self._ticket:
                self._server.drop(self._ticket)
            self._in_queue = False

    def _admit(self, chosen: Choice) -> None:
        self._leave_queue()
        if self._demand.need is None:
            for gpu, obstacle in chosen.passed_over.items():
                self._warn(f"skipping {gpu}: {obstacle.text}")
            if len(chosen.gpus) + len(chosen.passed_over) < len(self._sightings):
                self._warn(f"taking only {plural(len(chosen.gpus), 'GPU')}, under {self._limit}")
        for gpu in chosen.gpus:
            if warning := self._sightings[gpu].assessment.warning:
                self._warn(f"{gpu}: {warning}")

    def unclaim(self, gpu: GPU) -> None:
        if self._server and gpu in self._own_claims:
            self._server.drop(self._own_claims.pop(gpu))

    def _unclaim_all(self) -> None:
        for gpu in list(self._own_claims):
            self.unclaim(gpu)

    def _check_enough_are_sound(self) -> None:
        views = [each.view for each in self._sightings.values()]
        faults = [f"{view.gpu}: {view.broken}" for view in views if view.broken]
        if len(views) - len(faults) < (self._demand.need or 1):
            raise UnavailableError("; ".join(faults))

    def _refusal(self, chosen: Choice) -> KeepGPUError:
        if chosen.over_limit:
            assert self._limit
            error: KeepGPUError = NotPermittedError(f"{chosen.reason} ({self._limit.key})")
            advice = "Give some back, or queue with {}. `keep-gpu limits` shows the rules."
            return error.advising(python=advice.format("wait=True"), flags=advice.format("--wait"))
        claimed = self._claims.read()
        own = [
            hold.name
            for gpu in chosen.passed_over
            for hold in claimed.get(gpu.uuid, ())
            if hold.uid == os.getuid() and hold.phase in (Phase.HOLDING, Phase.LENT)
            if not hold.for_job
        ]
        error = NotObtainedError(chosen.reason + next_end(chosen.passed_over, time.time()))
        if own and self._demand.rules.own_jobs:
            return error.advising(
                python=f"Pass wait=True to queue, or use your hold: keep_gpu.attach({own[0]!r})",
                flags=f"Add --wait to queue, or use your hold: keep-gpu run --hold {own[0]} ...",
            )
        return error.advising(
            python="Pass wait=True to queue. keep_gpu.list_gpus() shows who has what.",
            flags="Add --wait to queue. `keep-gpu status` shows who has what.",
        )

    def withdraw(self) -> None:
        """Ask no more, but keep the claims."""
        self._leave_queue()
        self._monitors.close()
