"""The machine as the viewer sees it: its GPUs, its holds and the queue. It opens no context."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import find_backend
from keep_gpu.devices.simulated import index_in, with_holds
from keep_gpu.errors import UnavailableError
from keep_gpu.machine import holds, telemetry
from keep_gpu.machine.admission import claims, queue
from keep_gpu.machine.listing import ListedClaim as ListedClaim
from keep_gpu.machine.listing import ListedGPU as ListedGPU
from keep_gpu.machine.listing import ListedProcess as ListedProcess
from keep_gpu.machine.listing import describe
from keep_gpu.status import HeldGPU, HoldStatus, Phase


@dataclass(frozen=True)
class Snapshot:
    gpus: tuple[ListedGPU, ...]
    holds: tuple[HoldStatus, ...]  # oldest first; those in the queue have their `queue_position`

    @property
    def waiters(self) -> list[HoldStatus]:
        return [hold for hold in self.holds if hold.phase is Phase.QUEUED]

    def named(self, name: str) -> "Snapshot":
        """With only the holds called `NAME` or `USER/NAME`. Raises `SettingsError` for none."""
        if found := tuple(hold for hold in self.holds if holds.is_named(hold, name)):
            return replace(self, holds=found)
        raise holds.no_such_hold(name, self.holds)


def take(backend: Backend | None = None) -> Snapshot:
    """Without a backend it has only the holds, and so needs neither a GPU nor its telemetry."""
    with closing(Sampler(backend)) as sampler:
        return sampler.take()


def latest(hold: HoldStatus) -> HoldStatus:
    """The hold as `status` lists it now or, if it has ended, as it was."""
    same = (each for each in take().holds if (each.name, each.pid) == (hold.name, hold.pid))
    return next(same, hold)


class Sampler:
    """Takes one snapshot after another, more cheaply than `take`. For one thread."""

    def __init__(self, backend: Backend | None) -> None:
        self._feeds = [telemetry.Feed(backend, gpu) for gpu in backend.gpus()] if backend else []
        self._claims = claims.ClaimReader()
        self._contested = {feed.gpu.uuid for feed in self._feeds}  # for all that we know yet

    def take(self) -> Snapshot:
        found = _with_positions([hold.status for hold in holds.find_all()])
        claimed = self._claims.read() if self._feeds else {}
        telemetry.refresh(self._feeds, with_shares=self._contested)
        gpus = tuple(_listed(feed, claimed.get(feed.gpu.uuid, []), found) for feed in self._feeds)
        self._contested = {gpu.uuid for gpu in gpus if _is_contested(gpu)}
        return Snapshot(gpus, tuple(map(self._numbered, found)))

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _numbered(self, hold: HoldStatus) -> HoldStatus:
        """The hold, with its GPUs numbered as this process's environment counts them."""

        def number(gpu: HeldGPU) -> HeldGPU:
            index = index_in(gpu.uuid) if hold.simulated else self._real_indices.get(gpu.uuid)
            return gpu if index == gpu.index else replace(gpu, index=index)

        return replace(hold, gpus=tuple(map(number, hold.gpus)))

    @cached_property
    def _real_indices(self) -> dict[str, int]:
        with suppress(UnavailableError):
            return {gpu.uuid: gpu.index for gpu in find_backend().gpus()}
        return {}


def _listed(
    feed: telemetry.Feed, claimed: Sequence[HoldStatus], found: Sequence[HoldStatus]
) -> ListedGPU:
    claimants = [_up_to_date(claimant, found) for claimant in claimed]
    reading = with_holds(feed.gpu, feed.reading, claimants) if feed.gpu.simulated else feed.reading
    return describe(feed.gpu, reading, claimants, feed.settled)


def _up_to_date(claimant: HoldStatus, found: Sequence[HoldStatus]) -> HoldStatus:
    """A claim is asked only once, and may not have answered then."""
    same_process = [hold for hold in found if (hold.pid, hold.uid) == (claimant.pid, claimant.uid)]
    same_name = [hold for hold in same_process if hold.name == claimant.name]
    return [*same_name, *same_process, claimant][0]


def _is_contested(gpu: ListedGPU) -> bool:
    """Whether it takes utilization by process to tell whose the work is."""
    return bool(gpu.real_utilization) and len({each.uid for each in gpu.processes or ()}) > 1


def _with_positions(found: list[HoldStatus]) -> list[HoldStatus]:
    """Only waiters that want one of the same GPUs count as ahead of each other."""
    positions: dict[tuple[int | None, str], int] = {}
    ahead: list[set[str]] = []
    for waiter in queue.in_order() if any(hold.phase is Phase.QUEUED for hold in found) else ():
        wanted = {gpu.uuid for gpu in waiter.gpus}
        positions[waiter.pid, waiter.name] = 1 + len([each for each in ahead if each & wanted])
        ahead.append(wanted)
    # A job that waits for a loan has no ticket, and has its place from its lender.
    return [
        replace(hold, queue_position=positions.get((hold.pid, hold.name), hold.queue_position))
        for hold in found
    ]
