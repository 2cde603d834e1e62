"""Notice the processes that come to a GPU after we hold it, and whose they are."""

import os

from keep_gpu.devices.base import Reading
from keep_gpu.errors import SettingsError
from keep_gpu.occupancy import ListedProcess, View
from keep_gpu.settings import YieldTo


class Arrivals:
    def __init__(self, yield_to: YieldTo) -> None:
        self.yield_to = yield_to
        self.why_blind: str | None = "the telemetry has not answered yet"  # to the owner's arrivals
        self._before: set[int] | None = None  # ourselves, under whatever pid, and earlier comers
        self._arrived: list[ListedProcess] = []

    def update(self, view: View) -> None:
        """The first view must be taken while our own context is on the GPU."""
        reading = view.reading
        if self._before is None:
            self.why_blind = _why_blind(reading, "me")
            if self.yield_to != "none" and (why := _why_blind(reading, self.yield_to)):
                advice = "; yield to 'anyone' instead" if reading.pids else ""
                raise SettingsError(f"yielding needs to see processes arrive, but {why}{advice}")
            if reading.processes is not None:
                self._before = reading.pids | {os.getpid()}
        elif reading.processes is not None:
            self._arrived = [each for each in view.processes if each.pid not in self._before]

    @property
    def owners(self) -> list[ListedProcess]:
        return [each for each in self._arrived if each.uid == os.getuid()]

    @property
    def other_users(self) -> list[ListedProcess]:
        return [each for each in self._arrived if each.uid not in (os.getuid(), None)]

    @property
    def yielded_to(self) -> list[ListedProcess]:
        return {"none": [], "me": self.owners, "anyone": self._arrived}[self.yield_to]


def name_one(found: list[ListedProcess]) -> str | None:
    if not found:
        return None
    whose = f"{found[0].user}'s " if found[0].user else ""
    return f"{whose}pid {found[0].pid}"


def _why_blind(reading: Reading, yield_to: YieldTo) -> str | None:
    if not reading.pids:
        return reading.error or "the telemetry lists no processes for it"
    if yield_to == "me" and os.getpid() not in reading.pids:
        return (
            "the listed pids belong to another namespace, as in a container, so hide their owners"
        )
    return None
