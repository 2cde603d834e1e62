"""The dispatcher's waiting jobs, in their lines, and as others see them listed."""

import bisect
import json
import math
import os
from collections.abc import KeysView

from keep_gpu.errors import HoldEndedError
from keep_gpu.jobs.job import asked_for
from keep_gpu.machine.holds import status_of_waiting
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import WaitingJob, WaitingJobs
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.status import HoldStatus
from keep_gpu.sweeps.entry import Entry


class Lines:
    """One thread changes it. `page` and `status_of` are for any."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._lines: dict[str, list[str]] = {}  # ids, which sort in the order of submission
        self._names: set[str] = set()
        self._timeouts: dict[str, float] = {}
        self._version = os.urandom(8).hex()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry) -> int:
        """Returns how many others are in its line."""
        self._entries[entry.id] = entry
        line = self._lines.setdefault(entry.line, [])
        bisect.insort(line, entry.id, lo=min(1, len(line)))  # the first may have its runner
        self._names.add(entry.record.name)
        if timeout := entry.record.options.get("wait_timeout"):
            self._timeouts[entry.id] = entry.began + timeout
        self._version = os.urandom(8).hex()
        return len(line) - 1

    def remove(self, entry: Entry) -> None:
        if self._entries.pop(entry.id, None):
            self._lines[entry.line].remove(entry.id)
            if not self._lines[entry.line]:
                del self._lines[entry.line]
            self._names.discard(entry.record.name)
            self._timeouts.pop(entry.id, None)
            self._version = os.urandom(8).hex()

    def get(self, job_id: str) -> Entry | None:
        return self._entries.get(job_id)

    def ids(self) -> KeysView[str]:
        return self._entries.keys()

    def has_name(self, name: str) -> bool:
        return name in self._names

    def names(self) -> list[str]:
        return list(self._lines)

    def first(self, line: str) -> Entry | None:
        return self._entries[self._lines[line][0]] if line in self._lines else None

    def of(self, line: str) -> list[Entry]:
        return [self._entries[job_id] for job_id in self._lines.get(line, ())]

    def length_of(self, line: str) -> int:
        return len(self._lines.get(line, ()))

    def count_by_hold(self) -> dict[HoldStatus, int]:
        firsts = {line: self._entries[ids[0]].hold for line, ids in self._lines.items()}
        return {hold: len(self._lines[line]) for line, hold in firsts.items() if hold}

    def next_timeout(self) -> float:
        return min(self._timeouts.values(), default=math.inf)

    def timed_out(self, now: float) -> list[Entry]:
        return [self._entries[job_id] for job_id, when in self._timeouts.items() if when <= now]

    def status_of(self, job_id: str | None) -> HoldStatus:
        if entry := self._entries.get(job_id or ""):
            return status_of_waiting(_listed(entry), Peer(os.getpid(), os.geteuid()))
        raise HoldEndedError("the job no longer waits")

    def page(self, after: str, known_version: str) -> WaitingJobs:
        """As many of the jobs after that id as fit into a message."""
        version, entries, jobs, size = self._version, self._entries.copy(), [], 0
        for job_id in () if version == known_version else sorted(entries):
            if job_id > after:
                jobs.append(job := _listed(entries[job_id]))
                if (
                    size := size + len(json.dumps(job, default=vars))
                ) > protocol.MAX_BYTES * 3 // 4:
                    return WaitingJobs(tuple(jobs), more=True, version=version)
        return WaitingJobs(tuple(jobs), version=version)


def _listed(entry: Entry) -> WaitingJob:
    record = entry.record
    return WaitingJob(
        entry.id,
        entry.line,
        record.queued_at,
        record.command,
        record.note,
        record.hold,
        record.simulated,
        asked_for(record.options, record.hold is not None),
    )
