"""Ask several machines for one hold, and keep exactly one.

Each request is provisional: it ends when its connection does, or its lease runs out. Only one is
ever confirmed at a time, and another only once that one is known to have ended.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from keep_gpu.errors import KeepGPUError, NotObtainedError, UnavailableError
from keep_gpu.machine.ipc.protocol import Message, read_reply
from keep_gpu.remote.ssh.connection import TIMEOUT_SECONDS, Connection, ConnectionLostError
from keep_gpu.remote.ssh.hosts import Host
from keep_gpu.remote.ssh.protocol import LEASE_SECONDS, RENEW_SECONDS, Hello, Progress, Stage
from keep_gpu.status import HoldStatus
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import format_duration

_RETRY_SECONDS = LEASE_SECONDS + 1  # by then the earlier request has ended, and its name is free
_DECIDE_SECONDS = 120  # for a machine that answers, but neither grants, queues nor refuses
_LET_GO_SECONDS = 2


@dataclass(frozen=True)
class Won:
    host: Host
    hold: HoldStatus
    summary: str


@dataclass(eq=False)
class _Request:
    """To one machine, over one connection. Its times count a laptop's sleep too."""

    host: Host
    connection: Connection = field(init=False)
    asked_at: float | None = None  # None: it has not said hello
    heard_at: float = field(default_factory=time.time)
    stage: Stage | None = None
    summary: str = ""
    error: KeepGPUError | None = None  # why it is over
    warnings: list[str] = field(default_factory=list)

    @property
    def cause(self) -> str:
        return first_line(self.error) if self.error else ""


