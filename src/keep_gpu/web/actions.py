"""Start, extend and stop the holds of the user who runs the server, for whoever has the token."""

import asyncio
import json
import os
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keep_gpu import config
from keep_gpu.errors import (
    AllocationError,
    HoldEndedError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.gpus.base import Backend
from keep_gpu.gpus.detect import select
from keep_gpu.hold import background
from keep_gpu.machine import directory, limits, registration
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.outlook import Outlook
from keep_gpu.machine.requests import Foretell, Stop
from keep_gpu.options import HoldSettings, checked, parse_name
from keep_gpu.storage import history
from keep_gpu.system.processes import user_name
from keep_gpu.units import parse_duration
from keep_gpu.web.views import FieldError, Live, about, reply

_MOST_REMEMBERED = 200  # answers, for requests that come again
_LARGEST_BODY_BYTES = 16_384

# Not `notify`: the token is for holding GPUs, and must not let anybody run commands.
FIELDS = ("gpus", "count", "vram", "for", "name", "note", "wait")


class Actions:
    def __init__(
        self,
        token: str | None,
        simulate: int | None,
        backend: Backend,
        masks: Mapping[str, str],
        live: Live,
    ) -> None:
        """Without a token, everything is refused. `masks` are for holds; `backend` has none."""
        self._token, self._simulate, self._backend, self._masks = token, simulate, backend, masks
        self._live = live
        self._answers: dict[tuple[str, str], asyncio.Future[dict[str, object]]] = {}

    def routes(self) -> list[Route]:
        return [
            self._route("GET", "/api/me", self._me),
            self._route("GET", "/api/defaults", self._defaults),
            self._route("GET", "/api/commands", self._commands),
            self._route("POST", "/api/holds", self._start),
            self._route("GET", "/api/holds/{name}", self._progress),
            self._route("POST", "/api/holds/{name}/extend", self._extend),
            self._route("GET", "/api/holds/{name}/stop", self._foretell),
            self._route("POST", "/api/holds/{name}/stop", self._stop),
            self._route("POST", "/api/holds/{name}/stop-when-done", self._stop_when_done),
        ]

    def _route(
        self, method: str, path: str, answer: Callable[[Request], Awaitable[Response]]
    ) -> Route:
        async def authorized(request: Request) -> Response:
            self._authorize(request)
            return await answer(request)

        return Route(path, authorized, methods=[method])

    async def _me(self, request: Request) -> Response:
        return reply({"user": user_name(os.geteuid()), "uid": os.geteuid()})

    async def _defaults(self, request: Request) -> Response:
        return reply(await run_in_threadpool(defaults))

    async def _commands(self, request: Request) -> Response:
        own = [hold for hold in self._live.sample.machine.holds if hold.uid == os.geteuid()]
        return reply({hold.key: hold.command for hold in own if hold.for_job})

    async def _start(self, request: Request) -> Response:
        fields = await _fields(request, FIELDS)

        def start_hold() -> dict[str, object]:
            started = start(fields, self._simulate, self._backend, self._masks)
            return {"hold": started.status, "summary": started.summary, "key": started.status.key}

        return await self._once(request, start_hold, 201)

    async def _progress(self, request: Request) -> Response:
        def look() -> dict[str, object]:
            try:
                return {"hold": _own_hold(request).seen, "ended": None}
            except HoldEndedError:
                key = request.query_params.get("key", "")
                return {"hold": None, "ended": ending(key)}

        return reply(await run_in_threadpool(look))

    async def _extend(self, request: Request) -> Response:
        by = (await _fields(request, ("by",))).get("by", "")
        with about("by"):
            seconds = checked("by", parse_duration, by)

        def extend() -> dict[str, object]:
            hold = _own_hold(request)
            try:
                return {"hold": hold.extend(seconds)}
            except NotPermittedError as error:  # it is over the limit
                raise FieldError("by", error) from None

        return await self._once(request, extend)

    async def _foretell(self, request: Request) -> Response:
        return reply(await run_in_threadpool(lambda: _foretell(_own_hold(request))))

    async def _stop(self, request: Request) -> Response:
        return await self._once(request, lambda: _stop(request, Stop()))

    async def _stop_when_done(self, request: Request) -> Response:
        return await self._once(request, lambda: _stop(request, Stop(when_done=True)))

    async def _once(
        self, request: Request, action: Callable[[], dict[str, object]], status: int = 200
    ) -> Response:
        """A request whose id has come before gets that one's answer, if need be by waiting."""
        use = _use_of(request)
        if not (repeated := use in self._answers):
            self._answers[use] = asyncio.ensure_future(run_in_threadpool(action))
            if len(self._answers) > _MOST_REMEMBERED:
                del self._answers[next(iter(self._answers))]
        answer = await asyncio.shield(self._answers[use])
        return reply(answer | {"repeated": True} if repeated else answer, status)

    def _authorize(self, request: Request) -> None:
        """Check the token. It is in a header, as a cookie would also go to other users' ports."""
        if self._token is None:
            raise NotPermittedError("this server is read-only; run `keep-gpu serve` yourself")
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
            raise NotPermittedError("this needs the token in the address that `serve` printed")


def _use_of(request: Request) -> tuple[str, str]:
    return request.url.path, request.query_params.get("id") or secrets.token_hex()


def _own_hold(request: Request) -> Handle:
    """Even root's page acts on root's holds alone."""
    name, key = parse_name(request.path_params["name"]), request.query_params.get("key")
    if not key:
        return directory.find(name, own=True)
    if hold := directory.own(name):
        hold = hold if hold.seen.phase else hold.answering()
        if key in (hold.id, replace(hold.seen, id=None).key):  # the row of a silent one has no id
            return hold
    raise HoldEndedError(f"{name} has already ended")


def _stop(request: Request, stop: Stop) -> dict[str, object]:
    hold = _own_hold(request)
    stopped = hold.stop(stop)
    summary = stopped.outlook.words(hold.name, is_done=True)
    return {"result": stopped.result.value, "hold": hold.seen, "summary": summary}


def _foretell(hold: Handle) -> dict[str, str | None]:
    """By the last part of each action's path. `None` if it would be no different from a stop."""
    if hold.seen.for_job:
        does = "will not run" if hold.seen.is_waiting else "is cancelled while it runs"
        return {"stop": f"The job {hold.name} {does}.", "stop-when-done": None}
    now, later = (hold.ask(Foretell(when_done), Outlook) for when_done in (False, True))
    return {
        "stop": now.words(hold.name),
        "stop-when-done": later.words(hold.name) if later.is_after_jobs else None,
    }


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


def defaults() -> dict[str, object]:
    """What a field that is left out comes to, by the user's configuration and the limits."""
    settings, bounds = config.settings_from(config.gather({})), limits.current()
    most_seconds = bounds.duration and bounds.duration.value
    most_idle_seconds = bounds.idle_timeout and bounds.idle_timeout.value
    return {
        "gpus": settings.gpu_ids,
        "count": settings.count,
        "vram": str(settings.vram_to_keep),
        "for_seconds": settings.duration or most_seconds,
        "idle_timeout_seconds": settings.idle_timeout or most_idle_seconds,
        "name": settings.name,
        "note": settings.note,
        "most_gpus": bounds.gpus and bounds.gpus.value,
        "most_seconds": most_seconds,
    }


def start(
    fields: Mapping[str, object], simulate: int | None, backend: Backend, masks: Mapping[str, str]
) -> background.Started:
    """`masks` are for the hold; `backend` has none."""
    for field, value in fields.items():
        with about(field):
            config.check_flags({field: value})
    settings = config.settings_from(
        config.one_gpu_unless_told(config.gather({**fields, "simulate": simulate}))
    )
    if "gpus" in fields and settings.gpu_ids:
        with about("gpus"):
            named = select(backend.gpus(), settings.gpu_ids)
        if masks:  # as the page numbers them
            settings = replace(settings, gpu_ids=tuple(gpu.uuid for gpu in named))
    _check(settings)
    try:
        return background.start(settings, masks)
    except AllocationError as error:
        raise FieldError("vram" if error.shortfall_bytes else "count", error) from None
    except (NotObtainedError, NotPermittedError) as error:
        if "--wait" in error.for_commands:
            raise FieldError("wait", error) from None
        raise


def _check(settings: HoldSettings) -> None:
    """The hold checks these too, but its errors name no field."""
    bounds = limits.current()
    with about("for"):
        limits.within(bounds.duration, settings.duration, "a hold")
    with about("count" if settings.count else "gpus"):
        limits.check_count(bounds.gpus, settings.asked_count or 1)
    if settings.name and registration.is_registered(settings.name):
        raise FieldError("name", registration.name_is_taken(settings.name))


def ending(key: str) -> dict[str, object] | None:
    """How the hold with this id has ended. `None` while its record is yet to say."""
    if not (record := history.load(key) if key in history.ids() else None):
        return {"served": None, "reason": "it has left no record"}
    how = {"served": bool(record.started_at), "reason": record.reason or record.outcome}
    return dict(how) if record.is_over else None
