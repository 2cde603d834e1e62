import subprocess

import pytest

from keep_gpu import NotObtainedError
from keep_gpu.devices.base import GPU
from keep_gpu.hold.loans import Borrower, LoanRequest, Loans
from keep_gpu.system import processes

GPUS = [GPU(index, f"GPU-{index}", "card", 1) for index in range(2)]


@pytest.fixture
def runners():
    started = [subprocess.Popen(["sleep", "170"]) for _ in range(3)]
    yield started
    for each in started:
        each.kill()
        each.wait()


def request_of(runner):
    return LoanRequest(f"job {runner.pid}", 0, Borrower(processes.find(runner.pid), "no mark"))


def granted(loans, request, now=0, gpus=GPUS):
    try:
        return loans.grant(request, gpus, now)
    except NotObtainedError:
        return None


def test_a_gpu_is_lent_once_at_a_time(runners):
    loans, (first, second, third) = Loans("exp"), map(request_of, runners)
    left = granted(loans, first, gpus=GPUS[:1])
    assert granted(loans, second, gpus=GPUS[1:])
    assert not granted(loans, third, gpus=GPUS[:1])
    loans.end(left)
    assert loans.lent == {GPUS[1]}


@pytest.mark.parametrize(("fate", "now"), [("dies", 0), ("stops asking", 5)])
def test_borrowers_are_served_in_order_unless_one_drops_out(runners, fate, now):
    loans, (first, second, third) = Loans("exp"), map(request_of, runners)
    loan = granted(loans, first)
    assert [granted(loans, each) for each in (second, third)] == [None, None]
    loans.end(loan)
    assert not granted(loans, third)
    if fate == "dies":
        runners[1].kill()
        runners[1].wait()
    assert granted(loans, third, now)


def test_a_loan_is_abandoned_once_its_job_has_gone_and_a_blocks_never(runners):
    loans = Loans("exp")
    loan = granted(loans, request_of(runners[0]), gpus=GPUS[:1])
    granted(loans, LoanRequest(), gpus=GPUS[1:])
    assert (loans.abandoned(), loans.of(runners[0].pid)) == ([], loan)
    runners[0].kill()
    runners[0].wait()
    assert loans.abandoned() == [loan]
