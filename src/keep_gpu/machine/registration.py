"""A hold's public face: its name on the machine, and its answers to requests."""

import errno
import functools
import logging
import os
from collections.abc import Callable
from typing import Protocol

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine import holds
from keep_gpu.machine.ipc import client
from keep_gpu.machine.ipc.protocol import Message
from keep_gpu.machine.ipc.server import Server
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import first_line

log = logging.getLogger(__name__)


class Served(Protocol):
    @property
    def name(self) -> str: ...

    def describe(self) -> Message: ...
    def wants(self) -> list[str]: ...
    def obey(self, peer: Peer, request: Message) -> Message: ...


def new_name() -> str:
    return f"hold-{os.urandom(3).hex()}"


def register(hold: Served) -> Server | None:
    """List the hold on this machine, or return `None` where there are no abstract sockets."""
    server = Server(functools.partial(_respond, hold))
    try:
        _take_name(server, hold.name)
    except OSError as error:
        server.close()
        log.warning("others will not see this hold, as it cannot open its socket: %s", error)
        return None
    except BaseException:
        server.close()
        raise
    return server


def _take_name(server: Server, name: str) -> None:
    socket = holds.socket_name(name)
    try:
        server.listen(socket)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        answer = client.ask([socket], {}, timeout=0).get(socket)
        if answer and (answer.peer is None or answer.peer.uid == os.geteuid()):
            raise SettingsError(
                f"you already have a hold named {name!r}; choose another name, or end it with "
                f"`keep-gpu stop {name}`"
            ) from None
        server.listen(f"{socket}/{os.urandom(3).hex()}")  # another user has bound our name


def _respond(hold: Served, peer: Peer, request: Message) -> Message | Callable[[], Message]:
    if request.get("op") == "status":
        return hold.describe()
    if request.get("op") == "wants":
        return {"wants": hold.wants()}
    if "op" not in request:
        return {}
    if peer.uid not in (0, os.geteuid()):
        return _refusal(NotPermittedError(holds.not_yours(hold.name, user_name(os.geteuid()))))

    def obey() -> Message:
        try:
            return hold.obey(peer, request)
        except Exception as error:
            return _refusal(error)

    return obey


def _refusal(error: Exception) -> Message:
    message = str(error) if isinstance(error, KeepGPUError) else f"bad request: {first_line(error)}"
    return {"error": message, "kind": type(error).__name__}
