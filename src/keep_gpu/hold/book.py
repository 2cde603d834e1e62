"""All that a hold knows, as one value. `rules.step` makes each book from the one before."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from keep_gpu.controller.controller import Orders, Report
from keep_gpu.errors import ReleaseTimeoutError
from keep_gpu.gpus.base import GPU
from keep_gpu.hold.lifecycle import DueStop, Ending, Expiry, Lifecycle
from keep_gpu.hold.loans import Loan, promised_bytes
from keep_gpu.hold.messages import Acquire, Call
from keep_gpu.machine.outlook import Outlook
from keep_gpu.machine.requests import Lend, Resize, Stop
from keep_gpu.options import HoldSettings
from keep_gpu.status import LONGEST_TEXT, Asked, HeldGPU, HoldStatus, LoanKind, Phase, StrayProgram
from keep_gpu.system.text import printable
from keep_gpu.units import Size, format_duration

AWAY_SECONDS = 600  # another user who has not come or waited for this long is news again

# So that a status of 64 GPUs, or of hundreds of small jobs, fits in one message.
_LONGEST_GPU_REASON = 250
_MOST_LISTED_LOANS = 100
_MOST_LISTED_STRAYS = 8


class Visit(NamedTuple):
    """Another user on a GPU. Once its memory is freed they can take it all, which is news again."""

    uid: int
    uuid: str  # empty: any GPU
    is_freed: bool


@dataclass
class Book:
    """Only the step that makes a book changes it, so any thread may read one without a lock."""

    settings: HoldSettings
    expiry: Expiry
    for_job: bool = False
    dedicated: bool = False  # its process does nothing else
    simulated: bool = False
    most_asking: float = math.inf  # how far back in line a request may wait for its answer
    life: Lifecycle = field(default_factory=Lifecycle)
    yields_to_owner: bool = False
    when_done: Ending | None = None  # how it is to end once no job runs or waits
    due_stop: DueStop | None = None
    backlog: int = 0  # the jobs that wait for it in the spool. Once it is ending, all that it left
    to_requeue: int = 0  # of those
    why_jobs_wait: str | None = None  # the first in line does
    remarks: frozenset[str] = frozenset()  # those that have been made
    told_of: dict[Visit, float] = field(default_factory=dict)  # when each was last seen
    strays: tuple[StrayProgram, ...] = ()
    found_vacant: frozenset[GPU] = frozenset()  # at its start
    # By UUID
    reports: dict[str, Report] = field(default_factory=dict)
    orders: dict[str, Orders] = field(default_factory=dict)
    joining: frozenset[str] = frozenset()
    leaving: frozenset[str] = frozenset()
    added: frozenset[str] = frozenset()  # all that have ever joined
    # Giving way
    wanted_by: tuple[str, ...] = ()
    wanted_at: dict[str, float] = field(default_factory=dict)  # by those who have been told of
    given: dict[str, GPU] = field(default_factory=dict)  # by UUID, until they have joined again
    gave_way_at: float = 0  # when it last had them all
    allotted: dict[str, str] = field(default_factory=dict)  # to which waiter each GPU would go
    still_idle: frozenset[str] = frozenset()  # given way once, and not used since
    is_reclaiming: bool = False  # the resize below is for those that were given
    # A resize that is under way
    goal: Call[Resize] | None = None
    goal_is_answered: bool = False
    acquiring: Acquire | None = None
    waiting_for_more: str | None = None  # why, while it has a place in the queue
    growth_error: str | None = None
    announced: tuple[frozenset[str], Size] | None = None  # the GPUs and size that were last told
    # By the loan's id, oldest first
    last_loan_id: int = 0
    line: dict[int, Loan] = field(default_factory=dict)  # those that are waiting
    lent: dict[int, Loan] = field(default_factory=dict)  # those that cover GPUs
    asking: dict[int, Call[Lend]] = field(default_factory=dict)  # the calls that await a loan
    # Calls that are answered once these GPUs have obeyed.
    awaiting: dict[Call[Any], tuple[str, ...]] = field(default_factory=dict)
    # Those that are answered once the hold has ended, or has failed to by this time.
    stops: dict[Call[Stop], tuple[float, Outlook]] = field(default_factory=dict)

    def copy(self) -> "Book":
        tables = {name: each.copy() for name, each in vars(self).items() if isinstance(each, dict)}
        return replace(self, **tables)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        return str(self.settings.name)

    @property
    def was_held(self) -> bool:
        return self.expiry.started_at is not None

    @property
    def active(self) -> list[Report]:
        return [report for report in self.reports.values() if not report.status.state.ended]

    @property
    def failed(self) -> list[Report]:
        return [report for report in self.reports.values() if report.error]

    @property
    def lendable(self) -> dict[str, Report]:
        changing = self.joining | self.leaving
        return {uuid: each for uuid, each in self.reports.items() if uuid not in changing}

    @property
    def size_to_join(self) -> Size:
        """For new GPUs. The others get a resize's size only once it is sure not to be refused."""
        pending = self.goal.request.size if self.goal and not self.goal_is_answered else None
        return pending or self.settings.vram_to_keep

    def delaying(self, uuid: str) -> list[Loan]:
        """The loans that must be over before this GPU is given back. A shell's is on every GPU."""
        return [
            loan
            for loan in self.lent.values()
            if uuid in loan.uuids and loan.request.kind is not LoanKind.SHELL
        ]

    @property
    def work(self) -> list[Loan]:
        """The loans that the hold outlasts."""
        return [loan for loan in self.lent.values() if not loan.request.open_ended]

    @property
    def unused_seconds(self) -> float:
        """For how long every GPU has been seen without its owner's work."""
        return min((report.unused_seconds for report in self.active), default=0)

    @property
    def idle_seconds_left(self) -> float | None:
        """`None` unless its idle timeout is running."""
        timeout, unused = self.settings.idle_timeout, self.unused_seconds
        return timeout - unused if timeout and unused and not self.work else None

    def seconds_left(self, now: float) -> float | None:
        end = min(self.expiry.deadline, self.due_stop.at if self.due_stop else math.inf)
        return None if end == math.inf else max(0.0, end - now)

    @property
    def asked(self) -> Asked | None:
        """What it waits for, if anything."""
        settings = self.settings
        size = "all memory" if settings.vram_to_keep.kind == "all" else str(settings.vram_to_keep)
        if not self.was_held:
            return Asked(settings.asked_count, size, self.expiry.duration)
        return Asked(self.acquiring.count, size) if self.acquiring else None

    @property
    def waiting_jobs(self) -> int:
        spooled = sum(loan.request.spooled for loan in self.line.values())
        return len(self.line) + max(0, self.backlog - spooled)

    @property
    def followed(self) -> tuple[Loan, ...]:
        """The loans whose processes matter. The first in line does if it is not asking."""
        first = next(iter(self.line.values()), None)
        absent = [first] if first and first.id not in self.asking else []
        return tuple(loan for loan in (*self.lent.values(), *absent) if loan.pid)

    @property
    def has_given_masks(self) -> bool:
        shells = [loan for loan in self.lent.values() if loan.request.kind is LoanKind.SHELL]
        return self.yields_to_owner or bool(shells)

    @property
    def notebook_pids(self) -> set[int | None]:
        """Of the programs that have called `use`."""
        borrowed = [loan for loan in self.lent.values() if loan.request.kind is LoanKind.BORROW]
        return {loan.pid for loan in borrowed if loan.request.open_ended}

    @property
    def is_stalled(self) -> bool:
        """Whether its jobs can do nothing until it has back what it has given."""
        return bool(self.given and self.line and not self.work)

    @property
    def idle(self) -> list[Report]:
        """The GPUs that it keeps although none of its owner's work is on them, or waits."""
        busy = {uuid for loan in self.work for uuid in loan.uuids} | self.joining | self.leaving
        if self.life.ending or ((self.line or self.backlog) and not self.is_stalled):
            return []
        return [each for each in self.active if each.idle_since and each.gpu.uuid not in busy]

    @property
    def giving_way(self) -> frozenset[str]:
        """Those that a waiter could have now."""
        if not self.settings.give_way or (self.goal and not self.is_reclaiming):
            return frozenset()
        lent = {uuid for loan in self.lent.values() for uuid in loan.uuids}
        return frozenset(
            each.gpu.uuid
            for each in self.idle
            if each.unused_seconds >= self.settings.give_way or each.gpu.uuid in self.still_idle
            if each.gpu.uuid not in lent and (each.closes_context or not each.gpu.exclusive)
        )

    @property
    def awaits_gpus(self) -> bool:
        """Whether it goes on although it has none: it has given them away, and not lost them."""
        return bool(self.given or (self.goal and not self.failed))

    @property
    def phase(self) -> Phase:
        """As others see it. With no GPU left, it waits like a new hold."""
        is_empty = self.life.phase is Phase.HOLDING and self.reports.keys() <= self.joining
        return Phase.QUEUED if is_empty else self.life.phase

    def outlook(self, before: "Book", now: float) -> Outlook:
        """What the stop comes to that has made this book from the one before."""
        staying = sum(not self.orders[each.gpu.uuid].stop for each in self.active)
        gpus = Outlook(len(before.active) - staying, staying, before.life.ending is not None)
        if before.life.ending:
            return gpus
        if self.life.ending:
            return replace(self.jobs_left, gpus_now=gpus.gpus_now, gpus_later=staying)
        left = self.seconds_left(now) if self.waiting_jobs else None
        expires_first = not self.due_stop or self.expiry.deadline < self.due_stop.at
        return replace(gpus, is_after_jobs=True, seconds_left=left, requeues_then=expires_first)

    @property
    def jobs_left(self) -> Outlook:
        """By a hold that somebody has ended."""
        requeued = min(self.to_requeue, self.waiting_jobs)
        return Outlook(jobs_unrun=self.waiting_jobs - requeued, jobs_requeued=requeued)

    def check_not_ending(self) -> None:
        if refusal := self.life.refusal(self.name):
            raise refusal

    def release_timeout(self, seconds: float) -> ReleaseTimeoutError:
        stuck = ", ".join(str(each.gpu) for each in self.active) or self.name
        return ReleaseTimeoutError(
            f"{stuck}: not released after {format_duration(seconds)}; the driver is busy or "
            "hung, and the memory is freed when it returns or the process exits"
        )

    def outline(self, reports: Iterable[Report] | None = None) -> HoldStatus:
        """Its status, as far as that needs neither a clock nor another thread."""
        ending, due = self.life.ending, self.due_stop
        commands = (loan.request.command for loan in self.lent.values())
        return HoldStatus(
            name=self.name,
            phase=self.phase,
            reason=_brief(ending.reason if ending else self.waiting_for_more),
            cause=ending.cause.value if ending else None,
            note=self.settings.note,
            command=_brief(next(filter(None, commands), None)),
            due_stop=_brief(due.ending.reason) if due and due.at <= self.expiry.deadline else None,
            simulated=self.simulated,
            gpus=tuple(map(self._as_seen_by_all, reports or self.reports.values())),
            loans=tuple(loan.status for loan in self.lent.values())[:_MOST_LISTED_LOANS],
            waiting_jobs=self.waiting_jobs,
            why_jobs_wait=_brief(self.why_jobs_wait),
            ends_when_done=self.when_done is not None,
            growth_error=_brief(self.growth_error),
            wanted_by=self.wanted_by,
            strays=self.strays[:_MOST_LISTED_STRAYS],
        )

    def _as_seen_by_all(self, report: Report) -> HeldGPU:
        status, uuid = report.status, report.gpu.uuid
        in_use = report.has_owners_process or any(uuid in each.uuids for each in self.work)
        return HeldGPU(
            **vars(replace(status, reason=printable(status.reason, _LONGEST_GPU_REASON))),
            context_bytes=report.context_bytes,
            used_by_program=report.used_by_program,
            promised_bytes=promised_bytes(report, list(self.lent.values()), self.settings),
            leaving=uuid in self.leaving,
            idle_since=None if in_use else report.idle_since,
            gives_way=uuid in self.giving_way or (uuid in self.given and uuid in self.leaving),
            expects_owner=uuid in self.orders and self.orders[uuid].expects_owner,
            other_users=report.other_users,
            taken=bool(report.other_users) and not (status.held_bytes or in_use),
        )

    def loan(self, loan_id: int) -> Loan | None:
        return self.lent.get(loan_id) or self.line.get(loan_id)

    def has_obeyed(self, uuids: tuple[str, ...]) -> bool:
        """Whether these GPUs have carried out their latest orders, or have ended."""
        return all(
            report.obeyed == self.orders[report.gpu.uuid].number
            for report in self.active
            if report.gpu.uuid in uuids
        )

    def next_deadline(self, now: float) -> float:
        """When the passing of time alone calls for the next step."""
        times = [loan.deadline for loans in (self.line, self.lent) for loan in loans.values()]
        times += [deadline for deadline, _ in self.stops.values()]
        if not self.life.ending:
            times += self.expiry.notice_at, self.expiry.deadline
            times += [self.due_stop.at] if self.due_stop else []
        return min((each for each in times if each > now), default=math.inf)


def _brief(text: str | None) -> str | None:
    return text and printable(text, LONGEST_TEXT)
