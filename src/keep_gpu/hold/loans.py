"""Who has borrowed which of a hold's GPUs, and who is next."""

from collections.abc import Sequence
from dataclasses import dataclass

from keep_gpu.control.policy import LoanTerms
from keep_gpu.devices.base import GPU
from keep_gpu.errors import NotObtainedError
from keep_gpu.system import marks, processes
from keep_gpu.system.detach import is_detached
from keep_gpu.system.processes import Process
from keep_gpu.system.text import plural, printable


class Borrower:
    """Another process's job, which we follow without being its parent."""

    def __init__(self, runner: Process, mark: str, in_process: bool = False) -> None:
        """`in_process`: the runner does the work itself, so its children are not the job."""
        self.runner, self.mark = runner, mark
        self.started = in_process  # by the runner's word, as is the next
        self.finished = False
        self.leftovers: list[Process] = []  # the job's processes that the runner no longer attends
        self._in_process = in_process
        self._members: list[Process] = []

    def is_present(self) -> bool:
        attended = not self.finished and self.runner.is_running()
        if self._in_process:
            return attended
        roots = [each for each in self._members if each.is_running() and not is_detached(each.pid)]
        if not attended and not roots:
            roots = [each for each in marks.find(self.mark) if not is_detached(each.pid)]
        pids = [each.pid for each in roots]
        if self.runner.is_running():
            pids.append(self.runner.pid)
        self._members = [
            each for each in {*processes.descendants(pids, is_detached), *roots} if not each.zombie
        ]
        self.leftovers = [] if attended else self._members
        return attended or bool(self._members)


@dataclass(frozen=True)
class LoanRequest:
    command: str | None = None  # None: for a block of the hold's own program
    target: float = 0
    borrower: Borrower | None = None  # None: this process, which returns the loan itself
    uuids: tuple[str, ...] = ()  # the GPUs to choose from; none: all of the hold's
    count: int | None = None  # None: all of those


@dataclass(frozen=True, eq=False)
class Loan:
    request: LoanRequest
    gpus: tuple[GPU, ...]

    @property
    def reason(self) -> str:
        command, borrower = self.request.command, self.request.borrower
        if command is None:
            return "released for a block of its program"
        if borrower and borrower.leftovers:
            left = processes.describe(borrower.leftovers)
            return f"kept for {left}, left running by {printable(command, 40)}"
        return f"handed to {printable(command, 80)}"

    def terms(self, gpu: GPU) -> LoanTerms:
        alone = gpu.exclusive and self.request.command is not None
        return LoanTerms(self.reason, self.request.target, alone=alone)


class Loans:
    """Only the books: it neither frees memory nor takes a lock. Borrowers are served in order."""

    def __init__(self, hold_name: str) -> None:
        self.current: tuple[Loan, ...] = ()
        self._hold_name = hold_name
        self._line: dict[Process, float] = {}  # until when each keeps its place

    @property
    def lent(self) -> set[GPU]:
        return {gpu for loan in self.current for gpu in loan.gpus}

    @property
    def waiting_pids(self) -> tuple[int, ...]:
        return tuple(runner.pid for runner in self._line.copy())

    def line_up(self, runner: Process, until: float) -> None:
        """Take a place, or keep it. A borrower that has not asked again by `until` is hung."""
        self._line[runner] = until

    def leave_line(self, runner: Process) -> None:
        self._line.pop(runner, None)

    def drop_absent(self, now: float) -> bool:
        """True if somebody has lost their place. Only the first's process is looked at."""
        waiting = len(self._line)
        self._line = {runner: until for runner, until in self._line.items() if until > now}
        for runner in list(self._line):
            if runner.is_running() and not runner.is_stopped():
                break
            self.leave_line(runner)
        return len(self._line) < waiting

    def ahead_of(self, runner: Process) -> int | None:
        """`None` if it is not in line."""
        return list(self._line).index(runner) if runner in self._line else None

    def grant(self, request: LoanRequest, gpus: Sequence[GPU]) -> Loan:
        """Lend from `gpus`. Raises `NotObtainedError` if too many are lent, or others are ahead."""
        free, need = [gpu for gpu in gpus if gpu not in self.lent], request.count or len(gpus)
        obstacles = []
        if len(free) < need:
            reasons = [loan.reason for loan in self.current if {*loan.gpus} & {*gpus}]
            obstacles.append(f"is already lent: {'; '.join(reasons[:2])}")
        if request.borrower and (ahead := self.ahead_of(request.borrower.runner)):
            obstacles.append(f"has {plural(ahead, 'request')} ahead")
        if obstacles:
            raise NotObtainedError(f"{self._hold_name} {', and '.join(obstacles)}")
        if request.borrower:
            self.leave_line(request.borrower.runner)
        loan = Loan(request, tuple(free[:need]))
        self.current += (loan,)
        return loan

    def end(self, loan: Loan) -> None:
        self.current = tuple(each for each in self.current if each is not loan)

    def of(self, pid: int | None, mark: str | None) -> Loan | None:
        """The first release's borrowers give no mark, and have one loan at most."""
        for loan in self.current:
            borrower = loan.request.borrower
            if borrower and borrower.runner.pid == pid and mark in (None, borrower.mark):
                return loan
        return None
