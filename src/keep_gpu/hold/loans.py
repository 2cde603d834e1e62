"""A loan's phases, what moves it between them, and which GPUs it may have. Pure.

    kind     waits its turn   keeps jobs off   lasts until
    job      yes              yes              its last process has gone
    borrow   yes              yes              it is returned, or its program has gone
    block    no               yes              it is returned
    shell    no               no               its last process has gone

A loan with a need takes that much of each GPU, and room for a context. It keeps another job off
only if the two needs do not fit. One without a need has whole GPUs, whose memory stays held until
its work comes. An open-ended loan, of any kind, is also over once the hold ends.

A trigger that a phase does not list is news that has come too late, and changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from keep_gpu.controller.controller import Report
from keep_gpu.controller.policy import LoanTerms
from keep_gpu.errors import NeverFitsError, NotObtainedError
from keep_gpu.gpus.base import GPU
from keep_gpu.machine.requests import Lend
from keep_gpu.options import HoldSettings
from keep_gpu.status import LoanKind, LoanPhase, LoanStatus
from keep_gpu.system.text import plural, printable, program_of
from keep_gpu.units import GIB, format_bytes

_BORROWERS_CONTEXT_BYTES = GIB  # torch's has 616 MiB, and grows with the kernels that it loads


class LoanTrigger(Enum):
    TURN = auto()
    FREED = auto()
    GPU_LOST = auto()
    GIVEN_UP = auto()  # it is refused for good, or its borrower has hung up
    AWAKE = auto()  # the follower has seen its borrower
    PAUSED = auto()
    STARTED = auto()
    RETURNED = auto()  # by the runner of a job that may have left processes behind
    LEFT_RUNNING = auto()
    GONE = auto()


_T, _P = LoanTrigger, LoanPhase
_CANCEL = dict.fromkeys([_T.GIVEN_UP, _T.RETURNED, _T.GONE], _P.OVER)
_FINISH = {_T.RETURNED: _P.LINGERING, _T.LEFT_RUNNING: _P.LINGERING, _T.GONE: _P.OVER}

TRANSITIONS: dict[LoanPhase, dict[LoanTrigger, LoanPhase]] = {
    _P.WAITING: {_T.TURN: _P.FREEING, **_CANCEL},
    _P.FREEING: {_T.FREED: _P.CHECKING, _T.GPU_LOST: _P.WAITING, **_CANCEL},
    _P.CHECKING: {_T.AWAKE: _P.GRANTED, _T.PAUSED: _P.OVER, _T.GPU_LOST: _P.WAITING, **_CANCEL},
    _P.GRANTED: {_T.STARTED: _P.RUNNING, **_FINISH},
    _P.RUNNING: _FINISH,
    _P.LINGERING: _FINISH,
}
BEFORE_GRANT = (_P.WAITING, _P.FREEING, _P.CHECKING)


def bytes_taken(request: Lend, gpu: GPU) -> float:
    """What a loan takes of this GPU. One that admits a single process cannot be divided."""
    whole = request.need_bytes is None or gpu.exclusive
    return math.inf if whole else (request.need_bytes or 0) + _BORROWERS_CONTEXT_BYTES


@dataclass(frozen=True)
class Loan:
    id: int  # in the order of arrival
    request: Lend
    pid: int | None  # None: there is no process to follow
    phase: LoanPhase = LoanPhase.WAITING
    deadline: float = math.inf  # of its wait; after its turn, of the next job's wait for its start
    uuids: tuple[str, ...] = ()
    awaited: frozenset[str] = frozenset()  # the GPUs that stay held until its work comes
    vacated: frozenset[str] = frozenset()  # those to which it has come
    is_returned: bool = False  # by its runner, so the job itself is over
    leftovers: str = ""  # the processes that it lingers for, once the follower has looked

    @property
    def may_linger(self) -> bool:
        return self.pid is not None and self.request.kind in (LoanKind.JOB, LoanKind.SHELL)

    @property
    def is_job_with_runner(self) -> bool:
        return self.request.kind is LoanKind.JOB and self.phase is not LoanPhase.LINGERING

    def awaits_work_on(self, gpu: GPU) -> bool:
        return gpu.uuid in self.awaited - self.vacated

    @property
    def borrower(self) -> str:
        if (command := self.request.command) is None:
            return "a block of its program"
        if self.request.kind is LoanKind.JOB:  # everybody can read this
            command = program_of(command)
        if self.leftovers:
            return f"{self.leftovers}, left running by {printable(command, 40)}"
        return printable(command, 80)

    @property
    def reason(self) -> str:
        part = f"{format_bytes(self.request.need_bytes)} " if self.request.need_bytes else ""
        return f"{part}lent to {self.borrower}"

    @property
    def status(self) -> LoanStatus:
        request = self.request
        return LoanStatus(
            id=self.id,
            kind=request.kind,
            phase=self.phase,
            pid=self.pid,
            command=request.command and printable(request.command, 200),
            uuids=self.uuids,
            need_bytes=request.need_bytes,
        )


def can_await_work(request: Lend, report: Report) -> bool:
    """Where the work's arrival could not be seen, the memory is freed first."""
    is_blind = report.why_blind or report.gpu.exclusive or report.gpu.simulated
    return not (request.need_bytes or request.at_once or is_blind)


