"""Abstract Unix sockets: names that need no file, and vanish with the process that bound them.

Anybody can bind any name, so a name proves nothing. Only the kernel's peer credentials do.
"""

import os
import re
import socket
import struct
import weakref
import zlib
from typing import NamedTuple

_LISTENING = b"00010000"
_BACKLOG = 512  # few enough to get through in a moment, should somebody keep it full
_CREDENTIALS = struct.Struct("iII")

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_all() -> None:
    for inherited in list(_open):
        inherited.close()


# A forked worker would keep a dead hold listed, and its GPUs claimed.
os.register_at_fork(after_in_child=_close_all)


class Peer(NamedTuple):
    pid: int | None  # None: unknown, as in another pid namespace
    uid: int

    def may_be(self, other: "Peer") -> bool:
        return self.uid == other.uid and self.pid in (None, other.pid)


def _prefix() -> str:
    namespace = os.environ.get("KEEP_GPU_NAMESPACE") or "default"
    if not re.fullmatch(r"[\w.-]{1,20}", namespace, re.ASCII):  # an address has 107 bytes
        data = os.fsencode(namespace)
        namespace = f"#{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
    return f"keep-gpu/{namespace}/"


def _address(name: str) -> bytes:
    return os.fsencode(f"\0{_prefix()}{name}")


def unshared(new: socket.socket) -> socket.socket:
    """Make a socket non-blocking, and keep it from forked children."""
    new.setblocking(False)
    _open.add(new)
    return new


def listen(name: str) -> socket.socket:
    """Raises `OSError`, with `EADDRINUSE` if the name is taken."""
    listener = unshared(socket.socket(socket.AF_UNIX))
    try:
        listener.bind(_address(name))
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: str) -> socket.socket:
    """Never waits. Raises `BlockingIOError` if the listener has long stopped accepting."""
    connection = unshared(socket.socket(socket.AF_UNIX))
    try:
        connection.connect(_address(name))
    except OSError:
        connection.close()
        raise
    return connection


def peer_of(connection: socket.socket) -> Peer:
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(data)
    return Peer(pid or None, uid)


def listening(folder: str = "") -> dict[str, int]:
    """The names below `folder` that somebody listens on, each with its socket's inode."""
    try:
        with open("/proc/net/unix", "rb") as table:
            lines = table.read().split(b"\n")
    except (FileNotFoundError, PermissionError):
        return {}
    prefix = f"@{_prefix()}".encode()
    wanted = prefix + folder.encode()
    rows = (line.split(maxsplit=7) for line in lines if wanted in line)
    return {
        os.fsdecode(row[7].removeprefix(prefix)): int(row[6])
        for row in rows
        if len(row) == 8 and row[3] == _LISTENING and row[6].isdigit() and row[7].startswith(wanted)
    }
