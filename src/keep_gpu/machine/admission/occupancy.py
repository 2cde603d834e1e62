"""Who is on a GPU, and whether they stand in a request's way. `assess` is pure."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from keep_gpu.control.reservation import CONTEXT_BYTES, IN_USE_BYTES, TORCH_CONTEXT_BYTES
from keep_gpu.devices.base import GPU, GPUProcess, Reading
from keep_gpu.status import HoldStatus
from keep_gpu.system import processes
from keep_gpu.system.text import printable
from keep_gpu.units import MIB, Size, format_bytes, format_duration, parse_time

# Without a process list, this much means that somebody is there.
IN_USE_UTILIZATION = 10

_EMPTY_SLACK_BYTES = 64 * MIB


class Occupant(NamedTuple):
    """A compute process, or a hold's claim."""

    pid: int | None
    uid: int | None
    user: str | None = None
    used_bytes: int | None = None
    age_seconds: float | None = None
    hold: str | None = None
    promised_bytes: int = 0  # to a claim's job
    unallocated_bytes: int = 0  # the part of that which it has yet to take

    def __str__(self) -> str:
        whose = f"{self.user}'s " if self.user else ""
        pid = f"pid {self.pid or '?'}"
        who = f"{whose}hold {self.hold} ({pid})" if self.hold else f"{whose}{pid}"
        what = f"used {format_bytes(self.used_bytes)}" if self.used_bytes else "been there"
        if self.age_seconds is not None:
            return f"{who} has {what} for {format_duration(self.age_seconds)}"
        return (
            f"{who} uses {format_bytes(self.used_bytes)}" if self.used_bytes else f"{who} is there"
        )


class Card(NamedTuple):
    gpu: GPU
    reading: Reading
    processes: tuple[Occupant, ...] = ()
    claims: tuple[Occupant, ...] = ()
    own_bytes: int = 0  # what the viewer's own process takes, where no list shows it

    @property
    def broken(self) -> str | None:
        return self.gpu.error or (self.reading.error if self.reading.lost else None)

    @property
    def unlisted_use(self) -> str | None:
        """Signs of somebody whom the process list does not show. Graphics do not count."""
        reading = self.reading
        if self.processes or any(each.used_bytes is None for each in reading.graphics):
            return None
        used = None
        if reading.free_bytes is not None and not self.gpu.integrated:
            graphics = sum(each.used_bytes or 0 for each in reading.graphics)
            used = self.gpu.total_bytes - reading.free_bytes - graphics - self.own_bytes
            if used >= IN_USE_BYTES:
                return f"{format_bytes(used)} is in use by processes that cannot be seen"
        # Utilization lags by a second or two, so an empty list and empty memory outweigh it.
        listed = reading.processes is not None or reading.machine_pids == () or self.own_bytes > 0
        trust_list = bool(reading.graphics) or (listed and used is not None)
        if not trust_list and (reading.utilization or 0) >= IN_USE_UTILIZATION:
            return f"it is {reading.utilization:.0f}% busy with processes that cannot be seen"
        return None

    @property
    def vacant(self) -> bool:
        return not (
            self.processes or self.claims or self.own_bytes or self.unlisted_use or self.broken
        )


def survey(
    gpu: GPU, reading: Reading, holds: Sequence[HoldStatus], own_torch_bytes: int | None = None
) -> Card:
    """Put names to what the telemetry and the claims show.

    `own_torch_bytes` is set if this process has a context there, which must not read as another's.
    """
    claims = tuple(_claim(hold, gpu, reading) for hold in holds)
    claim_of = {claim.pid: claim for claim in claims}
    listed = tuple(_process(each, claim_of.get(each.pid)) for each in reading.processes or ())
    if own_torch_bytes is None or os.getpid() in reading.pids:
        return Card(gpu, reading, listed, claims)
    own_bytes = own_torch_bytes + TORCH_CONTEXT_BYTES
    unknown = (each for each in listed if each.uid is None)
    us = min(unknown, key=lambda each: abs((each.used_bytes or 0) - own_bytes), default=None)
    others = tuple(each for each in listed if each is not us)
    return Card(gpu, reading, others, claims, (us and us.used_bytes) or own_bytes)


