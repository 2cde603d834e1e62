"""Gather what the policy needs to know about one GPU, and ask the telemetry for no more."""

import math
import os
import time
from collections.abc import Mapping

from keep_gpu import occupancy
from keep_gpu.controller.pacer import Pacer
from keep_gpu.controller.policy import Facts, LoanTerms, Memory, Plan, duty_cap
from keep_gpu.controller.reservation import Reservation
from keep_gpu.errors import DeviceError, SettingsError
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.gpus.monitor import Monitor
from keep_gpu.gpus.torch_loader import torch_footprint, torch_has_context
from keep_gpu.occupancy import ListedProcess, View
from keep_gpu.options import HoldSettings, YieldTo
from keep_gpu.status import HeldGPU, HoldStatus, OtherUser
from keep_gpu.system import processes
from keep_gpu.system.processes import Identity
from keep_gpu.units import MIB

# A program is listed before it allocates, and one that finds no room is gone again by then.
_STAY_SECONDS = 1


# How long a slow answer may hold up batches and orders. The first ones load the library.
_TIMEOUT_SECONDS = 0.1
_FIRST_TIMEOUT_SECONDS = 0.5

_PROCESS_LIST_SECONDS = 1.0  # it costs several times as much as the utilization
_SAMPLE_PERIOD_SECONDS = 10  # a card that has not told it by then never will

# A job is listed 80 ms before it allocates, and freeing takes 33 ms. For a while after any process
# has started the driver, the glances come quicker still. Torch takes 4 s from there to a card.
_GLANCE_SECONDS = 0.025
_ALERT_GLANCE_SECONDS = 0.012
_ALERT_SECONDS = 5
_EXIT_SECONDS = 0.5  # a process that has left the driver is soon off the list too

_ENGINE_SCRATCH_BYTES = 2 * MIB  # what the torch engine takes besides the reservation


class Arrivals:
    """Notices the processes that come to a GPU after we hold it, and whose they are."""

    def __init__(self, yield_to: YieldTo | None) -> None:
        self._setting = yield_to
        self.owner_is_expected = False  # in a shell or for a loan, whatever the setting
        self.why_blind: str | None = "the telemetry has not answered yet"  # to the owner's arrivals
        self.other_user_has_stayed = False
        self._before: set[int] | None = None  # ourselves, under whatever pid, and earlier comers
        self._arrived: list[ListedProcess] = []
        self._arrived_at: dict[int, float] = {}
        self._started_by_borrowers: set[int] = set()
        self._borrowing: set[int] = set()
        self._programs: frozenset[int] = frozenset()

    @property
    def yield_to(self) -> YieldTo:
        if self._setting in ("me", "anyone"):
            return self._setting
        wanted = self._setting is None or self.owner_is_expected
        return "me" if wanted and not self.why_blind else "none"

    def begin_beside(self, view: View) -> None:
        """In place of the first view: the owner's programs count as having arrived."""
        self.why_blind = None  # or they would not be known as the owner's
        self._before = view.reading.pids - {
            each.pid for each in filter(_is_owners_program, view.processes)
        }
        self._before.add(os.getpid())
        self.update(view)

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

    def set_programs(self, pids: frozenset[int]) -> None:
        """A program that borrows for itself has arrived, however long it has been there.

        Once it has given back, its context alone is no reason to yield, unless that was asked for.
        """
        if self._before is not None:
            if self._setting not in ("me", "anyone"):
                self._before |= self._programs
            self._before, self._programs = self._before - pids, pids
            self._arrived = [each for each in self._arrived if each.pid not in self._before]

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
        return list(filter(_is_owners_program, self._arrived))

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


def _is_owners_program(process: ListedProcess) -> bool:
    """Not one of their holds, or two holds on one GPU would yield to each other."""
    is_ours = process.pid == os.getpid() or process.name == processes.OUR_NAME
    return process.uid == os.getuid() and not is_ours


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


