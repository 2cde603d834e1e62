import signal
import subprocess

import pytest

from keep_gpu import NotObtainedError
from keep_gpu.devices.base import GPU
from keep_gpu.hold.loans import Borrower, LoanRequest, Loans
from keep_gpu.system import processes
from tests.support import until

GPUS = [GPU(index, f"GPU-{index}", "card", 1) for index in range(2)]


@pytest.fixture
def runners():
    started = [subprocess.Popen(["sleep", "170"]) for _ in range(3)]
    yield started
    for each in started:
        each.kill()
        each.wait()


def request_of(runner, count=None):
    borrower = Borrower(processes.find(runner.pid), f"mark of {runner.pid}")
    return LoanRequest(f"job {runner.pid}", 0, borrower, count=count)


def granted(loans, request, now=0):
    loans.drop_absent(now)
    loans.line_up(request.borrower.runner, until=now + 5)
    try:
        return loans.grant(request, GPUS)
    except NotObtainedError:
        return None


def test_a_gpu_is_lent_once_at_a_time(runners):
    loans, (first, second, third) = Loans("exp"), (request_of(each, 1) for each in runners)
    left, right = granted(loans, first), granted(loans, second)
    assert (left.gpus, right.gpus, granted(loans, third)) == ((GPUS[0],), (GPUS[1],), None)
    loans.end(right)
    assert granted(loans, third).gpus == (GPUS[1],)


def test_a_small_job_does_not_overtake_a_large_one(runners):
    loans = Loans("exp")
    requests = [request_of(runner, count) for runner, count in zip(runners, [1, 2, 1], strict=True)]
    assert [bool(granted(loans, each)) for each in requests] == [True, False, False]
    assert loans.waiting_pids == (runners[1].pid, runners[2].pid)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, "stops asking"])
def test_borrowers_are_served_in_order_unless_one_drops_out(runners, fate):
    loans, (first, second, third) = Loans("exp"), map(request_of, runners)
    loan = granted(loans, first)
    assert [granted(loans, each) for each in (second, third)] == [None, None]
    loans.end(loan)
    assert not granted(loans, third, now=4)
    if fate != "stops asking":
        runners[1].send_signal(fate)
    until(lambda: granted(loans, third, now=5 if fate == "stops asking" else 4))
