"""What anybody may look at."""

import asyncio
import time
from collections.abc import Callable, Collection, Hashable
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from keep_gpu.errors import SettingsError
from keep_gpu.ledger import metrics, usage
from keep_gpu.ledger.accounts import LONGEST_STEP_SECONDS
from keep_gpu.system.text import did_you_mean
from keep_gpu.units import format_time
from keep_gpu.web.live import Live
from keep_gpu.web.replies import encode, reply

_CPU_SHARE = 0.0005  # of a core, for one question however many viewers ask it
_LONGEST_REUSE_SECONDS = 60
_MOST_ANSWERS = 16
_MOST_ASKING = 200  # their work outlasts their connections, and must leave room for other routes


class Views:
    def __init__(self, live: Live, ledger: Path) -> None:
        self._live, self._ledger = live, ledger
        self._answers = _Answers()

    def routes(self) -> list[Route]:
        return [
            Route("/api/snapshot", self._snapshot),
            Route("/api/events", self._events),
            Route("/api/events/brief", self._events),
            Route("/api/usage", self._usage),
            Route("/api/timeline", self._timeline),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]

    async def _snapshot(self, request: Request) -> Response:
        return reply(self._live.json())

    async def _events(self, request: Request) -> Response:
        unbuffered = {"x-accel-buffering": "no"}  # for nginx
        events = self._live.events(brief=request.url.path.endswith("/brief"))
        return StreamingResponse(events, 200, unbuffered, "text/event-stream")

    async def _usage(self, request: Request) -> Response:
        asked = _parameters(request, ("since", "until", "by"))
        question = asked.get("since"), asked.get("until"), asked.get("by", "user")
        return reply(
            await self._answers.get(
                question, lambda: usage.report(*question, self._ledger).to_json()
            )
        )

    async def _timeline(self, request: Request) -> Response:
        asked = _parameters(request, ("span", "since", "until"))
        question = frozenset(asked.items())
        return reply(
            await self._answers.get(question, lambda: usage.timeline(self._ledger, **asked))
        )

    async def _health(self, request: Request) -> Response:
        sample, problems = self._live.sample, []
        if time.time() - sample.taken_at > LONGEST_STEP_SECONDS:
            problems.append("the machine is no longer being read")
        if sample.ledger_error:
            problems.append(f"the ledger cannot be written: {sample.ledger_error}")
        record = {
            "ok": not problems,
            "taken_at": format_time(sample.taken_at),
            "problems": problems,
        }
        return reply(record, 503 if problems else 200)

    async def _metrics(self, request: Request) -> Response:
        body, content_type = metrics.render(self._live.sample, request.headers.get("accept", ""))
        return Response(body, headers={"content-type": content_type})


def _parameters(request: Request, known: Collection[str]) -> dict[str, str]:
    for name in request.query_params:
        if name not in known:
            raise SettingsError(f"there is no parameter {name!r}{did_you_mean(name, known, 0)}")
    return {name: value for name, value in request.query_params.items() if value}


class _Answers:
    """Runs ledger queries one at a time, and caches each answer: the costlier, the longer."""

    def __init__(self) -> None:
        self._turn, self._room = asyncio.Lock(), asyncio.Semaphore(_MOST_ASKING)
        self._known: dict[Hashable, tuple[float, bytes]] = {}  # each with its expiry

    async def get(self, question: Hashable, work: Callable[[], object]) -> bytes:
        if self._room.locked():
            raise HTTPException(503, "too many questions wait for the ledger; ask again later")
        async with self._room, self._turn:
            now = time.monotonic()
            self._known = {key: each for key, each in self._known.items() if each[0] > now}
            if question in self._known:
                return self._known[question][1]
            answer, cpu_seconds = await run_in_threadpool(_timed, work)
            if len(self._known) < _MOST_ANSWERS:
                lifetime = min(cpu_seconds / _CPU_SHARE, _LONGEST_REUSE_SECONDS)
                self._known[question] = now + lifetime, answer
            return answer


def _timed(work: Callable[[], object]) -> tuple[bytes, float]:
    began = time.thread_time()
    return encode(work()), time.thread_time() - began
