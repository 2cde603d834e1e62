"""Follow borrowers' processes, which are not our children.

While a job's runner lives, a look reads one file, however large the job is. A read that fails
tells nothing, and is made again at the next look.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress

from keep_gpu.hold.loans import BEFORE_GRANT, Loan, LoanTrigger
from keep_gpu.hold.messages import Seen
from keep_gpu.status import LoanPhase
from keep_gpu.system import processes
from keep_gpu.system.leftovers import Leftovers
from keep_gpu.system.threads import Mailbox

# A job that ends in good order says so at once. Only a runner's death waits for a look.
LOOK_SECONDS = 0.25


class _Borrower:
    def __init__(self, pid: int, mark: str) -> None:
        self._pid, self._process, self._leftovers = pid, processes.find(pid), Leftovers(mark)

    def look(self, loan: Loan) -> Seen | None:
        """`None` if the book knows all that there is to know."""
        now = processes.find(self._pid)
        runner = now if now and now == self._process and not now.zombie else None
        if runner and loan.phase is LoanPhase.CHECKING:
            return Seen(loan.id, LoanTrigger.PAUSED if runner.stopped else LoanTrigger.AWAKE)
        if runner and loan.phase is not LoanPhase.LINGERING:
            return None
        may_linger = loan.may_linger and loan.phase not in BEFORE_GRANT
        left = self._leftovers.look(runner) if may_linger else ""
        if left and not (loan.is_returned and self._leftovers.are_dormant()):
            return None if left == loan.leftovers else Seen(loan.id, LoanTrigger.LEFT_RUNNING, left)
        return Seen(loan.id, LoanTrigger.GONE)


class Follower:
    def __init__(self, tell: Callable[[Seen], None]) -> None:
        self._tell = tell
        self._loans: tuple[Loan, ...] = ()
        self._wakeups: Mailbox[bool] = Mailbox(1)  # false: end

    def start(self) -> None:
        threading.Thread(target=self._run, name="keep-gpu-follower", daemon=True).start()

    def follow(self, loans: tuple[Loan, ...]) -> None:
        self._loans = loans
        self._wakeups.put(True)

    def close(self) -> None:
        self._wakeups.put(False)

    def _run(self) -> None:
        borrowers: dict[int, _Borrower] = {}
        while self._wakeups.get(LOOK_SECONDS if self._loans else math.inf) is not False:
            loans = self._loans
            borrowers = {loan.id: borrowers[loan.id] for loan in loans if loan.id in borrowers}
            for loan in loans:
                with suppress(OSError):
                    if loan.id not in borrowers:
                        borrowers[loan.id] = _Borrower(loan.pid or 0, loan.request.mark)
                    if seen := borrowers[loan.id].look(loan):
                        self._tell(seen)
