"""Put a hold's name on the machine, where `holds` finds it."""

import errno
import os

from keep_gpu.errors import SettingsError
from keep_gpu.machine.ipc import client, sockets
from keep_gpu.machine.ipc.server import Server

FOLDER = "hold/"


def new_name(kind: str = "hold") -> str:
    return f"{kind}-{os.urandom(3).hex()}"


def name_in(socket: str) -> str:
    parts = socket.split("/")
    return parts[2] if len(parts) > 2 else "?"


def presumed_peer(socket: str) -> sockets.Peer | None:
    """Whose it says it is. A hold that has long been stopped takes no connection to prove that."""
    uid = socket.removeprefix(FOLDER).partition("/")[0]
    return sockets.Peer(None, int(uid)) if uid.isdecimal() else None


def _socket_of(name: str) -> str:
    return f"{FOLDER}{os.getuid()}/{name}"


def sockets_of(name: str) -> list[str]:
    """The sockets on which this user's hold of this name could be. Anybody may have bound them."""
    socket = _socket_of(name)
    return [
        each
        for each in sockets.listening(socket)
        if each == socket or each.startswith(f"{socket}/")
    ]


def register(server: Server, name: str) -> None:
    """Raises `SettingsError` if the user has one of that name, and `OSError` without sockets."""
    socket = _socket_of(name)
    try:
        server.listen(socket)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        socket += f"/{os.urandom(3).hex()}"  # it may be another user who has bound our name
        server.listen(socket)
    # Bind first and look second, so that of two at once at least one sees the other.
    namesakes = client.peers(each for each in sockets_of(name) if each != socket)
    if any(peer and peer.uid == os.geteuid() for peer in namesakes.values()):
        server.drop(socket)
        raise SettingsError(
            f"you already have a hold or job named {name!r}; choose another name, or end it with "
            f"`keep-gpu stop {name}`"
        )
