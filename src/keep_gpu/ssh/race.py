"""Ask several machines for one hold, and keep exactly one.

Each request is provisional: it ends when its connection does, or its lease runs out. Only one is
ever confirmed at a time, and another only once that one is known to have ended.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
    UnavailableError,
)
from keep_gpu.machine.protocol import Message, read_reply
from keep_gpu.ssh.connection import (
    LEASE_SECONDS,
    RENEW_SECONDS,
    Connection,
    ConnectionLostError,
    Hello,
    Stage,
    StartProgress,
    read_hello,
)
from keep_gpu.ssh.hosts import Host
from keep_gpu.ssh.login import TIMEOUT_SECONDS
from keep_gpu.status import HoldStatus
from keep_gpu.system.text import first_line, printable
from keep_gpu.system.threads import Mailbox
from keep_gpu.units import format_duration

_RETRY_SECONDS = LEASE_SECONDS + 1  # by then the earlier request has ended, and its name is free
_DECIDE_SECONDS = 120  # for a machine that answers, but neither grants, queues nor refuses
_LET_GO_SECONDS = 2


def _now() -> float:
    """This clock counts a laptop's sleep, and nobody can set it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _PassedOverError(KeepGPUError):
    """It has granted the request, and so has a machine that is preferred."""


@dataclass(frozen=True)
class Won:
    host: Host
    hold: HoldStatus
    summary: str


