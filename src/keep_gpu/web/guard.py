"""Keep other web sites away from the server, and the page away from them.

Any site that a user visits can make their browser call loopback, directly or by pointing a name of
its own there. The first shows in Origin, and the second in Host.
"""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keep_gpu.web.replies import refusal

_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Guard:
    def __init__(self, app: ASGIApp, names: Collection[str], loopback: bool) -> None:
        """`names` are allowed as Host. Unless `loopback`, so are our hostname and any IP."""
        self._app, self._loopback = app, loopback
        self._names = {"localhost", *names}
        if not loopback:
            self._names.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            app = refusal(400, f"this server is not known as {host!r}; see its --allow-host")
        elif origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            app = refusal(403, "requests from other sites are refused")
        await app(scope, receive, send_with_headers)

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in self._names:
                return True
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return False
