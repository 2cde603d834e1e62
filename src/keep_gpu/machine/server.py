"""Answer on a hold's sockets from one thread that no client can stall."""

import os
import resource
import selectors
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from keep_gpu.machine import protocol, sockets
from keep_gpu.machine.protocol import Done, Message, Refusal
from keep_gpu.machine.sockets import Peer

# Gives the reply's record or a future of it, or raises the refusal. It must not block. A future
# costs no thread while it is unanswered, and is cancelled if its client hangs up.
Respond = Callable[[Peer, Message], Any]

_MOST_CLIENTS = 64
_CLIENT_SECONDS = 5.0
_CLOSE_SECONDS = 1


def _descriptor_limit() -> int:
    """The server's descriptors count against its host program's limit, which may be low."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def most_unanswered() -> int:
    """How many clients may be kept waiting for long, each with its descriptor."""
    return max(0, _descriptor_limit() // 2 - 12)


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
        self._places = min(_MOST_CLIENTS, _descriptor_limit() // 4)
        self._unanswered: dict[socket.socket, futures.Future[Any]] = {}
        self._answered: deque[socket.socket] = deque()
        self._lock = threading.Lock()  # a descriptor must not be closed while it is in use
        self._closed = False
        self._bell, self._ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._bell, selectors.EVENT_READ)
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
        futures.wait(list(self._unanswered.values()), _CLOSE_SECONDS)
        self._wake(closing=True)
        self._thread.join()
        for client, reply in self._unanswered.items():
            if reply.done():
                _send(client, reply)
        for client in (*self._clients, *self._unanswered):
            client.close()
        self._selector.close()
        os.close(self._bell)
        os.close(self._ring)

    def _wake(self, closing: bool = False) -> None:
        with self._lock, suppress(BlockingIOError):  # the bell has rung enough
            if not self._closed:
                self._closed = closing
                os.write(self._ring, b"x")

    def _serve(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select(_CLIENT_SECONDS if self._clients else None):
                client: Any = key.fileobj
                if key.fd == self._bell:
                    os.read(self._bell, 4096)
                elif key.data is not None:
                    self._accept(key.data)
                elif client in self._clients:
                    self._hear(client)
                else:  # it has hung up, or at least has no more to say
                    self._selector.unregister(client)
                    self._unanswered[client].cancel()
            while self._answered:
                client = self._answered.popleft()
                with suppress(KeyError):
                    self._selector.unregister(client)
                _send(client, self._unanswered.pop(client))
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
        except OSError:
            self._forget(client).close()
            return
        if request is None:
            return
        try:
            reply = self._respond(self._clients[client].peer, request)
        except Exception as error:  # whatever one client asks, the others must be served
            reply = Refusal.of(error)
        if isinstance(reply, futures.Future):
            del self._clients[client]
            self._unanswered[client] = reply
            reply.add_done_callback(lambda _: self._on_answered(client))
        else:
            _send(self._forget(client), reply)

    def _on_answered(self, client: socket.socket) -> None:
        self._answered.append(client)
        self._wake()


def _send(client: socket.socket, reply: Any) -> None:
    """Send a record, or the outcome of a future that is done, and close the connection."""
    with client, suppress(OSError, futures.CancelledError):
        if isinstance(reply, futures.Future):
            error = reply.exception()
            reply = Refusal.of(error) if error else reply.result()
        protocol.send(client, asdict(reply or Done()))