@dataclass(eq=False)
class _Request:
    """To one machine, over one connection."""

    host: Host
    is_first: bool  # to that machine
    connection: Connection = field(init=False)
    asked_at: float | None = None  # None: it has not said hello
    heard_at: float = field(default_factory=_now)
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
        self._hosts, self._options = hosts, options
        self._wait_seconds, self._say = wait_seconds, say
        self._inbox: Mailbox[tuple[_Request, Message | ConnectionLostError]] = Mailbox()
        self._requests: dict[Host, _Request] = {}
        self._said: dict[Host, str] = {}
        self._has_queued: set[Host] = set()
        self._by_machine: dict[str, Host] = {}
        self._renewed_at = 0.0
        self._confirming: _Request | None = None
        self.won: Won | None = None

    def run(self) -> None:
        """Return once `won` is set. If it is not, nothing is held, unless there is a `doubt`."""
        give_up_at = _now() + (self._wait_seconds or math.inf)
        self._connect(self._hosts)
        try:
            while not self.won:
                self._listen()
                if not (self.won or self._choose()):
                    self._retry_or_give_up(give_up_at)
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
            self._requests[host] = request = _Request(host, host not in self._requests)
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
        now = _now()
        for request in self._open:
            silence = TIMEOUT_SECONDS if request.asked_at is None else LEASE_SECONDS
            if now - max(request.heard_at, request.connection.began_at) > silence:
                self._end(request, ConnectionLostError(f"no answer for {format_duration(silence)}"))
            elif not request.stage and now - (request.asked_at or now) > _DECIDE_SECONDS:
                self._end(request, ConnectionLostError("it neither grants nor refuses"))
        if now - self._renewed_at >= RENEW_SECONDS:
            self._renewed_at = now
            for request in filter(lambda each: each.asked_at, self._open):
                request.connection.send({"op": "renew"})

    def _hear(self, request: _Request, news: Message | ConnectionLostError) -> None:
        request.heard_at = _now()
        try:
            if isinstance(news, ConnectionLostError):
                raise news
            if request.asked_at is None:
                self._ask(request, read_hello(news))
            else:
                self._take_in(request, read_reply(StartProgress, news))
        except KeepGPUError as error:
            self._end(request, error)
        except ValueError:
            self._end(request, ConnectionLostError("its answer makes no sense"))

    def _ask(self, request: _Request, hello: Hello) -> None:
        first = self._by_machine.setdefault(hello.machine_id or request.host.name, request.host)
        if first != request.host:
            raise UnavailableError(f"it is the same machine as {first.name}")
        request.asked_at = _now()
        options = self._options | {"wait": bool(self._wait_seconds)}
        request.connection.send({"op": "start", "options": options})

    def _take_in(self, request: _Request, progress: StartProgress) -> None:
        request.stage = progress.stage or request.stage
        if progress.stage == "confirmed" and progress.hold and request is self._confirming:
            self.won, self._confirming = Won(request.host, progress.hold, request.summary), None
            for warning in request.warnings:
                self._say(printable(f"keep-gpu: warning: {request.host.name}: {warning}"))
        elif progress.stage == "queued" and progress.hold:
            self._has_queued.add(request.host)
            self._tell(request.host, progress.text)
        elif progress.stage == "lapsed":
            raise ConnectionLostError("it has not heard from this machine in time")
        elif progress.stage == "stopped":
            raise HoldEndedError(progress.text)
        elif progress.stage == "exists":
            raise SettingsError(f"you already have a hold or job named {self._options['name']!r}")
        elif progress.stage == "granted":
            request.summary = progress.text
        elif progress.text:
            request.warnings = [*request.warnings[-20:], progress.text]

    def _end(self, request: _Request, error: KeepGPUError) -> None:
        request.error, request.heard_at = error, _now()
        request.connection.hang_up()

    def _tell(self, host: Host, text: str) -> None:
        if self._said.get(host) != text:
            self._said[host] = text
            self._say(printable(f"{host.name}: {text}"))

    # Choosing

    def _choose(self) -> bool:
        """Confirm the first that has granted. False if none has.

        Without --wait, all before it in the list must have refused. Those that only queue keep
        their places until the confirmation has its answer.
        """
        for request in self._requests.values():
            if request.stage == "exists" and request.is_first:  # as after an earlier `start`
                self._refuse_second_hold(request)
        if (chosen := self._confirming) and chosen.error:
            if chosen.stage != "lapsed" and not isinstance(chosen.error, NotObtainedError):
                raise KeepGPUError(
                    f"the confirmation has no answer ({chosen.cause}), so {self.doubt}"
                )
            self._confirming = None  # it had ended just before
        granted = [each for each in self._open if each.stage == "granted"]
        if not (best := self._confirming or next(iter(granted), None)):
            return False
        for loser in granted:
            if loser is not best:
                self._end(loser, _PassedOverError())
        if not self._confirming and (self._wait_seconds or best is self._open[0]):
            self._confirming = best
            best.connection.send({"op": "confirm"})
        return True

    def _refuse_second_hold(self, request: _Request) -> None:
        if not self._confirming:
            raise SettingsError(f"on {request.host.name}, {request.cause}\nChoose another name.")
        self._tell(request.host, request.cause)

    def _retry_or_give_up(self, give_up_at: float) -> None:
        """Raises once no machine can grant the request."""
        for request in [each for each in self._requests.values() if each.error]:
            if isinstance(request.error, _PassedOverError):  # but the other has fallen through
                request.connection.close(time.monotonic() + _LET_GO_SECONDS)
                self._connect([request.host])
            elif self._has_queued:
                again = self._is_worth_another_try(request)
                self._tell(request.host, request.cause + "; it will be tried again" * again)
                if again and _now() - request.heard_at > _RETRY_SECONDS:
                    request.connection.close()
                    self._connect([request.host])
        requests = list(self._requests.values())
        if not (
            self._open or (self._has_queued and any(map(self._is_worth_another_try, requests)))
        ):
            raise _refusal(requests)
        if _now() >= give_up_at:
            raise NotObtainedError(f"gave up after waiting {format_duration(self._wait_seconds)}")

    def _is_worth_another_try(self, request: _Request) -> bool:
        """A machine that has taken the request before may only be restarting."""
        is_final = request.stage == "stopped" or isinstance(
            request.error, NeverFitsError | NotPermittedError
        )
        was_lost = isinstance(request.error, ConnectionLostError)
        return was_lost or (request.host in self._has_queued and not is_final)

    def _let_go(self) -> None:
        """Give those that were asked a moment to say that they have let go."""
        deadline = time.monotonic() + _LET_GO_SECONDS
        for request in self._requests.values():
            request.connection.hang_up()
        for request in self._requests.values():
            request.connection.close(deadline if request.asked_at else 0)


def _refusal(requests: Sequence[_Request]) -> KeepGPUError:
    """With the exit code that gives the most hope."""
    errors = [each.error for each in requests if each.error]
    lines = [f"  {each.host.name}: {each.cause}" for each in requests]
    is_full = any(type(each) is NotObtainedError for each in errors)
    text = "\n".join(
        ["no machine has granted it:", *lines] + ["Add --wait to queue on all of them."] * is_full
    )
    answered = [each for each in errors if not isinstance(each, UnavailableError)]
    kind = type(answered[0]) if answered else UnavailableError
    return (NotObtainedError if is_full else kind)(text)
