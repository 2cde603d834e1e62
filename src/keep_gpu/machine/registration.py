"""Put a hold's name on the machine, where `directory` finds it."""

import errno
import os

from keep_gpu.errors import SettingsError
from keep_gpu.machine import client, sockets
from keep_gpu.machine.server import Server
from keep_gpu.storage import spool

FOLDER = "hold/"


def new_name(kind: str = "hold") -> str:
    """Jobs come by the ten thousand, and a name that is used again hides its earlier use."""
    return f"{kind}-{os.urandom(6 if kind == 'job' else 3).hex()}"


def name_on(socket: str) -> str:
    parts = socket.split("/")
    return parts[2] if len(parts) > 2 else "?"


def presumed_peer(socket: str) -> sockets.Peer | None:
    """Whose it says it is. A hold that has long been stopped takes no connection to prove that."""
    uid = socket.split("/")[1]
    return sockets.Peer(None, int(uid)) if uid.isdecimal() else None


def sockets_of(name: str, folder: str = FOLDER, uid: int | None = None) -> list[str]:
    """The sockets on which a user's hold of this name could be. Anybody may have bound them."""
    socket = f"{folder}{os.getuid() if uid is None else uid}/{name}"
    return [socket, *sockets.listening(f"{socket}/")]  # a listing may skip one, so do not ask it


def is_registered(name: str, folder: str = FOLDER, besides: str | None = None) -> bool:
    peers = client.peers(each for each in sockets_of(name, folder) if each != besides)
    return any(peer and peer.uid == os.geteuid() for peer in peers.values())


def register(server: Server, name: str, folder: str = FOLDER) -> None:
    """Raises `SettingsError` if the user has one of that name, and `OSError` without sockets."""
    socket = f"{folder}{os.getuid()}/{name}"
    try:
        server.listen(socket)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        socket += f"/{os.urandom(3).hex()}"  # it may be another user who has bound our name
        server.listen(socket)
    # Bind first and look second, so that of two at once at least one sees the other.
    if is_registered(name, folder, besides=socket):
        server.drop(socket)
        raise name_is_taken(name)


def check_not_in_spool(name: str) -> None:
    """A waiting job has no socket under its name, so `register` cannot see it."""
    if spool.waiting_named(name):
        raise name_is_taken(name)


def name_is_taken(name: str) -> SettingsError:
    return SettingsError(
        f"you already have a hold or job named {name!r}\n"
        f"Choose another name, or end it with: keep-gpu stop {name}"
    )