class Race:
    def __init__(
        self,
        hosts: Sequence[Host],
        options: Message,
        wait_seconds: float,
        say: Callable[[str], None],
    ) -> None:
        """`options` are a hold's, by flag. With `wait_seconds` of 0, no machine may queue it."""
        self._hosts, self._options, self._wait_seconds, self._say = (
            hosts,
            options,
            wait_seconds,
            say,
        )
        self._inbox: Mailbox[tuple[_Request, Message | ConnectionLostError]] = Mailbox()
        self._requests: dict[Host, _Request] = {}
        self._said: dict[Host, str] = {}
        self._renewed_at, self._has_queued = 0.0, False
        self._confirming: _Request | None = None
        self._won: Won | None = None

    def run(self) -> Won:
        """If this raises, nothing is left held, unless the error says which machine to check."""
        give_up_at = time.time() + (self._wait_seconds or math.inf)
        self._connect(self._hosts)
        try:
            while not self._won:
                self._listen()
                if self._confirming:
                    self._see_to_confirmation(self._confirming)
                elif not self._choose():
                    self._retry_or_give_up(give_up_at)
            return self._won
        finally:
            self._let_go()

    @property
    def doubt(self) -> str | None:
        """What to tell, should this end while a confirmation has no answer."""
        if not self._confirming:
            return None
        name = self._confirming.host.name
        return (
            f"{name} may have kept the hold, and no other machine has.\n"
            f"Check with: keep-gpu status --hosts {name}"
        )

    def _connect(self, hosts: Sequence[Host]) -> None:
        for host in hosts:
            self._requests[host] = request = _Request(host)
            request.connection = Connection(host, self._delivery_for(request))

    def _delivery_for(self, request: _Request) -> Callable[[Message | ConnectionLostError], None]:
        return lambda news: self._inbox.put((request, news))

    @property
    def _open(self) -> list[_Request]:
        return [each for each in self._requests.values() if not each.error]

    # Hearing

    def _listen(self) -> None:
        """Take in all that has come, so that no grant is chosen whose end is known already."""
        item = self._inbox.get(RENEW_SECONDS / 4)
        while item:
            if not item[0].error:
                self._hear(*item)
            item = self._inbox.get(0)
        now = time.time()
        for request in self._open:
            silence = TIMEOUT_SECONDS if request.asked_at is None else LEASE_SECONDS
            if now - request.heard_at > silence:
                self._end(request, ConnectionLostError(f"no answer for {format_duration(silence)}"))
            elif not request.stage and now - (request.asked_at or now) > _DECIDE_SECONDS:
                self._end(request, ConnectionLostError("it neither grants nor refuses"))
        if abs(now - self._renewed_at) >= RENEW_SECONDS:
            self._renewed_at = now
            for request in filter(lambda each: each.asked_at, self._open):
                request.connection.send({"op": "renew"})

    def _hear(self, request: _Request, news: Message | ConnectionLostError) -> None:
        request.heard_at = time.time()
        try:
            if isinstance(news, ConnectionLostError):
                raise news
            if request.asked_at is None:
                self._ask(request, read_reply(Hello, news))
            else:
                self._take_in(request, read_reply(Progress, news))
        except KeepGPUError as error:
            self._end(request, error)
        except ValueError:
            self._end(request, ConnectionLostError("its answer makes no sense"))

    def _ask(self, request: _Request, hello: Hello) -> None:
        if not hello.version:
            raise UnavailableError("its keep-gpu is older than 0.2.0, and can only be looked at")
        request.asked_at = time.time()
        options = self._options | {"wait": bool(self._wait_seconds)}
        request.connection.send({"op": "start", "options": options})

    def _take_in(self, request: _Request, progress: Progress) -> None:
        request.stage = progress.stage or request.stage
        if progress.stage == "confirmed" and progress.hold and request is self._confirming:
            self._won, self._confirming = Won(request.host, progress.hold, request.summary), None
            for warning in request.warnings:
                self._say(printable(f"keep-gpu: warning: {request.host.name}: {warning}"))
        elif progress.stage == "queued" and progress.hold:
            self._has_queued = True
            self._tell(request.host, f"queued: {progress.hold.reason}")
        elif progress.stage == "lapsed":
            raise ConnectionLostError("it has not heard from this machine in time")
        elif progress.stage == "granted":
            request.summary = progress.text
        elif progress.text:
            request.warnings = [*request.warnings[-20:], progress.text]

    def _end(self, request: _Request, error: KeepGPUError) -> None:
        request.error, request.heard_at = error, time.time()
        request.connection.hang_up()

    def _tell(self, host: Host, text: str) -> None:
        if self._said.get(host) != text:
            self._said[host] = text
            self._say(printable(f"{host.name}: {text}"))

    # Choosing

    def _choose(self) -> bool:
        """Confirm the first that has granted. Without --wait, all before it must have refused."""
        granted = [each for each in self._open if each.stage == "granted"]
        if not granted:
            return False
        is_sure = self._wait_seconds or granted[0] is self._open[0]
        for loser in self._open if is_sure else granted:
            if loser is not granted[0]:
                loser.error = NotObtainedError("another machine was chosen")
                loser.connection.hang_up()
        if is_sure:
            self._confirming = granted[0]
            granted[0].connection.send({"op": "confirm"})
        return True

    def _see_to_confirmation(self, request: _Request) -> None:
        if request.stage == "lapsed" or isinstance(request.error, NotObtainedError):  # too late
            self._confirming = None
            self._let_go()
            self._connect(self._hosts)
        elif request.error:
            raise KeepGPUError(f"the confirmation has no answer ({request.error}), so {self.doubt}")

    def _retry_or_give_up(self, give_up_at: float) -> None:
        """Try again where that may help. Raises once no machine can grant the request."""
        ended = [each for each in self._requests.values() if each.error]
        lost = [each for each in ended if isinstance(each.error, ConnectionLostError)]
        if not (self._open or (self._has_queued and lost)):
            raise _refusal("no machine has granted it", ended)
        if time.time() >= give_up_at:
            raise NotObtainedError(f"gave up after waiting {format_duration(self._wait_seconds)}")
        for request in ended if self._has_queued else ():
            self._tell(request.host, request.cause + "; it will be tried again" * (request in lost))
            if request in lost and time.time() - request.heard_at > _RETRY_SECONDS:
                request.connection.close()
                self._connect([request.host])

    def _let_go(self) -> None:
        """Give those that were asked a moment to say that they have let go."""
        deadline = time.monotonic() + _LET_GO_SECONDS
        for request in self._requests.values():
            request.connection.hang_up()
        for request in self._requests.values():
            request.connection.close(deadline if request.asked_at else 0)


def _refusal(summary: str, requests: Sequence[_Request]) -> KeepGPUError:
    """With the exit code that gives the most hope."""
    errors = [each.error for each in requests if each.error]
    lines = [f"  {each.host.name}: {each.cause}" for each in requests]
    is_full = any(type(each) is NotObtainedError for each in errors)
    text = "\n".join([f"{summary}:", *lines] + ["Add --wait to queue on all of them."] * is_full)
    answered = [each for each in errors if not isinstance(each, UnavailableError)]
    kind = type(answered[0]) if answered else UnavailableError
    return (NotObtainedError if is_full else kind)(text)