class Observer:
    def __init__(
        self,
        backend: Backend,
        gpu: GPU,
        settings: HoldSettings,
        dedicated: bool,
        driver: DriverWatch,
    ) -> None:
        self.arrivals = Arrivals(settings.yield_to)
        self.adopts_containers = False
        self.late = False  # the last reading has not come yet, and the one before stands in
        self.sample_seconds: float | None = None
        self.used_by_program: bool | None = None
        self._view: View | None = None  # as of the last list of processes
        self._identities: dict[int, Identity] = {}
        self._loan: LoanTerms | None = None
        self._driver, self._monitor = driver, Monitor(backend, gpu)
        self._may_begin_lent = settings.yield_to != "none" and not gpu.integrated
        self._reading = Reading(error="the telemetry has not answered yet")
        self._gpu, self._dedicated = gpu, dedicated
        self._timeout = _FIRST_TIMEOUT_SECONDS
        # In a guest, the host program's kernels run under our pid, so shares cannot reveal them.
        target = settings.target_utilization
        self._needs_shares = dedicated and target > duty_cap(settings.busy_threshold, target)
        self._own_share_seen = False
        self._asked = Detail.BASIC
        self._asked_after_holding = False
        self._began = self._list_due = time.monotonic()

    def look(
        self, reservation: Reservation, pacer: Pacer, plan: Plan, loan: LoanTerms | None
    ) -> Facts:
        """`plan` is the one that has been followed since the last look."""
        memory = reservation.memory
        if loan != self._loan:  # what its borrowers use now decides how much is left to hold
            self._loan, self._list_due = loan, 0
        self.arrivals.set_programs(loan.programs if loan else frozenset())
        if not self.late:
            self._asked, self._asked_after_holding = self._needed(memory), memory.ever_held
        reading = self._monitor.read(self._asked, self._timeout)
        self.late = reading is None
        if memory.attempts or memory.ever_held:
            self._timeout = _TIMEOUT_SECONDS
        if reading is not None:
            if reading.error and reservation.engine:
                reservation.engine.free_bytes()  # raises if it is the GPU itself that is lost
            elif reading.lost and memory.ever_held:  # our context has closed for a job
                raise DeviceError(reading.error)
            self._take_in(reading, reservation, plan)
        if loan or self.arrivals.has_borrowers:
            self.arrivals.set_borrowers(loan.borrowers if loan else frozenset(), self._identities)
        return Facts(
            memory=memory,
            reading=self._reading,
            own_duty=pacer.duty_range(time.monotonic()),
            others_share=self._others_share(),
            yielded_to=name_one(self.arrivals.yielded_to),
            yields_to_stranger=any(each.uid != os.getuid() for each in self.arrivals.yielded_to),
            other_users_process=name_one(self.arrivals.other_users),
            owners_work_bytes=self._owners_work_bytes(),
            others_present=self._others_present(),
            loan=loan,
        )

    def _owners_work_bytes(self) -> int:
        listed = self._view.processes if self._view and self._may_begin_lent else ()
        return sum(each.used_bytes or 0 for each in listed if _is_owners_program(each))

    def begin_lent(self) -> None:
        assert self._view
        self.arrivals.begin_beside(self._view)

    def _needed(self, memory: Memory) -> Detail:
        now = time.monotonic()
        detail = Detail.UTILIZATION
        if not memory.held_bytes or self._reading.utilization is None or not self._reading.pids:
            detail, self._list_due = Detail.BASIC, now
        elif now >= self._list_due:
            detail, self._list_due = detail | Detail.PROCESSES, now + _PROCESS_LIST_SECONDS
            if self.sample_seconds is None and now - self._began < _SAMPLE_PERIOD_SECONDS:
                detail |= Detail.SAMPLE_PERIOD
        return detail | Detail.SHARES if self._needs_shares else detail

    def _take_in(self, reading: Reading, reservation: Reservation, plan: Plan) -> None:
        self.sample_seconds = reading.sample_seconds or self.sample_seconds
        if Detail.PROCESSES not in self._asked and reading.processes is None and not reading.error:
            self._reading = reading._replace(processes=self._reading.processes)
            return
        self._reading, self.used_by_program = reading, self._is_used_by_program(reservation)
        held = HeldGPU(
            uuid=self._gpu.uuid,
            state=plan.state,
            held_bytes=reservation.memory.held_bytes,
            own_utilization=plan.duty,
            other_utilization=plan.other,
            context_bytes=reservation.open_context_bytes,
            used_by_program=self.used_by_program,
            expects_owner=self.adopts_containers,
        )
        ours = HoldStatus(name="ours", pid=os.getpid(), uid=os.getuid(), gpus=(held,))
        # A process that is still listed is the same one, even if /proc cannot be read just now.
        known = {pid: who for pid, who in self._identities.items() if pid in reading.pids}
        self._identities = known | processes.identify(reading.pids - known.keys())
        self._view = occupancy.view(self._gpu, reading, [ours], self._identities, time.time())
        if self._asked_after_holding:
            self.arrivals.update(self._view)

    def _is_used_by_program(self, reservation: Reservation) -> bool | None:
        """By the program that a controller is a guest in. Only its torch can be asked."""
        if self._dedicated:
            return False
        if not (reservation.engine and reservation.engine.name == "torch"):
            return torch_has_context(self._gpu) or None
        # Our engine may have opened the context, so only more memory than ours tells.
        surplus = (torch_footprint(self._gpu) or 0) - reservation.memory.held_bytes
        return surplus > _ENGINE_SCRATCH_BYTES or None

    def glance_seconds(self, holds_memory: bool) -> float:
        """The longest time between two glances, so as to yield in time and take back at once."""
        yield_to, quiet_seconds = self.arrivals.yield_to, self._driver.quiet_seconds
        if yield_to == "none" or (self._loan and self._loan.gated):
            return math.inf
        if not holds_memory:
            return _GLANCE_SECONDS if quiet_seconds < _EXIT_SECONDS else math.inf
        if yield_to == "me" and not self._driver.program_may_come:
            return math.inf
        return _ALERT_GLANCE_SECONDS if quiet_seconds < _ALERT_SECONDS else _GLANCE_SECONDS

    def glance(self) -> bool:
        """Check only who is on the GPU. True if it is time for a proper look."""
        if self.late:
            return False
        reading = self._monitor.read(Detail.PROCESSES, self._timeout)
        if reading is not None and reading.pids == self._reading.pids:
            return False
        self._list_due = 0
        return True

    @property
    def is_unused(self) -> bool:
        """True only if the GPU was last seen to have none of its owner's work."""
        return self._view is not None and self._view.claims[0].idle is True

    def _others_present(self) -> bool | None:
        if self.late or (view := self._view) is None:
            return None
        if view.hidden_use or any(each.hold is None for each in view.processes):
            return True
        return None if view.reading.is_blind else False

    def _others_share(self) -> float | None:
        """Trusted only once we have seen our own pid in the figures, which proves both right."""
        shares = self._reading.shares
        if shares is None:
            return None
        self._own_share_seen |= os.getpid() in shares
        others = sum(share for pid, share in shares.items() if pid != os.getpid())
        return min(others, 100) if self._own_share_seen else None

    def close(self) -> None:
        self._monitor.close()
