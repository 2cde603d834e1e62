"""Answer other processes: anybody may look at a hold, and only its owner or root may steer it."""

import functools
import os
from collections.abc import Callable
from typing import Any

from keep_gpu.errors import HoldEndedError, SettingsError
from keep_gpu.hold import messages
from keep_gpu.hold.hold import Hold
from keep_gpu.machine import protocol, requests
from keep_gpu.machine.handle import not_yours, other_version
from keep_gpu.machine.protocol import Message, Request
from keep_gpu.machine.server import Respond
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import HoldStatus, name_in
from keep_gpu.system import processes
from keep_gpu.system.notify import Listener
from keep_gpu.system.threads import in_thread


def responder(
    own_id: str,
    describe: Callable[[], HoldStatus],
    obey: Callable[[Peer, Request], Any],
    wants: Callable[[], protocol.Wanted] = protocol.Wanted,
) -> Respond:
    """For a `Server`. None of the three may block: for slow work, `obey` returns a future."""

    def respond(peer: Peer, message: Message) -> Any:
        if message.get("to") not in (None, own_id):
            raise HoldEndedError(f"{name_in(own_id)} has ended")  # and this one has its name now
        is_trusted = peer.uid in (0, os.geteuid())
        if message.get("op") == protocol.GetStatus.op:
            return describe() if is_trusted else describe().public()
        if message.get("op") == protocol.GetWanted.op:
            return wants()
        if not is_trusted:
            raise not_yours(describe())
        if not protocol.is_ours(message):
            raise other_version(describe())
        return obey(peer, requests.read_request(message))

    return respond


def responder_for(hold: Hold) -> Respond:
    return responder(hold.id, hold.snapshot, functools.partial(_obey, hold), hold.wants)


def _obey(hold: Hold, peer: Peer, request: Request) -> Any:
    pid = peer.pid
    match request:
        case protocol.Requeue(uuids, at_ns):
            return hold.requeue(uuids, at_ns)
        case _ if hold.job:
            return hold.job.obey(peer, request)
        case requests.GetListener():
            return _listener(hold.notify_command)
        case requests.Extend(seconds, limit):  # it reads the limits file, which may stall
            return in_thread(lambda: hold.extend(seconds, limit))
        case requests.Confirm():
            hold.confirm()
            return hold.snapshot()
        case requests.Lend(mark=requests.STANDING_ROOM) | requests.Return(requests.STANDING_ROOM):
            pid = None
        case requests.Lend() | requests.Lease() if pid is None:
            raise _out_of_sight(hold)
        case requests.Lease(mark):
            return in_thread(lambda: _lease(hold, peer.pid or 0, mark))
    user, by_admin = processes.user_name(peer.uid), peer.uid != os.geteuid()
    return hold.post(messages.Call(request, pid, user, by_admin))


def _lease(hold: Hold, pid: int, mark: str | None) -> None:
    if not (process := processes.find(pid)):
        raise _out_of_sight(hold)
    hold.lease_to(process, mark)


def _out_of_sight(hold: Hold) -> SettingsError:
    return SettingsError(f"{hold.name} cannot see this process, so cannot follow it")


def _listener(command: str | None) -> Listener:
    if not command:
        return Listener("")
    listener = Listener(command, os.readlink("/proc/self/cwd"), dict(os.environ))
    if len(repr(listener)) > protocol.MAX_BYTES:
        raise SettingsError(
            "the hold's environment is too large to pass on with its --notify to a job; "
            "start the hold with fewer variables"
        )
    return listener
