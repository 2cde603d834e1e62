"""Get a request its GPUs: look without a context, wait in turn, and claim all or nothing."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from keep_gpu.control.reservation import check_fit
from keep_gpu.devices.base import GPU, Backend, Detail
from keep_gpu.devices.monitor import Monitors
from keep_gpu.devices.pytorch.loader import torch_footprint
from keep_gpu.errors import KeepGPUError, NeverFitsError, NotObtainedError, UnavailableError
from keep_gpu.machine.admission import choice, claims, queue
from keep_gpu.machine.admission.choice import Choice, Demand, Sighting
from keep_gpu.machine.admission.occupancy import Rules, survey
from keep_gpu.machine.ipc.server import Server
from keep_gpu.settings import HoldSettings
from keep_gpu.system.text import plural

log = logging.getLogger(__name__)

GRANTED_BY = "_KEEP_GPU_GRANTED_BY"  # in a job's environment: the pids of the holds it was given

_RECOUNT_SECONDS = 2  # between looks at the queue while there is nothing to compete for
_HUNG_SECONDS = 5


def _demand(settings: HoldSettings, for_job: bool) -> Demand:
    named = settings.gpu_ids is not None and settings.count is None
    picky = settings.count is not None or settings.wait
    granted = os.environ.get(GRANTED_BY, "").split(",")
    rules = Rules(
        uid=os.getuid(),
        pid=os.getpid(),
        granted_by=frozenset(int(pid) for pid in granted if pid.isdecimal()),
        share=settings.share,
        own_holds=picky or for_job,
        own_jobs=settings.count is not None or for_job,
        unknown_use=settings.wait or not named,
        needs_telemetry=picky,
        size=settings.vram_to_keep if picky else None,
    )
    return Demand(
        rules,
        need=len(settings.gpu_ids or ()) if named else settings.count,
        emptiest_first=settings.count is not None,
        settle_seconds=settings.settle if settings.wait else 0,
    )


def _large_enough(gpus: Sequence[GPU], settings: HoldSettings, need: int | None) -> list[GPU]:
    """The candidates that could ever do. Raises `NeverFitsError` if they are too few."""
    if need and need > len(gpus):
        raise NeverFitsError(
            f"{plural(need, 'GPU')} can never be had from {len(gpus)}"
            f"{' simulated' * gpus[0].simulated}; ask for fewer"
        )
    fitting, refusals = [], []
    for gpu in gpus:
        try:
            if not gpu.error:
                check_fit(gpu, settings)
            fitting.append(gpu)
        except NeverFitsError as error:
            refusals.append(NeverFitsError(f"{gpu}: {error}", error.shortfall_bytes))
    if len(fitting) < (need or 1):
        raise refusals[0]
    if need is None:
        for refusal in refusals:
            log.warning("skipping %s", refusal)
    return fitting


class Admission:
    """One request. Without a server there are no sockets, and so neither claims nor a queue."""

    def __init__(
        self,
        settings: HoldSettings,
        backend: Backend,
        gpus: Sequence[GPU],
        server: Server | None,
        for_job: bool,
    ) -> None:
        self._demand = _demand(settings, for_job)
        self._gpus = _large_enough(gpus, settings, self._demand.need)
        self._server = server
        self._claims = claims.ClaimReader()
        self._sightings: dict[GPU, Sighting] = {}
        self._wants = [gpu.uuid for gpu in self._gpus]
        self._ahead: list[set[str]] = []
        self._counted_at = float("-inf")
        self._looked_at = time.monotonic()
        self._ticket = queue.new_ticket() if settings.wait else None
        self._monitors = Monitors(backend, self._gpus)
        self.claimed: dict[GPU, str] = {}  # the name of each claim's socket
        self.reason = ""
        self.outrun = False  # the last attempt chose a GPU that a rival claimed first
        self.rejoin()

    @property
    def wants(self) -> list[str]:
        """For later waiters. A request that has stopped looking keeps nothing from them."""
        return self._wants if time.monotonic() - self._looked_at < _HUNG_SECONDS else []

    def attempt(self, abandoned: Callable[[], bool]) -> list[GPU]:
        """Claim the GPUs and return them; or return none, with `reason` saying why."""
        chosen = self._look(abandoned)
        self.reason = chosen.reason
        self.outrun = bool(chosen.gpus) and not self._claim(chosen.gpus)
        if not chosen.gpus or self.outrun:
            return []
        if self._server and self._ticket:
            self._server.drop(self._ticket)
        if self._demand.need is None:
            for gpu, why in chosen.passed_over.items():
                log.warning("skipping %s: %s", gpu, why)
        for gpu in chosen.gpus:
            if warning := self._sightings[gpu].assessment.warning:
                log.warning("%s: %s", gpu, warning)
        return chosen.gpus

    def _look(self, abandoned: Callable[[], bool]) -> Choice:
        holds = self._claims.look()
        readings = self._monitors.read(Detail.FULL, abandoned)
        self._looked_at = now = time.monotonic()
        for gpu, reading in zip(self._gpus, readings, strict=True):
            card = survey(gpu, reading, holds.get(gpu.uuid, []), torch_footprint(gpu))
            self._sightings[gpu] = choice.sight(self._demand, card, self._sightings.get(gpu), now)
        sightings = list(self._sightings.values())
        self._wants = choice.wants(sightings, now)
        could_take = choice.choose(self._demand, sightings, [], now).gpus
        if could_take or now - self._counted_at > _RECOUNT_SECONDS:
            self._ahead, self._counted_at = queue.wanted_ahead(self._ticket), now
        return choice.choose(self._demand, sightings, self._ahead, now)

    def _claim(self, gpus: list[GPU]) -> bool:
        if self._server is None:
            return True
        blocks = self._demand.rules.claim_blocks
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):  # one order, so that one rival wins all
            name = claims.claim(self._server, gpu.uuid, lambda hold: blocks(hold.pid, hold.uid))
            if name is None:
                self.reason = f"{gpu}: another request has just claimed it"
                self._unclaim()
                return False
            self.claimed[gpu] = name
        return True

    def _unclaim(self) -> None:
        while self._server and self.claimed:
            self._server.drop(self.claimed.popitem()[1])

    def rejoin(self) -> None:
        """Give up any claims, and stand in the queue at our original place."""
        self._unclaim()
        if self._server and self._ticket:
            with suppress(OSError):
                self._server.listen(self._ticket)

    def hopeless(self) -> KeepGPUError | None:
        """The error, if too few of the GPUs work for waiting to help."""
        cards = [each.card for each in self._sightings.values()]
        faults = [f"{card.gpu}: {card.broken}" for card in cards if card.broken]
        if len(cards) - len(faults) < (self._demand.need or 1):
            return UnavailableError("; ".join(faults))
        return None

    def refusal(self) -> NotObtainedError:
        """Why a request that does not wait fails, and what its owner can do."""
        blockers = [each.assessment.blocker for each in self._sightings.values()]
        own = [each.hold for each in blockers if each and each.hold and each.uid == os.getuid()]
        advice = "Queue with --wait, or pass --share to use it anyway."
        if own and self._demand.rules.own_jobs:
            advice = f"Queue with --wait, or use your hold: keep-gpu run --hold {own[0]} -- COMMAND"
        return NotObtainedError(f"{self.reason}\n{advice}")

    def close(self) -> None:
        self._monitors.close()
