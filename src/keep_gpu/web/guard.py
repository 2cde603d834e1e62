"""Keep other web sites away from the server, and the page away from them.

Any site that a user visits can make their browser call loopback, directly or by pointing a name of
its own there. The first shows in Origin, and the second in Host.
"""

import base64
import hashlib
import ipaddress
import socket
from email.utils import formatdate
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keep_gpu.web.replies import refusal
from keep_gpu.web.settings import ServeSettings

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
