"""Notice the processes that come to a GPU after we hold it, and whose they are."""

import os
import time
from collections.abc import Mapping

from keep_gpu.devices.base import Reading
from keep_gpu.errors import SettingsError
from keep_gpu.occupancy import ListedProcess, View
from keep_gpu.settings import YieldTo
from keep_gpu.status import OtherUser
from keep_gpu.system.processes import Identity

# A program is listed before it allocates, and one that finds no room is gone again by then.
_STAY_SECONDS = 1


class Arrivals:
    def __init__(self, yield_to: YieldTo) -> None:
        self.yield_to = yield_to
        self.why_blind: str | None = "the telemetry has not answered yet"  # to the owner's arrivals
        self.other_user_has_stayed = False
        self._before: set[int] | None = None  # ourselves, under whatever pid, and earlier comers
        self._arrived: list[ListedProcess] = []
        self._arrived_at: dict[int, float] = {}
        self._started_by_borrowers: set[int] = set()
        self._borrowing: set[int] = set()

    def update(self, view: View) -> None:
        """The first view must be taken while our own context is on the GPU."""
        reading, now = view.reading, time.monotonic()
        if self._before is None:
            self.why_blind = _why_blind(reading, "me")
            if self.yield_to != "none" and (why := _why_blind(reading, self.yield_to)):
                advice = "; try 'anyone'" if reading.pids else ""
                raise SettingsError(f"--yield-to needs to see processes arrive, but {why}{advice}")
            if reading.processes is not None:
                self._before = reading.pids | {os.getpid()}
        elif reading.processes is not None:
            self._arrived = [each for each in view.processes if each.pid not in self._before]
            self._arrived_at = {pid: self._arrived_at.get(pid, now) for pid in reading.pids}
            self.other_user_has_stayed = any(
                now - self._arrived_at[each.pid] >= _STAY_SECONDS for each in self.other_users
            )

    def set_borrowers(self, pids: frozenset[int | None], who: Mapping[int, Identity]) -> None:
        """Their processes have been given their room, so the hold need not yield to them."""
        # A job's process may be listed for a moment after its loan is over.
        self._started_by_borrowers = {
            pid
            for pid, identity in who.items()
            if pid in self._started_by_borrowers or identity.ancestors & pids
        }
        self._borrowing = self._started_by_borrowers | {
            each.pid for each in self.owners if {each.pid, None} & pids
        }

    @property
    def owners(self) -> list[ListedProcess]:
        return [each for each in self._arrived if each.uid == os.getuid()]

    @property
    def owners_without_a_loan(self) -> list[ListedProcess]:
        return [each for each in self.owners if each.pid not in self._borrowing]

    @property
    def has_borrowers(self) -> bool:
        return bool(self._borrowing)

    @property
    def borrowed_bytes(self) -> int:
        return sum(each.used_bytes or 0 for each in self._arrived if each.pid in self._borrowing)

    @property
    def other_users(self) -> list[ListedProcess]:
        return [each for each in self._arrived if each.uid not in (os.getuid(), None)]

    @property
    def yielded_to(self) -> list[ListedProcess]:
        found = {"none": [], "me": self.owners, "anyone": self._arrived}[self.yield_to]
        return [each for each in found if each.pid not in self._borrowing]


def by_user(found: list[ListedProcess]) -> tuple[OtherUser, ...]:
    users = {each.uid: each.user for each in found if each.uid is not None}
    return tuple(
        OtherUser(
            uid=uid,
            user=user,
            used_bytes=sum(each.used_bytes or 0 for each in found if each.uid == uid) or None,
        )
        for uid, user in users.items()
    )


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
