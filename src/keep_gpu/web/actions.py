"""Start, extend and stop the holds of the user who runs the server, for whoever has the token."""

import json
import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keep_gpu import config
from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import select
from keep_gpu.errors import NotPermittedError, SettingsError
from keep_gpu.hold import background
from keep_gpu.machine import holds
from keep_gpu.parsers import checked, parse_name
from keep_gpu.system.processes import user_name
from keep_gpu.units import parse_duration
from keep_gpu.web.replies import reply

# Not `notify`: the token is for holding GPUs, and must not let anybody run commands.
_START_OPTIONS = ("gpus", "count", "vram", "for", "name", "note", "wait")
_LARGEST_BODY_BYTES = 16_384


class Actions:
    def __init__(
        self, token: str | None, simulate: int | None, backend: Backend, masks: Mapping[str, str]
    ) -> None:
        """Without a token, everything is refused. `masks` are for holds; `backend` has none."""
        self._token, self._simulate, self._backend, self._masks = token, simulate, backend, masks

    def routes(self) -> list[Route]:
        return [
            Route("/api/me", self._me),
            Route("/api/holds", self._start, methods=["POST"]),
            Route("/api/holds/{name}/extend", self._extend, methods=["POST"]),
            Route("/api/holds/{name}/stop", self._stop, methods=["POST"]),
        ]

    async def _me(self, request: Request) -> Response:
        self._authorize(request)
        return reply({"user": user_name(os.geteuid()), "uid": os.geteuid()})

    async def _start(self, request: Request) -> Response:
        self._authorize(request)
        flags = await _fields(request, _START_OPTIONS)
        settings = config.settings_from(config.gather(flags | {"simulate": self._simulate}))
        if self._masks and "gpus" in flags and settings.gpu_ids:  # as the page numbers them
            named = select(await run_in_threadpool(self._backend.gpus), settings.gpu_ids)
            settings = replace(settings, gpu_ids=tuple(gpu.uuid for gpu in named))
        started = await run_in_threadpool(background.start, settings, self._masks)
        return reply({"hold": started.status, "summary": started.summary}, 201)

    async def _extend(self, request: Request) -> Response:
        self._authorize(request)
        by = (await _fields(request, ("by",))).get("by", "")
        seconds = checked("by", parse_duration, by)
        return reply({"hold": await run_in_threadpool(lambda: _own_hold(request).extend(seconds))})

    async def _stop(self, request: Request) -> Response:
        self._authorize(request)
        result = await run_in_threadpool(lambda: _own_hold(request).stop())
        return reply({"result": result.name.lower()})

    def _authorize(self, request: Request) -> None:
        """Check the token. It is in a header, as a cookie would also go to other users' ports."""
        if self._token is None:
            raise NotPermittedError("this server is read-only; run `keep-gpu serve` yourself")
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
            raise NotPermittedError("this needs the token in the address that `serve` printed")


def _own_hold(request: Request) -> holds.HoldClient:
    """Even root's page acts on root's holds alone."""
    return holds.find(parse_name(request.path_params["name"]), own=True)


async def _fields(request: Request, known: Collection[str]) -> dict[str, object]:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_BODY_BYTES:
            raise HTTPException(413, f"the request is longer than {_LARGEST_BODY_BYTES} bytes")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise SettingsError("the request is not a JSON object")
    for name in fields:
        if name not in known:
            raise SettingsError(f"there is no field {name!r}; there is {', '.join(known)}")
    # As text, a bare number is as ambiguous here as on the command line.
    return {
        name: value if isinstance(value, list) else str(value)
        for name, value in fields.items()
        if value is not None
    }
