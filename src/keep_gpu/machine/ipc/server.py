"""Answer on a hold's sockets from one thread that no client can stall."""

import os
import resource
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from keep_gpu.machine.ipc import protocol, sockets
from keep_gpu.machine.ipc.protocol import Message
from keep_gpu.machine.ipc.sockets import Peer

# Gives a reply, or slow work that produces one and gets a thread of its own.
Respond = Callable[[Peer, Message], Message | Callable[[], Message]]

_MOST_CLIENTS = 64
_CLIENT_SECONDS = 5.0


class _Client(NamedTuple):
    peer: Peer
    since: float
    buffer: bytearray


class Server:
    def __init__(self, respond: Respond) -> None:
        self._respond = respond
        self._selector = selectors.DefaultSelector()
        self._listeners: dict[str, socket.socket] = {}
        self._clients: dict[socket.socket, _Client] = {}  # oldest first
        # Their descriptors count against the host program's limit, which may be low.
        self._places = min(_MOST_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()  # a listener must not be closed in the midst of an accept
        self._closing, self._close = os.pipe()
        self._selector.register(self._closing, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="keep-gpu-socket", daemon=True)
        self._thread.start()

    def listen(self, name: str) -> None:
        """Raises `OSError`, with `EADDRINUSE` if the name is taken."""
        with self._lock:
            self._listeners[name] = listener = sockets.listen(name)
            self._selector.register(listener, selectors.EVENT_READ, name)

    def drop(self, name: str) -> None:
        with self._lock:
            if listener := self._listeners.pop(name, None):
                self._selector.unregister(listener)
                listener.close()

    def descriptors(self, folder: str) -> list[int]:
        """Whoever inherits these keeps those names taken."""
        with self._lock:
            return [
                each.fileno() for name, each in self._listeners.items() if name.startswith(folder)
            ]

    def drop_all(self) -> None:
        for name in list(self._listeners):
            self.drop(name)

    def close(self) -> None:
        """Stop listening, and give replies that are under way a moment to leave."""
        self.drop_all()
        os.write(self._close, b"x")
        self._thread.join()
        for worker in self._workers:
            worker.join(1)
        for client in self._clients:
            client.close()
        self._selector.close()
        os.close(self._closing)
        os.close(self._close)

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select(_CLIENT_SECONDS if self._clients else None):
                if key.fd == self._closing:
                    return
                if key.data is not None:
                    self._accept(key.data)
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._clients:
                    self._hear(key.fileobj)
            self._make_room()

    def _make_room(self) -> None:
        """Drop those who take too long, then the oldest of the user who has the most places."""
        overdue = time.monotonic() - _CLIENT_SECONDS
        for connection in [
            each for each, client in self._clients.items() if client.since < overdue
        ]:
            self._forget(connection).close()
        while len(self._clients) > self._places:
            [(uid, _)] = Counter(each.peer.uid for each in self._clients.values()).most_common(1)
            oldest = next(each for each, client in self._clients.items() if client.peer.uid == uid)
            self._forget(oldest).close()

    def _accept(self, name: str) -> None:
        try:
            with self._lock:
                client = sockets.unshared(self._listeners[name].accept()[0])
        except (KeyError, BlockingIOError):
            return
        except OSError:
            time.sleep(0.1)  # out of descriptors: the listener stays readable, so do not spin
            return
        self._clients[client] = _Client(sockets.peer_of(client), time.monotonic(), bytearray())
        self._selector.register(client, selectors.EVENT_READ)

    def _forget(self, client: socket.socket) -> socket.socket:
        self._selector.unregister(client)
        del self._clients[client]
        return client

    def _hear(self, client: socket.socket) -> None:
        try:
            request = protocol.receive(client, self._clients[client].buffer)
            if request is None:
                return
            reply = self._respond(self._clients[client].peer, request)
        except Exception:  # whatever one client does, the others must be served
            self._forget(client).close()
            return
        self._forget(client)
        if callable(reply):
            worker = threading.Thread(target=_reply, args=(client, reply), daemon=True)
            self._workers = [*filter(threading.Thread.is_alive, self._workers), worker]
            worker.start()
        else:
            _reply(client, lambda: reply)


def _reply(client: socket.socket, produce: Callable[[], Message]) -> None:
    with client, suppress(OSError):
        protocol.send(client, produce())
