"""Answer other processes: anybody may look at a hold, and only its owner or root may steer it."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keep_gpu.errors import KeepGPUError, NotObtainedError, ReleaseTimeoutError, SettingsError
from keep_gpu.hold import messages
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.hold.loans import LoanRequest
from keep_gpu.machine.holds import not_yours, other_version
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import Message, SocketRequest
from keep_gpu.machine.ipc.server import Respond
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.settings import OPTIONS
from keep_gpu.status import Cause, HoldStatus, LoanKind, Phase
from keep_gpu.system import processes
from keep_gpu.system.best_effort import in_thread
from keep_gpu.system.notify import Listener
from keep_gpu.system.text import first_line
from keep_gpu.units import parse_bytes, parse_duration, parse_size

STOP_SECONDS = 25

# The variables from `env` go wherever their user takes them, so there is no process to follow.
_STANDING_ROOM = LoanRequest(
    kind=LoanKind.SHELL, command="its owner's programs", mark="env", open_ended=True
)


def responder(
    describe: Callable[[], HoldStatus],
    obey: Callable[[Peer, SocketRequest], Any],
    wants: Callable[[], protocol.Wanted] = protocol.Wanted,
) -> Respond:
    """For a `Server`. None of the three may block: for slow work, `obey` returns a future."""

    def respond(peer: Peer, message: Message) -> Any:
        if message.get("op") == protocol.GetStatus.op:
            return describe()
        if message.get("op") == protocol.GetWanted.op:
            return wants()
        if peer.uid not in (0, os.geteuid()):
            raise not_yours(describe())
        if not protocol.is_ours(message):
            raise other_version(describe())
        return obey(peer, protocol.read_request(message))

    return respond


def responder_for(hold: Hold) -> Respond:
    return responder(hold.snapshot, functools.partial(_obey, hold), hold.wants)


def stop_ending(
    peer: Peer, request: protocol.Stop | protocol.StopWhenDone | protocol.StopIn
) -> Ending:
    who = f"stopped by {processes.user_name(peer.uid)}"
    by_name = not isinstance(request, protocol.Stop) or request.by_name
    return Ending(
        Cause.STOPPED, f"{who}: {request.reason}" if request.reason else who, by_name=by_name
    )


def not_for_a_job(name: str, request: SocketRequest) -> KeepGPUError:
    if isinstance(request, protocol.Extend):
        return SettingsError(f"{name} lasts as long as its job, and has no expiry to move")
    if isinstance(request, protocol.Resize):
        return SettingsError(f"{name} is a job, and only a hold can be resized")
    return NotObtainedError(f"{name} belongs to another job")


def _obey(hold: Hold, peer: Peer, request: SocketRequest) -> Any:
    match request:
        case protocol.Stop():
            return in_thread(lambda: _stop(hold, messages.End(stop_ending(peer, request))))
        case protocol.Requeue(uuids, at_ns):
            return hold.requeue(uuids, at_ns)
        case _ if hold.command:
            raise not_for_a_job(hold.name, request)
        case protocol.StopWhenDone():
            return in_thread(lambda: _stop(hold, messages.EndWhenDone(stop_ending(peer, request))))
        case protocol.StopIn(seconds):
            ending, by_admin = stop_ending(peer, request), peer.uid != os.geteuid()
            return hold.ask(messages.EndIn(parse_duration(seconds), ending, by_admin))
        case protocol.Backlog(count):
            return hold.ask(messages.SetBacklog(count))
        case protocol.GetListener():
            return Listener(hold.notify_command or "", os.readlink("/proc/self/cwd"))
        case protocol.Extend(seconds):
            return in_thread(lambda: _extend(hold, parse_duration(seconds)))
        case protocol.Resize():
            return in_thread(lambda: _resize(hold, request))
        case protocol.MakeRoom(None):
            return hold.ask(messages.GiveBack(None, _STANDING_ROOM.mark))
        case protocol.MakeRoom(need_bytes):
            room = replace(_STANDING_ROOM, need_bytes=parse_bytes(need_bytes))
            return hold.ask(messages.AskForLoan(room))
        case protocol.YieldToOwner():
            return hold.ask(messages.StartYielding(replaces=_STANDING_ROOM.mark))
        case _ if peer.pid is None:
            raise _out_of_sight(hold)
        case protocol.EndWithCaller():
            return in_thread(lambda: _end_with(hold, peer.pid or 0))
        case protocol.Lend():
            return hold.ask(messages.AskForLoan(_loan(peer, request), request.patience_seconds))
        case protocol.JobStarted(mark):
            return hold.ask(messages.JobHasStarted(peer.pid, mark))
        case protocol.Vacate(uuid):
            return hold.ask(messages.CloseContext(peer.pid, None, uuid))
        case protocol.Return(mark):
            return hold.ask(messages.GiveBack(peer.pid, mark))


def _stop(hold: Hold, call: messages.Call) -> protocol.Stopped:
    hold.ask(call).result()
    # A job's own hold drains too, but its `run` hears of that and cancels the job.
    if not hold.ending or (hold.phase is Phase.DRAINING and not hold.command):
        return protocol.Stopped(after_job=True)
    try:
        hold.wait_until_ended(STOP_SECONDS)
    except ReleaseTimeoutError:
        if hold.phase is Phase.DRAINING:
            raise KeepGPUError(f"{hold.name}'s job has had TERM, and is still ending") from None
        raise
    return protocol.Stopped(exiting=hold.dedicated)


def _extend(hold: Hold, seconds: float) -> HoldStatus:
    hold.extend(seconds)
    return hold.snapshot()


def _resize(hold: Hold, request: protocol.Resize) -> protocol.Resized:
    if not hold.dedicated:
        raise SettingsError(f"{hold.name} lives in a program, which has chosen its GPUs and size")
    count = request.count and OPTIONS["count"].parse(request.count)
    size = parse_size(request.vram) if request.vram else None
    call = messages.Resize(count or None, tuple(dict.fromkeys(request.uuids)), size, request.wait)
    try:
        hold.ask(call).result()
    except KeepGPUError as error:  # admission's advice is for a new hold
        raise type(error)(first_line(error)) from None
    return protocol.Resized(hold.has_given_masks)


def _end_with(hold: Hold, pid: int) -> None:
    if not (process := processes.find(pid)):
        raise _out_of_sight(hold)
    hold.end_with(process)


def _out_of_sight(hold: Hold) -> SettingsError:
    return SettingsError(f"{hold.name} cannot see this process, so cannot follow it")


def _loan(peer: Peer, request: protocol.Lend) -> LoanRequest:
    kind = LoanKind.BORROW if request.in_process else LoanKind.JOB
    return LoanRequest(
        kind=LoanKind.SHELL if request.for_shell else kind,
        command=request.command,
        pid=peer.pid,
        mark=request.mark,
        target=OPTIONS["target_utilization"].parse(request.target),
        spooled=request.spooled,
        need_bytes=request.need_bytes and parse_bytes(request.need_bytes),
        open_ended=request.open_ended,
        uuids=tuple(dict.fromkeys(request.uuids)),
        count=request.count and OPTIONS["count"].parse(request.count),
    )
