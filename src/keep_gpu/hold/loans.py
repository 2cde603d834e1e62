"""A loan's phases, what moves it between them, and which GPUs it may have. Pure.

    kind     waits its turn   keeps jobs off   lasts until
    job      yes              yes              its last process has gone
    borrow   yes              yes              it is returned, or its program has gone
    block    no               yes              it is returned
    shell    no               no               its last process has gone

A trigger that a phase does not list is news that has come too late, and changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from keep_gpu.control.controller import Report
from keep_gpu.control.policy import LoanTerms
from keep_gpu.devices.base import GPU
from keep_gpu.errors import NeverFitsError, NotObtainedError
from keep_gpu.status import LoanKind, LoanPhase, LoanStatus
from keep_gpu.system import marks
from keep_gpu.system.text import plural, printable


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


@dataclass(frozen=True, kw_only=True)
class LoanRequest:
    kind: LoanKind
    command: str | None = None
    pid: int | None = None  # None: the hold's own process, which need not be followed
    mark: str = field(default_factory=marks.new_mark)  # with the pid, it names the request
    target: float = 0  # utilization to keep up meanwhile
    uuids: tuple[str, ...] = ()  # the GPUs to choose from; none: all of the hold's
    count: int | None = None  # None: all of those
    spooled: bool = False  # it is counted in the hold's backlog

    @property
    def waits_its_turn(self) -> bool:
        return self.kind in (LoanKind.JOB, LoanKind.BORROW)

    @property
    def may_linger(self) -> bool:
        return self.pid is not None and self.kind in (LoanKind.JOB, LoanKind.SHELL)


@dataclass(frozen=True)
class Loan:
    id: int  # in the order of arrival
    request: LoanRequest
    phase: LoanPhase = LoanPhase.WAITING
    deadline: float = math.inf  # of its wait; after its turn, of the next job's wait for its start
    uuids: tuple[str, ...] = ()
    vacated: frozenset[str] = frozenset()  # the GPUs on which our context may close
    leftovers: str = ""  # the processes that it lingers for, once the follower has looked

    @property
    def reason(self) -> str:
        if (command := self.request.command) is None:
            return "released for a block of its program"
        if self.leftovers:
            return f"kept for {self.leftovers}, left running by {printable(command, 40)}"
        return f"handed to {printable(command, 80)}"

    @property
    def status(self) -> LoanStatus:
        request = self.request
        return LoanStatus(
            id=self.id,
            kind=request.kind,
            phase=self.phase,
            pid=request.pid,
            command=request.command and printable(request.command, 200),
            uuids=self.uuids,
        )


def terms_for(gpu: GPU, loans: Sequence[Loan]) -> LoanTerms | None:
    """What a GPU's controller is to do for the loans that cover it. A job's terms come first."""
    covering = [loan for loan in loans if gpu.uuid in loan.uuids]
    if not covering:
        return None
    loan = max(covering, key=lambda each: each.request.waits_its_turn)
    vacate = gpu.uuid in loan.vacated
    return LoanTerms(
        loan.reason,
        target=0 if vacate else loan.request.target,
        vacate=vacate,
        alone=gpu.exclusive and loan.request.kind is not LoanKind.BLOCK,
        ids=frozenset(each.id for each in covering),
        for_shell=all(each.request.kind is LoanKind.SHELL for each in covering),
    )


def choose_gpus(
    request: LoanRequest,
    reports: Mapping[str, Report],
    loans: Sequence[Loan],
    name: str,
    share: bool,
) -> tuple[str, ...]:
    """The GPUs that a request could have now, beside these loans of the hold `name`.

    Raises `NeverFitsError` if waiting cannot help, and otherwise `NotObtainedError`.
    """
    if strange := [uuid for uuid in request.uuids if uuid not in reports]:
        raise NeverFitsError(f"{name} does not hold {strange[0]}")
    asked = request.uuids or tuple(reports)
    sound = [uuid for uuid in asked if not reports[uuid].status.state.ended]
    if not request.waits_its_turn:
        return tuple(sound)
    if len(sound) < (need := request.count or len(asked)):
        lost = f", having lost {len(asked) - len(sound)}" if len(sound) < len(asked) else ""
        raise NeverFitsError(
            f"the job needs {plural(need, 'GPU')}, and {name} has {len(sound)} for it{lost}; "
            "ask for fewer"
        )
    in_the_way = [
        loan
        for loan in loans
        if loan.request.kind is not LoanKind.SHELL and {*loan.uuids} & {*sound}
    ]
    free = [uuid for uuid in sound if not any(uuid in loan.uuids for loan in in_the_way)]
    if len(free) < need:
        reasons = "; ".join(loan.reason for loan in in_the_way[:2])
        raise NotObtainedError(f"{name} is already lent: {reasons}")
    obstacles = {
        uuid: None if share else _process_in_the_way(reports[uuid], request) for uuid in free
    }
    if len(clear := [uuid for uuid in free if not obstacles[uuid]]) < need:
        process = next(filter(None, obstacles.values()))
        raise NotObtainedError(f"{name} has yielded a GPU to {process}")
    return tuple(clear[:need])


def _process_in_the_way(report: Report, request: LoanRequest) -> str | None:
    """Who is in a job's way. The owner's own program is, if the choice of GPUs is left to us."""
    if report.status.held_bytes:
        return None
    # A notebook keeps its context between two loans, and is not in its own way.
    programs = [pid for pid in report.yielded_to if request.count and pid != request.pid]
    return report.other_users_process or next((f"pid {pid or '?'}" for pid in programs), None)
