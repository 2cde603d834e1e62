"""Notice the processes that come to a GPU after we hold it, and whose they are."""

import os

from keep_gpu.devices.base import Reading
from keep_gpu.errors import SettingsError
from keep_gpu.settings import YieldTo
from keep_gpu.system import processes


class Arrivals:
    def __init__(self, yield_to: YieldTo) -> None:
        self._yield_to = yield_to
        self._before: set[int] | None = None  # ourselves, under whatever pid, and earlier comers
        self._owners: dict[int, int | None] = {}
        self.why_blind: str | None = "the telemetry has not answered yet"  # to the owner's arrivals

    def update(self, reading: Reading) -> None:
        """Take in a reading. The first must be made while our own context is on the GPU."""
        if self._before is None:
            self.why_blind = _why_blind(reading, "me")
            if self._yield_to != "none" and (why := _why_blind(reading, self._yield_to)):
                advice = "; yield to 'anyone' instead" if reading.pids else ""
                raise SettingsError(f"yielding needs to see processes arrive, but {why}{advice}")
            if reading.processes is not None:
                self._before = reading.pids | {os.getpid()}
        elif reading.processes is not None:
            self._owners = {
                pid: self._owners[pid] if pid in self._owners else processes.owner(pid)
                for pid in sorted(reading.pids - self._before)
            }

    def include_owner(self) -> None:
        if self._yield_to == "none":
            self._yield_to = "me"

    @property
    def matter(self) -> bool:
        """Whether the hold yields to anybody."""
        return self._yield_to != "none"

    @property
    def own(self) -> str | None:
        """One of the owner's processes."""
        return self._first([pid for pid, uid in self._owners.items() if uid == os.getuid()])

    @property
    def stranger(self) -> str | None:
        """A process that is known to be another user's."""
        known = {pid: uid for pid, uid in self._owners.items() if uid is not None}
        return self._first([pid for pid, uid in known.items() if uid != os.getuid()])

    @property
    def visitors(self) -> list[int]:
        """The processes that the hold yields to."""
        if self._yield_to == "me":
            return [pid for pid, uid in self._owners.items() if uid == os.getuid()]
        return list(self._owners) if self._yield_to == "anyone" else []

    @property
    def visitor(self) -> str | None:
        return self._first(self.visitors)

    def _first(self, pids: list[int]) -> str | None:
        if not pids:
            return None
        uid = self._owners[pids[0]]
        whose = "" if uid is None else f"{processes.user_name(uid)}'s "
        return f"{whose}pid {pids[0]}"


def _why_blind(reading: Reading, yield_to: YieldTo) -> str | None:
    if not reading.pids:
        return reading.error or "the telemetry lists no processes for it"
    if yield_to == "me" and os.getpid() not in reading.pids:
        return (
            "the listed pids belong to another namespace, as in a container, so hide their owners"
        )
    return None