def _claim(hold: HoldStatus, gpu: GPU, reading: Reading) -> Occupant:
    used_bytes = reading.bytes_of(hold.pid) if hold.pid else None
    age = time.time() - parse_time(hold.held_since) if hold.held_since else None
    name = printable(hold.borrows_from or hold.name, 60)
    claim = Occupant(hold.pid, hold.uid, hold.user, used_bytes, age, name)
    promised = sum(each.promised_bytes or 0 for each in hold.gpus if each.uuid == gpu.uuid)
    if promised <= 0 or hold.pid is None:
        return claim
    promised += CONTEXT_BYTES
    job = [pid for pid in reading.pids if pid == hold.pid or processes.descends_from(pid, hold.pid)]
    allocated = sum(reading.bytes_of(pid) or 0 for pid in job)
    # The job may be among processes whose owners are hidden. Its memory must not count twice.
    pids_known = bool(reading.pids) and all(map(processes.find, reading.pids))
    unallocated = max(0, promised - allocated) if pids_known else 0
    return claim._replace(promised_bytes=promised, unallocated_bytes=unallocated)


def _process(listed: GPUProcess, claim: Occupant | None) -> Occupant:
    if claim:  # its process is older than its use of the GPU, by its time in the queue
        return claim._replace(used_bytes=listed.used_bytes)
    uid, process = processes.owner(listed.pid), processes.find(listed.pid)
    user = None if uid is None else processes.user_name(uid)
    age = process.age_seconds if process else None
    return Occupant(listed.pid, uid, user, listed.used_bytes, age)


class Rules(NamedTuple):
    """What stands in one request's way. Another user always does, unless it shares."""

    uid: int
    pid: int
    granted_by: frozenset[int] = frozenset()  # the holds that were handed to the job we are in
    share: bool = False
    own_holds: bool = True
    own_jobs: bool = True
    unknown_use: bool = True
    needs_telemetry: bool = True
    size: Size | None = None  # None: a lack of memory is left to the retries

    def claim_blocks(self, pid: int | None, uid: int | None) -> bool:
        if self.share:
            return False
        return uid != self.uid or (self.own_holds and pid not in self.granted_by)

    def process_blocks(self, process: Occupant) -> bool:
        if self.share or process.uid is None or process.pid == self.pid:
            return False
        return process.uid != self.uid or (self.own_jobs and process.pid not in self.granted_by)


class Obstacle(NamedTuple):
    text: str
    occupants: tuple[Occupant, ...] = ()


class Assessment(NamedTuple):
    obstacle: Obstacle | None = None
    warning: str | None = None
    will_pass: bool = True  # false: even the present occupants' leaving would not help


def assess(card: Card, rules: Rules) -> Assessment:
    if card.broken:
        return Assessment(Obstacle(card.broken), will_pass=False)
    if blockers := _blockers(card, rules):
        more = f" and {len(blockers) - 2} more" if len(blockers) > 2 else ""
        return Assessment(Obstacle(", ".join(map(str, blockers[:2])) + more, blockers))
    if card.reading.error:
        doubt = f"cannot tell whether it is free: {card.reading.error}"
        if rules.needs_telemetry:
            return Assessment(Obstacle(doubt), will_pass=False)
        return Assessment(warning=doubt)
    unknown = next((each for each in card.processes if each.uid is None), None)
    use = f"{unknown}, and its owner cannot be known" if unknown else card.unlisted_use
    if use and rules.unknown_use and not rules.share:
        return Assessment(Obstacle(use))
    if short := _shortfall(card, rules):
        obstacle = Obstacle(f"{format_bytes(short)} short")
        return Assessment(obstacle, will_pass=not card.vacant)
    return Assessment(warning=None if rules.share else use)


def _blockers(card: Card, rules: Rules) -> tuple[Occupant, ...]:
    """The largest first. A hold counts once, for all its claims and its process."""
    found = [each for each in card.claims if rules.claim_blocks(each.pid, each.uid)]
    found += [each for each in card.processes if rules.process_blocks(each)]
    distinct: dict[object, Occupant] = {}
    for each in sorted(found, key=lambda each: each.used_bytes or 0, reverse=True):
        distinct.setdefault((each.uid, each.hold or each.pid), each)
    return tuple(distinct.values())


def _shortfall(card: Card, rules: Rules) -> int:
    total, free = card.gpu.total_bytes, card.reading.free_bytes
    if rules.size is None or free is None:
        return 0
    promises = [each for each in card.claims if each.pid not in (rules.pid, *rules.granted_by)]
    free = min(
        free - sum(each.unallocated_bytes for each in promises),
        total - sum(each.promised_bytes for each in promises),
    )
    needed = rules.size.on(total, free - CONTEXT_BYTES) + CONTEXT_BYTES
    # A context's size is a guess, so an empty card is always worth a try.
    return max(0, min(needed, total - _EMPTY_SLACK_BYTES) - free)
