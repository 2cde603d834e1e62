"""Answer other processes: anybody may look at a hold, and only its owner or root may steer it."""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from keep_gpu.errors import KeepGPUError, NotObtainedError, ReleaseTimeoutError, SettingsError
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.lifecycle import Cause, Ending
from keep_gpu.hold.loans import Borrower, Loan, LoanRequest
from keep_gpu.machine.holds import not_yours
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import Message, Refusal, Request
from keep_gpu.machine.ipc.server import Respond
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.settings import OPTIONS
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system import processes
from keep_gpu.system.processes import Process
from keep_gpu.units import parse_duration

STOP_SECONDS = 25


def responder(
    describe: Callable[[], HoldStatus],
    obey: Callable[[Peer, Request], Any],
    wants: Callable[[], protocol.Wanted] = protocol.Wanted,
) -> Respond:
    """For a `Server`: looks are answered at once, and orders on a thread of their own."""

    def respond(peer: Peer, message: Message) -> Message | Callable[[], Message]:
        if message.get("op") == protocol.Status.op:
            return asdict(describe())
        if message.get("op") == protocol.Wants.op:
            return asdict(wants())
        if peer.uid not in (0, os.geteuid()):
            return asdict(Refusal.of(not_yours(describe())))
        return functools.partial(carry_out, peer, message)

    def carry_out(peer: Peer, message: Message) -> Message:
        try:
            return asdict(obey(peer, protocol.read_request(message)) or protocol.Done())
        except Exception as error:
            return asdict(Refusal.of(error))

    return respond


def responder_for(hold: Hold) -> Respond:
    return responder(hold.snapshot, functools.partial(_obey, hold), hold.acquisition.wants)


def stopped_by(peer: Peer, request: protocol.Stop) -> str:
    who = f"stopped by {processes.user_name(peer.uid)}"
    return f"{who}: {request.reason}" if request.reason else who


def not_for_a_job(name: str, request: Request) -> KeepGPUError:
    if isinstance(request, protocol.Extend):
        return SettingsError(f"{name} lasts as long as its job, and has no expiry to move")
    return NotObtainedError(f"{name} belongs to another job")


def _obey(hold: Hold, peer: Peer, request: Request) -> Any:
    match request:
        case protocol.Stop():
            return _stop(hold, stopped_by(peer, request))
        case protocol.Requeue(uuids, at_ns):
            if admission := hold.acquisition.admission:
                admission.requeue(uuids, at_ns)
        case _ if hold.command:
            raise not_for_a_job(hold.name, request)
        case protocol.Extend(seconds):
            hold.extend(parse_duration(seconds))
            return hold.snapshot()
        case protocol.YieldToOwner():
            hold.yield_to_owner()
        case protocol.EndWithCaller():
            hold.end_with(_process_of(hold, peer))
        case protocol.Lend():
            return _lend(hold, peer, request)
        case protocol.JobStarted(mark):
            hold.lending.job_started(_loan_of(hold, peer, mark))
        case protocol.Vacate(uuid):
            hold.lending.vacate(_loan_of(hold, peer, None), uuid)
        case protocol.Return(mark) if mark and not hold.lending.loans.of(peer.pid, mark):
            hold.lending.withdraw(_process_of(hold, peer))
        case protocol.Return(mark):
            hold.lending.take_back(_loan_of(hold, peer, mark))
    return None


def _stop(hold: Hold, reason: str) -> protocol.Stopped:
    hold.end(Ending(Cause.STOPPED, reason))
    # A job's own hold drains too, but its `run` hears of that and cancels the job.
    if hold.phase is Phase.DRAINING and not hold.command:
        return protocol.Stopped(after_job=True)
    try:
        hold.wait_until_ended(STOP_SECONDS)
    except ReleaseTimeoutError:
        if hold.phase is Phase.DRAINING:
            raise KeepGPUError(f"{hold.name}'s job has had TERM, and is still ending") from None
        raise
    return protocol.Stopped(exiting=hold.dedicated)


def _lend(hold: Hold, peer: Peer, request: protocol.Lend) -> protocol.Lent:
    wanted = LoanRequest(
        command=request.command,
        target=OPTIONS["target_utilization"].parse(request.target),
        borrower=Borrower(_process_of(hold, peer), request.mark, request.in_process),
        uuids=request.uuids,
        count=request.count and OPTIONS["count"].parse(request.count),
    )
    loan = hold.lending.lend(wanted, min(request.patience_seconds, protocol.LONGEST_PATIENCE))
    return protocol.Lent(hold.lending.describe(loan))


def _process_of(hold: Hold, peer: Peer) -> Process:
    if process := processes.find(peer.pid) if peer.pid else None:
        return process
    raise SettingsError(f"{hold.name} cannot see this process, so cannot follow it")


def _loan_of(hold: Hold, peer: Peer, mark: str | None) -> Loan:
    if loan := hold.lending.loans.of(peer.pid, mark):
        return loan
    raise SettingsError(f"{hold.name} is not lent to this process")
