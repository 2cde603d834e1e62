"""Put a hold's name on the machine, where `holds` finds it."""

import errno
import os

from keep_gpu.errors import SettingsError
from keep_gpu.machine.ipc import client
from keep_gpu.machine.ipc.server import Server

FOLDER = "hold/"


def new_name() -> str:
    return f"hold-{os.urandom(3).hex()}"


def name_in(socket: str) -> str:
    parts = socket.split("/")
    return parts[2] if len(parts) > 2 else "?"


def register(server: Server, name: str) -> None:
    """Raises `SettingsError` if the user has one of that name, and `OSError` without sockets."""
    socket = f"{FOLDER}{os.getuid()}/{name}"
    try:
        server.listen(socket)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        if any(
            peer is None or peer.uid == os.geteuid() for peer in client.peers([socket]).values()
        ):
            raise SettingsError(
                f"you already have a hold named {name!r}; choose another name, or end it with "
                f"`keep-gpu stop {name}`"
            ) from None
        server.listen(f"{socket}/{os.urandom(3).hex()}")  # another user has bound our name
