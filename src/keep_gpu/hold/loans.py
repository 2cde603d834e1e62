"""A loan's phases, what moves it between them, and which GPUs it may have. Pure.

    kind     waits its turn   keeps jobs off   lasts until
    job      yes              yes              its last process has gone
    borrow   yes              yes              it is returned, or its program has gone
    block    no               yes              it is returned
    shell    no               no               its last process has gone

A loan with a need takes that much of each GPU, and room for a context. It keeps another job off
only if the two needs do not fit. An open-ended loan, of any kind, is also over once the hold ends.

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
from keep_gpu.system.text import plural, printable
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
    vacated: frozenset[str] = frozenset()  # the GPUs on which our context may close
    leftovers: str = ""  # the processes that it lingers for, once the follower has looked

    @property
    def may_linger(self) -> bool:
        return self.pid is not None and self.request.kind in (LoanKind.JOB, LoanKind.SHELL)

    @property
    def borrower(self) -> str:
        if (command := self.request.command) is None:
            return "a block of its program"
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


def terms_for(gpu: GPU, loans: Sequence[Loan], ending: bool) -> LoanTerms | None:
    """What a GPU's controller is to do for the loans that cover it. A job's terms come first.

    A hold that is `ending` keeps nothing beside its last jobs.
    """
    if not (covering := _covering(gpu, loans)):
        return None
    loan = max(covering, key=lambda each: each.request.waits_its_turn)
    requests, vacate = [each.request for each in covering], gpu.uuid in loan.vacated
    return LoanTerms(
        loan.reason + (f", and {len(covering) - 1} more" if covering[1:] else ""),
        lent_bytes=math.inf if ending else _lent_bytes(gpu, loans),
        target=0 if vacate else loan.request.target,
        vacate=vacate,
        alone=gpu.exclusive and loan.request.kind is not LoanKind.BLOCK,
        ids=frozenset(each.id for each in covering),
        for_shell=all(each.kind is LoanKind.SHELL for each in requests),
        open_ended=all(each.open_ended for each in requests),
        borrowers=frozenset(each.pid for each in covering if each.request.need_bytes),
    )


def _covering(gpu: GPU, loans: Sequence[Loan]) -> list[Loan]:
    return [loan for loan in loans if gpu.uuid in loan.uuids]


def _lent_bytes(gpu: GPU, loans: Sequence[Loan]) -> float:
    return sum(bytes_taken(loan.request, gpu) for loan in _covering(gpu, loans))


def choose_gpus(
    asking: Loan, reports: Mapping[str, Report], loans: Sequence[Loan], settings: HoldSettings
) -> tuple[str, ...]:
    """The GPUs that a loan could have now, beside these others.

    Raises `NeverFitsError` if waiting cannot help, and otherwise `NotObtainedError`.
    """
    name, request = settings.name, asking.request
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
    if len(large := [each for each in sound if each.gpu.total_bytes >= need]) < count:
        card = format_bytes(min(each.gpu.total_bytes for each in sound))
        raise NeverFitsError(f"a need of {format_bytes(need)} can never fit: the card has {card}")
    if not request.waits_its_turn:
        return tuple(each.gpu.uuid for each in large)
    if len(free := [each for each in large if _fits(request, each, loans, settings)]) < count:
        taken = {each.gpu.uuid for each in large if each not in free}
        in_the_way = [loan for loan in _jobs(loans) if taken & {*loan.uuids}]
        borrowers = f"{len(in_the_way)} jobs" if in_the_way[1:] else in_the_way[0].borrower
        raise NotObtainedError(f"{name} is already lent to {borrowers}")
    obstacles = {
        each.gpu: None if settings.share else _process_in_the_way(each, asking) for each in free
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


def _fits(request: Lend, report: Report, loans: Sequence[Loan], settings: HoldSettings) -> bool:
    gpu, jobs = report.gpu, _jobs(loans)
    if not _covering(gpu, jobs):
        return True
    # The claim covers the whole card, however little is reserved, unless others share it.
    room = gpu.total_bytes - (report.context_bytes or 0)
    if settings.share:
        room = settings.vram_to_keep.on(gpu.total_bytes, room)
    shells = [loan for loan in loans if loan not in jobs and loan.request.need_bytes]
    return _lent_bytes(gpu, jobs + shells) + bytes_taken(request, gpu) <= room


def _process_in_the_way(report: Report, loan: Loan) -> str | None:
    """Who is in a job's way. The owner's own program is, if the choice of GPUs is left to us."""
    if report.status.held_bytes:
        return None
    # A notebook keeps its context between two loans, and is not in its own way.
    programs = [pid for pid in report.yielded_to if loan.request.count and pid != loan.pid]
    return report.other_users_process or next((f"pid {pid or '?'}" for pid in programs), None)
