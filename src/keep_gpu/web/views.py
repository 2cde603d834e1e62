"""What anybody may look at, and how records and errors are sent."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.ledger import metrics, queries, summary
from keep_gpu.ledger.accounts import LONGEST_STEP_SECONDS
from keep_gpu.ledger.recorder import Sample
from keep_gpu.system.text import did_you_mean, first_line
from keep_gpu.units import format_time

_STATUS_OF_EXIT_CODE = {2: 400, 69: 503, 75: 409, 77: 403}

_CPU_SHARE = 0.0005  # of a core, for one question however many viewers ask it
_LONGEST_REUSE_SECONDS = 60
_MOST_ANSWERS = 16
_MOST_ASKING = 200  # their work outlasts their connections, and must leave room for other routes


class FieldError(KeepGPUError):
    """An error that is mended by changing one field of the request."""

    def __init__(self, field: str, error: KeepGPUError) -> None:
        super().__init__(error.for_commands)
        self.field, self.exit_code = field, error.exit_code
        # Further lines advise on flags, and a form has none.
        self.problem = first_line(error).removeprefix("--").removeprefix(f"{field}: ")


@contextmanager
def about(field: str) -> Iterator[None]:
    try:
        yield
    except KeepGPUError as error:
        raise FieldError(field, error) from None


def encode(record: object) -> bytes:
    """On one line, and in ASCII, which holds even text that is not valid Unicode."""
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


def reply(record: object, status: int = 200) -> Response:
    body = record if isinstance(record, bytes) else encode(record)
    return Response(body, status, media_type="application/json")


def refusal(status: int, message: str) -> Response:
    return reply({"error": message}, status)


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    assert isinstance(error, KeepGPUError)
    record = {"error": error.for_commands}
    if isinstance(error, FieldError):
        record |= {"field": error.field, "problem": error.problem}
    return reply(record, _STATUS_OF_EXIT_CODE.get(error.exit_code, 500))


class Live:
    def __init__(self, first: Sample) -> None:
        self.sample = first
        self._encoded: dict[bool, tuple[Sample, bytes]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()
        self._viewers = 0

    def publish(self, sample: Sample) -> None:
        """From any thread."""
        self.sample = sample
        if self._loop and self._viewers:
            self._loop.call_soon_threadsafe(self._wake)

    def json(self, brief: bool = False) -> bytes:
        """If `brief`, without `holds`, which grows with every waiting job."""
        sample = self.sample
        if brief not in self._encoded or self._encoded[brief][0] is not sample:
            machine = sample.machine.public()  # the viewer may be anybody
            record = {
                "host": socket.gethostname(),
                "taken_at": format_time(sample.taken_at),
                "ledger_error": sample.ledger_error,
                "gpus": machine.gpus,
                "rows": machine.rows,
                "lines": machine.lines,
            }
            whole = record if brief else record | {"holds": machine.holds}
            self._encoded[brief] = sample, encode(whole)
        return self._encoded[brief][1]

    async def events(self, brief: bool) -> AsyncIterator[bytes]:
        """Server-sent events. A slow viewer skips samples, and so has no backlog."""
        self._loop = asyncio.get_running_loop()
        self._viewers += 1
        try:
            while True:
                news = self._news
                yield b"data: %b\n\n" % self.json(brief)
                await news.wait()
        finally:
            self._viewers -= 1

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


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

        def answer() -> dict[str, object]:
            report = queries.report(*question, self._ledger)
            return report.to_json() | {"summary": " ".join(summary.sentences(report.total))}

        return reply(await self._answers.get(question, answer))

    async def _timeline(self, request: Request) -> Response:
        asked = _parameters(request, ("span", "since", "until"))
        question = frozenset(asked.items())
        return reply(
            await self._answers.get(question, lambda: queries.timeline(self._ledger, **asked))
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