def awaits_work(gpu: GPU, loans: Sequence[Loan]) -> bool:
    return any(loan.awaits_work_on(gpu) for loan in loans)


def size_bytes(report: Report, settings: HoldSettings) -> int:
    """What the hold's size comes to on this GPU."""
    size, total = settings.vram_to_keep, report.gpu.total_bytes
    return (report.all_bytes or total) if size.kind == "all" else size.on(total, total)


def promised_bytes(report: Report, loans: Sequence[Loan], settings: HoldSettings) -> int:
    """What nobody else may count on: the hold's size, or more if it has lent more."""
    return max(size_bytes(report, settings), _needed_bytes(report.gpu, loans))


def terms_for(
    report: Report, loans: Sequence[Loan], settings: HoldSettings, ending: bool
) -> LoanTerms | None:
    """What a GPU's controller is to do for the loans that cover it. A job's terms come first.

    A hold that is `ending` keeps nothing beside its last jobs.
    """
    gpu = report.gpu
    if not (covering := _covering(gpu, loans)):
        return None
    loan = max(covering, key=lambda each: each.request.waits_its_turn)
    requests, target, reason = [each.request for each in covering], loan.request.target, loan.reason
    lent = _lent_bytes(gpu, [each for each in covering if not each.awaits_work_on(gpu)])
    if loan.awaits_work_on(gpu):
        target, reason = target or settings.target_utilization, f"kept for {loan.borrower}"
        # A process is listed only once it has a context, so there must be room for that.
        if size_bytes(report, settings) + 2 * _BORROWERS_CONTEXT_BYTES > gpu.total_bytes:
            lent += _BORROWERS_CONTEXT_BYTES
    elif ending:
        lent = math.inf
    return LoanTerms(
        reason + (f", and {len(covering) - 1} more" if covering[1:] else ""),
        lent_bytes=lent,
        target=target,
        vacate=gpu.uuid in loan.vacated and report.closes_context and not target,
        alone=gpu.exclusive and loan.request.kind is not LoanKind.BLOCK,
        ids=frozenset(each.id for each in covering),
        for_shell=all(each.kind is LoanKind.SHELL for each in requests),
        open_ended=all(each.open_ended for each in requests),
        gated=loan.awaits_work_on(gpu) and loan.is_job_with_runner,
        borrowers=frozenset(each.pid for each in covering if each.request.need_bytes),
        programs=frozenset(
            each.pid for each in covering if each.pid and each.request.kind is LoanKind.BORROW
        ),
    )


def _covering(gpu: GPU, loans: Sequence[Loan]) -> list[Loan]:
    return [loan for loan in loans if gpu.uuid in loan.uuids]


def _lent_bytes(gpu: GPU, loans: Sequence[Loan]) -> float:
    return sum(bytes_taken(loan.request, gpu) for loan in _covering(gpu, loans))


def _needed_bytes(gpu: GPU, loans: Sequence[Loan]) -> int:
    needs = filter(None, (loan.request.need_bytes for loan in _covering(gpu, loans)))
    return sum(need + _BORROWERS_CONTEXT_BYTES for need in needs)


