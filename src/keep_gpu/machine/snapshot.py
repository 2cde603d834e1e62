"""The machine as the viewer sees it: its GPUs, its holds and the queue. It opens no context."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from keep_gpu import occupancy
from keep_gpu.errors import UnavailableError
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.monitor import HUNG_SECONDS, Monitor
from keep_gpu.gpus.simulated import index_in, with_holds
from keep_gpu.machine import claims, queue, roster
from keep_gpu.machine.choice import Rules
from keep_gpu.machine.listing import (
    Asleep,
    Line,
    ListedGPU,
    Row,
    free_at,
    lines_of,
    listed,
    rows_of,
)
from keep_gpu.status import HeldGPU, HoldStatus

_REMEMBERED_SAMPLES = 2  # for this many, a hold that has just ended is not counted as work
_CLAIM_SECONDS = 0.1  # the same processes have just been waited for, as holds
_EMPTY_QUEUE_SECONDS = 5  # between looks for tickets while no hold says that it waits

_FULL_EVERY_SECONDS = 10
_NOTABLE_POINTS = 25  # of utilization, which will have moved the power too


@dataclass(frozen=True)
class Snapshot:
    gpus: tuple[ListedGPU, ...]
    holds: tuple[HoldStatus, ...]  # oldest first; those in the queue have their `queue_position`
    asleep: Asleep = field(default_factory=dict)  # only the ledger knows

    @property
    def rows(self) -> tuple[Row, ...]:
        return rows_of(self.gpus, self.holds, self.asleep)

    @property
    def lines(self) -> tuple[Line, ...]:
        """The machine's queue if anybody is in it, and then each hold's line."""
        now, present = time.time(), [hold for hold in self.holds if hold.has_gpus]
        return lines_of(
            self.holds, {gpu.uuid: free_at(gpu, present, now) for gpu in self.gpus}, now
        )

    def public(self) -> "Snapshot":
        return replace(self, holds=tuple(hold.public() for hold in self.holds))

    def named(self, name: str) -> "Snapshot":
        """With only the holds called `NAME` or `USER/NAME`. Raises `SettingsError` for none."""
        if found := tuple(hold for hold in self.holds if roster.is_named(hold, name)):
            return replace(self, holds=found)
        raise roster.no_such_hold(name, self.holds)


def take(backend: Backend | None = None) -> Snapshot:
    """Without a backend it has only the holds, and so needs neither a GPU nor its telemetry."""
    with closing(Sampler(backend)) as sampler:
        return sampler.take()


def latest(hold: HoldStatus) -> HoldStatus:
    return latest_of([hold])[0]


def latest_of(earlier: Sequence[HoldStatus]) -> list[HoldStatus]:
    """Each hold as `status` lists it now or, if it has ended, as it was."""
    listed = {(hold.uid, hold.key): hold for hold in take().holds} if earlier else {}
    return [listed.get((hold.uid, hold.key), hold) for hold in earlier]


class Feed:
    """One GPU's readings, again and again, at little cost.

    NVML's calls are costly: everything about eight GPUs takes 26 ms of CPU. So each reading has
    only processes, memory and utilization. The rest is read now and then, or after a change.
    """

    def __init__(self, backend: Backend, gpu: GPU) -> None:
        self.gpu = gpu
        self.reading = Reading()
        self.settled = True  # the last two readings list the same processes
        self._monitor = Monitor(backend, gpu)
        self._detail = Detail.ALL
        self._full: Reading | None = None
        self._full_due = -math.inf

    def ask(self, shares: bool) -> None:
        self._detail = Detail.FULL if time.monotonic() >= self._full_due else Detail.BASIC
        if shares:
            self._detail |= Detail.SHARES
        self._monitor.ask(self._detail)

    def want_full(self) -> None:
        self._full_due = -math.inf

    def collect(self) -> None:
        reading = self._read(self._detail)
        before, full = self.reading, self._full
        is_full = Detail.FULL in self._detail
        if full is not None and not is_full and not reading.error:
            reading = _completed(reading, full)
            if reading.pids != full.pids:
                # At once, so that no stretch of the energy counter spans a change of users.
                reading, is_full = self._read(Detail.FULL)._replace(shares=reading.shares), True
        if reading.error:
            self.want_full()
        elif full is None or is_full:
            self._full, self._full_due = reading, time.monotonic() + _FULL_EVERY_SECONDS
        elif abs((reading.utilization or 0) - (full.utilization or 0)) >= _NOTABLE_POINTS:
            self.want_full()
        self.reading, self.settled = reading, full is None or reading.pids == before.pids

    def close(self) -> None:
        self._monitor.close()

    def _read(self, detail: Detail) -> Reading:
        return self._monitor.read(detail, HUNG_SECONDS) or Reading()


def _completed(reading: Reading, full: Reading) -> Reading:
    """Fill in a basic reading from the last full one, which alone can recognise a desktop."""
    residents = {each.pid for each in full.graphics} - full.pids
    processes = reading.processes
    if processes:
        processes = tuple(each for each in processes if each.pid not in residents)
    return reading._replace(
        processes=processes, graphics=full.graphics, watts=full.watts, joules=full.joules
    )


class Sampler:
    """Takes one snapshot after another, more cheaply than `take`. For one thread."""

    def __init__(self, backend: Backend | None) -> None:
        self._feeds = [Feed(backend, gpu) for gpu in backend.gpus()] if backend else []
        self._claims = claims.ClaimReader()
        self._contested = {feed.gpu.uuid for feed in self._feeds}  # until the first reading
        self._recent: deque[dict[str, ListedGPU]] = deque(maxlen=_REMEMBERED_SAMPLES)  # by UUID
        self._queue_due = -math.inf

    def take(self) -> Snapshot:
        found = self._holds()
        claimed = self._claims.read(_CLAIM_SECONDS) if self._feeds else {}
        for feed in self._feeds:
            if self._has_changed_hands(feed.gpu.uuid, claimed.get(feed.gpu.uuid, [])):
                feed.want_full()  # the energy so far is the earlier holders'
            feed.ask(shares=feed.gpu.uuid in self._contested)
        for feed in self._feeds:  # all were asked first, so one that hangs delays the rest once
            feed.collect()
        kept = _kept_for(found) if any(feed.gpu.uuid not in claimed for feed in self._feeds) else {}
        pids = {each.pid for claimants in claimed.values() for each in claimants}
        holders = [hold for hold in found if hold.pid in pids]
        gpus = tuple(
            self._listed(feed, claimed.get(feed.gpu.uuid, []), holders, kept.get(feed.gpu.uuid))
            for feed in self._feeds
        )
        self._recent.append({gpu.uuid: gpu for gpu in gpus})
        self._contested = {gpu.uuid for gpu in gpus if _is_contested(gpu)}
        return Snapshot(gpus, tuple(map(self._numbered, found)))

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _holds(self) -> list[HoldStatus]:
        clients, now = roster.everybody(), time.monotonic()
        found = [hold.status for hold in clients]
        if now >= self._queue_due or any(hold.is_waiting for hold in found):
            found = roster.with_queue(clients)
            anybody_waits = any(hold.is_waiting for hold in found)
            self._queue_due = now if anybody_waits else now + _EMPTY_QUEUE_SECONDS
        return found

    def _has_changed_hands(self, uuid: str, claimed: Sequence[HoldStatus]) -> bool:
        before = self._recent[-1][uuid].claims if self._recent else ()
        return [claim.pid for claim in before] != [hold.pid for hold in claimed]

    def _listed(
        self,
        feed: Feed,
        claimed: Sequence[HoldStatus],
        found: Sequence[HoldStatus],
        kept_for: str | None,
    ) -> ListedGPU:
        gpu, claimants = feed.gpu, [_up_to_date(claimant, found) for claimant in claimed]
        reading = with_holds(gpu, feed.reading, claimants) if gpu.simulated else feed.reading
        former_holds = [
            process.pid
            for gpus in self._recent
            for process in gpus[gpu.uuid].processes or ()
            if process.hold is not None and not process.is_work
        ]
        view = occupancy.look(
            gpu,
            reading,
            claimants,
            settled=feed.settled,
            former_holds=former_holds,
            idle_contexts=self._claims.idle_contexts.get(gpu.uuid, ()),
        )
        return listed(view, Rules(uid=os.getuid(), pid=os.getpid()), kept_for)

    def _numbered(self, hold: HoldStatus) -> HoldStatus:
        """The hold, with its GPUs numbered as this process's environment counts them."""

        def number(gpu: HeldGPU) -> HeldGPU:
            index = index_in(gpu.uuid) if hold.simulated else self._real_indices.get(gpu.uuid)
            return gpu if index == gpu.index else replace(gpu, index=index)

        return replace(hold, gpus=tuple(map(number, hold.gpus))) if hold.gpus else hold

    @cached_property
    def _real_indices(self) -> dict[str, int]:
        with suppress(UnavailableError):
            return {gpu.uuid: gpu.index for gpu in find_backend().gpus()}
        return {}


def _kept_for(found: Sequence[HoldStatus]) -> dict[str, str]:
    """By UUID, the first waiter to whom a new request would have to leave the GPU."""
    waiting = {hold.pid: hold for hold in found if hold.is_waiting and not hold.borrows_from}
    return {
        uuid: f"{waiter.user}'s {waiting[waiter.pid].label}"
        for waiter in reversed(queue.QueueReader().ahead_of(None, afresh=True) if waiting else [])
        if waiter.pid in waiting
        for uuid in waiter.wants
    }


def _up_to_date(claimant: HoldStatus, found: Sequence[HoldStatus]) -> HoldStatus:
    """The claimant's status from the fresh listing. Its claim's answer may be old or missing."""
    same_process = [hold for hold in found if (hold.pid, hold.uid) == (claimant.pid, claimant.uid)]
    same_name = [hold for hold in same_process if hold.name == claimant.name]
    return [*same_name, *same_process, claimant][0]


def _is_contested(gpu: ListedGPU) -> bool:
    """Whether several users are on a busy GPU, so that utilization is needed per process."""
    return bool(gpu.real_utilization) and len({each.uid for each in gpu.processes or ()}) > 1
