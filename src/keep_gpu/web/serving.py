"""Serve the page: its listener, its connections, and the checks that every request gets.

Uvicorn's own server accepts without limit, and waits for a first request for ever.
"""

import asyncio
import base64
import errno
import hashlib
import ipaddress
import logging
import os
import resource
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.gpus.amd.rocm_masks import MASKS
from keep_gpu.gpus.detect import find_backend
from keep_gpu.ledger.recorder import LedgerRecorder, ledger_to_write
from keep_gpu.system import signals
from keep_gpu.system.notify import Systemd
from keep_gpu.system.text import first_line
from keep_gpu.system.threads import in_thread
from keep_gpu.web.actions import Actions
from keep_gpu.web.serve_settings import Address, ServeSettings
from keep_gpu.web.views import Live, Views, explain, refusal

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.5

_PAGE = Path(__file__).with_name("page")

_MOST_CONNECTIONS = 500
_REQUEST_SECONDS = 5  # from a connection's start or last reply until it has asked in full
_UNREAD_MILLISECONDS = 60_000  # after which the kernel drops a client that takes nothing
_RETRY_SECONDS = 0.1


def serve(settings: ServeSettings, announce: Callable[[Address, Path], None]) -> None:
    """Runs until a signal, and then raises `signals.Interrupted`."""
    systemd = Systemd()
    # The page and the ledger are about the whole machine. A mask still bounds what may be held.
    masks = {name: os.environ.pop(name) for name in MASKS if name in os.environ}
    backend = find_backend(settings.simulate)
    settings = replace(settings, ledger=ledger_to_write(settings.ledger, backend.gpus()))
    listener = _listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    loopback = ipaddress.ip_address(host).is_loopback
    token = None if settings.read_only or not loopback else secrets.token_urlsafe(24)
    if not loopback:
        log.warning(
            "anybody who can reach port %d sees the page; it is read-only, as it is not encrypted",
            port,
        )
    with signals.deferred(), closing(LedgerRecorder(backend, settings.ledger)) as recorder:
        live = Live(recorder.latest)
        app = _app(
            settings, live, Actions(token, settings.simulate, backend, masks, live), loopback
        )
        http = in_thread(lambda: asyncio.run(answer(listener, app)))
        announce(Address(settings.host, port, token), settings.ledger)
        systemd.tell("READY=1", "WATCHDOG=1")
        due, failing = time.monotonic(), False
        while not http.done():
            due = max(due + SAMPLE_SECONDS, time.monotonic())
            signals.pause(due - time.monotonic())
            try:
                live.publish(recorder.sample())
                systemd.tell("WATCHDOG=1")
            except Exception as error:  # if it lasts, /health and systemd's watchdog notice
                if not failing:
                    log.warning("cannot read the machine, and will retry: %s", first_line(error))
                failing = True
            else:
                if failing:
                    log.info("the machine is being read again")
                failing = False
    raise KeepGPUError(f"the web server has failed: {http.exception()!r}") from http.exception()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        problem = f"cannot listen on {host} port {port}"
        if error.errno == errno.EADDRINUSE:
            raise UnavailableError(
                f"{problem}: it is in use, perhaps by another `keep-gpu serve`; give a --port"
            ) from None
        problem += f": {str(error.strerror).partition(' (while')[0]}"
        # At boot an address, or a name's resolver (whose codes are negative), may be yet to come.
        if error.errno == errno.EADDRNOTAVAIL or (error.errno or 0) < 0:
            raise UnavailableError(f"{problem}; --host must be this machine's, and up") from None
        kind = NotPermittedError if error.errno == errno.EACCES else SettingsError
        raise kind(problem) from None


def _app(settings: ServeSettings, live: Live, actions: Actions, loopback: bool) -> ASGIApp:
    routes = [
        *Views(live, settings.ledger).routes(),
        *actions.routes(),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    handlers = {KeepGPUError: explain, HTTPException: explain}
    app = Starlette(routes=routes, exception_handlers=handlers)
    return Guard(app, settings, loopback, (_PAGE / "index.html").read_bytes())


# Keep other web sites away from the server, and the page away from them. Any site that a user
# visits can make their browser call loopback, directly or by pointing a name of its own there. The
# first shows in Origin, and the second in Host.

_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Guard:
    def __init__(self, app: ASGIApp, settings: ServeSettings, loopback: bool, page: bytes) -> None:
        """Unless `loopback`, our hostname and any IP are allowed as Host too."""
        self._app, self._loopback, self._allowed = app, loopback, settings.allowed_hosts
        self._names = {"localhost", settings.host, *self._allowed}
        if not loopback:
            self._names.add(socket.gethostname().lower())
        self._headers = [(b"content-security-policy", _policy_for(page)), *_HEADERS]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                date = b"date", formatdate(usegmt=True).encode()
                message["headers"] = [*message["headers"], *self._headers, date]
            await send(message)

        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", ""), headers.get("origin")
        # Browsers send Origin for the page's own modules too, and those hold no secret.
        is_module = scope["method"] == "GET" and scope["path"].endswith(".js")
        if not self._is_our_host(host):
            app = refusal(400, f"this server is not known as {host!r}; see its --allow-host")
        elif origin is not None and not is_module and not self._is_our_site(origin, host):
            advice = "if that is this server's proxy, give its name to --allow-host"
            app = refusal(403, f"requests from the site {origin!r} are refused; {advice}")
        await app(scope, receive, send_with_headers)

    def _is_our_host(self, host: str) -> bool:
        name = _name_in(f"//{host}")
        if name in self._names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return False

    def _is_our_site(self, origin: str, host: str) -> bool:
        """A proxy may rewrite Host or drop its port, so an allowed name need not match it."""
        name = _name_in(origin)
        if host.lower().startswith(f"{name}:") or name not in self._allowed:
            return origin in (f"http://{host}", f"https://{host}")
        return True


def _name_in(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""


def _policy_for(page: bytes) -> bytes:
    """Allow the page's one inline script, and no other."""
    script = page.partition(b"<script>")[2].partition(b"</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    return f"{_POLICY}; script-src 'self' 'sha256-{digest}'".encode()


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