def choose_gpus(
    asking: Loan, reports: Mapping[str, Report], loans: Sequence[Loan], settings: HoldSettings
) -> tuple[str, ...]:
    """The GPUs that a loan could have now, beside these others.

    Raises `NeverFitsError` if waiting cannot help, and otherwise `NotObtainedError`.
    """
    name, request = str(settings.name), asking.request
    if strange := [uuid for uuid in request.uuids if uuid not in reports]:
        raise NeverFitsError(f"{name} does not hold {strange[0]}")
    asked = [reports[uuid] for uuid in request.uuids or reports]
    sound = [each for each in asked if not each.status.state.ended]
    count = request.count or len(asked if request.waits_its_turn else sound)
    if len(sound) < count:
        lost = f", having lost {len(asked) - len(sound)}" if len(sound) < len(asked) else ""
        raise NeverFitsError(
            f"the job needs {plural(count, 'GPU')}, and {name} has {len(sound)} for it{lost}; "
            "ask for fewer"
        )
    need = request.need_bytes or 0
    if len(large := [each for each in sound if _largest_need(each, settings) >= need]) < count:
        most = format_bytes(min(_largest_need(each, settings) for each in sound))
        has = (
            f"{name} shares its GPUs, and has {most}" if settings.share else f"the card has {most}"
        )
        raise NeverFitsError(f"a need of {format_bytes(need)} can never fit: {has}")
    if not (request.waits_its_turn or need):
        return tuple(each.gpu.uuid for each in large)
    if len(free := [each for each in large if _fits(request, each, loans, settings)]) < count:
        raise NotObtainedError(_why_not(name, [each for each in large if each not in free], loans))
    if not request.waits_its_turn:
        return tuple(each.gpu.uuid for each in free)
    obstacles = {
        each.gpu: None if settings.share else _process_in_the_way(each, asking, loans)
        for each in free
    }
    if len(clear := [gpu for gpu, process in obstacles.items() if not process]) < count:
        process = next(filter(None, obstacles.values()))
        raise NotObtainedError(f"{process} is on a GPU of {name}")
    if request.count:  # jobs on one card share its compute too, so they spread out first
        clear.sort(key=lambda gpu: _lent_bytes(gpu, _jobs(loans)))
    return tuple(gpu.uuid for gpu in clear[:count])


def _jobs(loans: Sequence[Loan]) -> list[Loan]:
    """Those that keep jobs off."""
    return [loan for loan in loans if loan.request.kind is not LoanKind.SHELL]


def _largest_need(report: Report, settings: HoldSettings) -> int:
    """The claim covers the whole card, however little is reserved, unless others share it."""
    return size_bytes(report, settings) if settings.share else report.gpu.total_bytes


def spare_bytes(report: Report, loans: Sequence[Loan], settings: HoldSettings) -> int | None:
    """The most that other holds may have promised beside these needs.

    `None` if the needs lie within the hold's own size, which the others have left to it.
    """
    needed = _needed_bytes(report.gpu, loans)
    if needed <= size_bytes(report, settings) + _BORROWERS_CONTEXT_BYTES:
        return None
    return max(0, report.gpu.total_bytes - (report.context_bytes or 0) - needed)


def _fits(request: Lend, report: Report, loans: Sequence[Loan], settings: HoldSettings) -> bool:
    gpu = report.gpu
    # Work without a need is promised nothing, and a shell's does not keep jobs off.
    rivals = [
        loan
        for loan in _covering(gpu, loans)
        if (request.need_bytes and loan.request.need_bytes)
        or (request.waits_its_turn and loan.request.kind is not LoanKind.SHELL)
    ]
    room = _largest_need(report, settings) - (0 if settings.share else report.context_bytes or 0)
    if rivals and _lent_bytes(gpu, rivals) + bytes_taken(request, gpu) > room:
        return False
    spare = spare_bytes(report, [*rivals, Loan(0, request, None, uuids=(gpu.uuid,))], settings)
    return spare is None or request.promised_elsewhere.get(gpu.uuid, 0) <= spare


def _why_not(name: str, full: Sequence[Report], loans: Sequence[Loan]) -> str:
    in_the_way = [loan for loan in loans if any(each.gpu.uuid in loan.uuids for each in full)]
    if in_the_way := _jobs(in_the_way) or in_the_way:
        borrowers = f"{len(in_the_way)} jobs" if in_the_way[1:] else in_the_way[0].borrower
        return f"{name} is already lent to {borrowers}"
    return f"the memory beyond {name}'s own size is promised to another hold on its GPU"


def _process_in_the_way(report: Report, loan: Loan, loans: Sequence[Loan]) -> str | None:
    """Who is in a job's way.

    The owner's own programs are if they have its need, or else if the choice of GPUs is left to us.
    """
    if report.status.held_bytes:
        return None
    # A notebook keeps its context between two loans, and is not in its own way.
    programs = [pid for pid in report.yielded_to if pid != loan.pid]
    in_the_way = bool(loan.request.count)
    if need := loan.request.need_bytes:
        used = sum(size for pid, size in report.yielded_bytes if pid in programs)
        in_the_way = used + _needed_bytes(report.gpu, loans) + need > report.gpu.total_bytes
    own = f"pid {programs[0] or '?'}" if programs and in_the_way else None
    return report.other_users_process or own
