"""Who has borrowed which of a hold's GPUs, and who is next."""

from collections.abc import Sequence
from dataclasses import dataclass

from keep_gpu.control.policy import LoanTerms
from keep_gpu.devices.base import GPU
from keep_gpu.errors import NotObtainedError
from keep_gpu.system import processes
from keep_gpu.system.processes import Process
from keep_gpu.system.text import plural, printable

JOB_MARK = "_KEEP_GPU_JOB"  # in a job's environment, to find it by if its `run` is killed

_IN_LINE_SECONDS = 5  # a borrower that has not asked for this long is hung


class Borrower:
    """Another process's job, which we follow without being its parent."""

    def __init__(self, runner: Process, mark: str) -> None:
        self.runner = runner  # the process that asked, and that starts the job
        self.finished = False  # by the runner's word
        self._mark = mark
        self._members: list[Process] = []

    def is_present(self) -> bool:
        runner_lives = self.runner.is_running()
        attended = runner_lives and not self.finished
        roots = [each for each in self._members if each.is_running()]
        if not attended and not roots:
            roots = processes.started_with(JOB_MARK, self._mark)
        pids = [each.pid for each in roots]
        if runner_lives:
            pids.append(self.runner.pid)
        self._members = [each for each in {*processes.descendants(pids), *roots} if not each.zombie]
        return attended or bool(self._members)


@dataclass(frozen=True)
class LoanRequest:
    command: str | None = None  # None: for a block of the hold's own program
    target: float = 0
    borrower: Borrower | None = None  # None: this process, which returns the loan itself


@dataclass(frozen=True, eq=False)
class Loan:
    request: LoanRequest
    gpus: tuple[GPU, ...]

    @property
    def reason(self) -> str:
        command = self.request.command
        return (
            f"handed to {printable(command, 80)}"
            if command
            else "released for a block of its program"
        )

    def terms(self, gpu: GPU) -> LoanTerms:
        # A job also gets the only context that a card in exclusive-process mode allows.
        close = gpu.exclusive and self.request.command is not None
        return LoanTerms(self.reason, self.request.target, close)


class Loans:
    """Only the books: it neither frees memory nor takes a lock."""

    def __init__(self, hold_name: str) -> None:
        self.current: tuple[Loan, ...] = ()
        self._hold_name = hold_name
        self._line: dict[Process, float] = {}  # when each last asked, in order of first asking

    @property
    def lent(self) -> set[GPU]:
        return {gpu for loan in self.current for gpu in loan.gpus}

    def grant(self, request: LoanRequest, gpus: Sequence[GPU], now: float) -> Loan:
        """Lend these GPUs. Raises `NotObtainedError` if any is lent, or others are ahead."""
        ahead = self._take_place(request.borrower, now) if request.borrower else 0
        obstacles = [
            f"is already lent: {loan.reason}" for loan in self.current if {*loan.gpus} & {*gpus}
        ]
        if ahead:
            obstacles.append(f"has {plural(ahead, 'request')} ahead")
        if obstacles:
            raise NotObtainedError(f"{self._hold_name} {', and '.join(obstacles)}")
        if request.borrower:
            del self._line[request.borrower.runner]
        loan = Loan(request, tuple(gpus))
        self.current += (loan,)
        return loan

    def _take_place(self, borrower: Borrower, now: float) -> int:
        """How many are ahead. Borrowers keep their places for as long as they keep asking."""
        self._line = {
            runner: asked_at
            for runner, asked_at in self._line.items()
            if now - asked_at < _IN_LINE_SECONDS and runner.is_running()
        }
        self._line[borrower.runner] = now
        return list(self._line).index(borrower.runner)

    def end(self, loan: Loan) -> None:
        self.current = tuple(each for each in self.current if each is not loan)

    def of(self, pid: int | None) -> Loan | None:
        for loan in self.current:
            if loan.request.borrower and loan.request.borrower.runner.pid == pid:
                return loan
        return None

    def abandoned(self) -> list[Loan]:
        """Those whose jobs have no process left."""
        return [
            loan
            for loan in self.current
            if loan.request.borrower and not loan.request.borrower.is_present()
        ]
