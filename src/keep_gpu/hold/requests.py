"""Answer other processes: anybody may look at a hold, and only its owner or root may steer it."""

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
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.settings import OPTIONS
from keep_gpu.status import Phase
from keep_gpu.system import processes
from keep_gpu.units import parse_duration

_STOP_SECONDS = 25


def respond(hold: Hold, peer: Peer, message: Message) -> Message | Callable[[], Message]:
    """For a `Server`: looks are answered at once, and orders on a thread of their own."""
    if message.get("op") == protocol.Status.op:
        return asdict(hold.snapshot())
    if message.get("op") == protocol.Wants.op:
        return asdict(protocol.Wanted(tuple(hold.wants)))
    if peer.uid not in (0, os.geteuid()):
        return asdict(Refusal.of(not_yours(hold.snapshot())))

    def obey() -> Message:
        try:
            return asdict(_obey(hold, peer, protocol.read_request(message)))
        except Exception as error:
            return asdict(Refusal.of(error))

    return obey


def _obey(hold: Hold, peer: Peer, request: Request) -> Any:
    match request:
        case protocol.Stop():
            return _stop(hold, peer)
        case protocol.Extend(seconds):
            if hold.command:
                raise SettingsError(
                    f"{hold.name} lasts as long as its job, and has no expiry to move"
                )
            hold.extend(parse_duration(seconds))
            return hold.snapshot()
        case protocol.Lend():
            return _lend(hold, peer, request)
        case protocol.Vacate(uuid):
            hold.lending.vacate(_loan_of(hold, peer), uuid)
        case protocol.Return():
            hold.lending.take_back(_loan_of(hold, peer))
    return protocol.Done()


def _stop(hold: Hold, peer: Peer) -> protocol.Stopped:
    hold.end(Ending(Cause.STOPPED, f"stopped by {processes.user_name(peer.uid)}"))
    # A job's own hold drains too, but its `run` hears of that and cancels the job.
    if hold.phase is Phase.DRAINING and not hold.command:
        return protocol.Stopped(after_job=True)
    try:
        hold.wait_until_ended(_STOP_SECONDS)
    except ReleaseTimeoutError:
        if hold.phase is Phase.DRAINING:
            raise KeepGPUError(f"{hold.name}'s job has had TERM, and is still ending") from None
        raise
    return protocol.Stopped(exiting=hold.dedicated)


def _lend(hold: Hold, peer: Peer, request: protocol.Lend) -> protocol.Lent:
    if hold.command:
        raise NotObtainedError(f"{hold.name} belongs to another job")
    runner = processes.find(peer.pid) if peer.pid else None
    if runner is None:
        raise SettingsError(f"{hold.name} cannot see this process, so cannot lend to it")
    target = OPTIONS["target_utilization"].parse(request.target)
    loan = hold.lending.lend(LoanRequest(request.command, target, Borrower(runner, request.mark)))
    return protocol.Lent(hold.lending.describe(loan))


def _loan_of(hold: Hold, peer: Peer) -> Loan:
    if loan := hold.lending.loans.of(peer.pid):
        return loan
    raise SettingsError(f"{hold.name} is not lent to this process")
