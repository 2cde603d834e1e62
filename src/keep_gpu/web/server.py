"""Be `serve`: this thread samples and waits for signals, and another one answers HTTP."""

import errno
import ipaddress
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from keep_gpu.devices.detect import find_backend
from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.ledger.recorder import LedgerRecorder
from keep_gpu.system import signals
from keep_gpu.system.systemd import Systemd
from keep_gpu.web.actions import Actions
from keep_gpu.web.guard import Guard
from keep_gpu.web.live import Live
from keep_gpu.web.replies import explain
from keep_gpu.web.settings import Address, ServeSettings
from keep_gpu.web.views import Views

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.5

_PAGE = Path(__file__).with_name("page")
_MOST_CONNECTIONS = 500  # viewers must leave the sampling some of the usual 1,024 open files


def serve(settings: ServeSettings, announce: Callable[[Address], None]) -> None:
    """Runs until a signal, and then raises `signals.Interrupted`."""
    systemd = Systemd()
    backend = find_backend(settings.simulate)
    listener = _listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    loopback = ipaddress.ip_address(host).is_loopback
    token = None if settings.read_only else secrets.token_urlsafe(24)
    if not loopback:
        log.warning("anybody who can reach port %d sees the page, and it is not encrypted", port)
    with signals.deferred(), closing(LedgerRecorder(backend, settings.ledger)) as recorder:
        live = Live(recorder.latest)
        http = _answer(listener, _app(settings, live, token, loopback))
        announce(Address(settings.host, port, token))
        due = time.monotonic()
        while http.is_alive():
            systemd.tell("READY=1", "WATCHDOG=1")
            due = max(due + SAMPLE_SECONDS, time.monotonic())
            signals.pause(due - time.monotonic())
            live.publish(recorder.sample())
    raise KeepGPUError("the web server has failed")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        problem = f"cannot listen on {host} port {port}"
        if error.errno == errno.EADDRINUSE:
            raise UnavailableError(
                f"{problem}: it is in use, perhaps by another `keep-gpu serve`; give a --port"
            ) from None
        kind = NotPermittedError if error.errno == errno.EACCES else SettingsError
        raise kind(f"{problem}: {str(error.strerror).partition(' (while')[0]}") from None


def _app(settings: ServeSettings, live: Live, token: str | None, loopback: bool) -> ASGIApp:
    routes = [
        *Views(live, settings.ledger).routes(),
        *Actions(token, settings.simulate).routes(),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    handlers = {KeepGPUError: explain, HTTPException: explain}
    app = Starlette(routes=routes, exception_handlers=handlers)
    return Guard(app, {settings.host, *settings.allowed_hosts}, loopback)


def _answer(listener: socket.socket, app: ASGIApp) -> threading.Thread:
    """Serve HTTP on a daemon thread, since the page's event streams never end by themselves."""
    config = uvicorn.Config(
        app,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
    )
    run = uvicorn.Server(config).run
    thread = threading.Thread(target=run, args=([listener],), name="keep-gpu-http", daemon=True)
    thread.start()
    return thread
