"""Accept HTTP connections so that no client can keep others out, or use up our open files.

Uvicorn's own server accepts without limit, and waits for a first request for ever.
"""

import asyncio
import resource
import socket
import time

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

_MOST_CONNECTIONS = 500
_REQUEST_SECONDS = 5  # from a connection's start or last reply until it has asked in full
_UNREAD_MILLISECONDS = 60_000  # after which the kernel drops a client that takes nothing
_RETRY_SECONDS = 0.1


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _await_request(self) -> None:
        self.since = time.monotonic()
        self._timer = self.loop.call_later(_REQUEST_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.is_idle:
            self.transport.close()


async def answer(listener: socket.socket, app: ASGIApp) -> None:
    """Never returns."""
    # Each connection may also have a file of the page open, and the sampling needs its share.
    room = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        limit_concurrency=2 * _MOST_CONNECTIONS,  # a request's work can outlast its connection
    )
    loop, state = asyncio.get_running_loop(), ServerState()
    listener.setblocking(False)
    # Connections inherit both. Without the first, a body waits 40 ms for its header's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            if len(state.connections) >= room:
                _drop_one([each for each in state.connections if isinstance(each, _Connection)])
            await loop.connect_accepted_socket(lambda: _Connection(config, state, {}), client)
        except OSError:  # the client has gone, or the machine is out of files or memory for now
            await asyncio.sleep(_RETRY_SECONDS)


def _drop_one(connections: list[_Connection]) -> None:
    """The oldest of the idle or of the busy ones, whichever are more: neither ousts the other."""
    idle = [each for each in connections if each.is_idle]
    busy = [each for each in connections if not each.is_idle]
    min(idle if len(idle) >= len(busy) else busy, key=lambda each: each.since).transport.abort()
