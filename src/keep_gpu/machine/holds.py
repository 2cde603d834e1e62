"""Find this machine's holds, and ask things of them."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from keep_gpu import __version__
from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.machine import dispatchers, registration, spool
from keep_gpu.machine.admission import claims, limits
from keep_gpu.machine.ipc import client, protocol, sockets
from keep_gpu.machine.ipc.protocol import Request, StopResult
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, Phase
from keep_gpu.system import processes
from keep_gpu.system.records import Record
from keep_gpu.system.text import did_you_mean, is_pattern, printable

ORDER_SECONDS = 30
STATUS_SECONDS = 0.7
POLL_SECONDS = 0.1

_EXIT_SECONDS = 2

# Each dispatcher's jobs, kept for as long as it sends no new list: `serve` looks every 1.5 s.
_spooled: dict[str, tuple[object, list["HoldClient"]]] = {}


class NoAnswerError(KeepGPUError):
    """The hold's process is there, but said nothing in time."""


class WaitTimeoutError(NotObtainedError):
    """It is still going on."""


@dataclass(frozen=True)
class HoldClient:
    """One hold on this machine, and never a later one of the same name."""

    socket: str
    peer: sockets.Peer | None
    status: HoldStatus  # when it was found
    line: str | None = None  # of a job in the spool, for which the socket's dispatcher speaks
    _placed: dict[int | None, HoldStatus] = field(default_factory=dict, init=False, compare=False)

    def at_place(self, place: int | None) -> HoldStatus:
        """Its status with this place in the queue. A copy is costly, and most places stay."""
        if place not in self._placed:
            self._placed.clear()
            self._placed[place] = replace(self.status, queue_position=place)
        return self._placed[place]

    @property
    def is_own(self) -> bool:
        return self.status.uid == os.getuid()

    @property
    def _who(self) -> str:
        return f"{self.status.label} (pid {self.status.pid or '?'})"

    def ask(self, request: Request, reply: type[Record], timeout: float = ORDER_SECONDS) -> Record:
        """Raises the hold's own error if it refuses."""
        self._check_can_answer()
        message = self._send(request, timeout).message
        if message is None:
            raise NoAnswerError(f"{self._who} did not answer")
        try:
            return protocol.read_reply(reply, message)
        except SettingsError:
            raise
        except ValueError as error:
            raise KeepGPUError(f"{self._who} gave a reply that makes no sense: {error}") from None

    def _check_can_answer(self) -> None:
        """Spare the caller a long wait in vain. A hold that is only busy will get round to it."""
        hold = self.status
        if hold.phase is None and not self.is_own and os.geteuid() != 0:
            raise not_yours(hold)
        if hold.is_of_other_version:
            raise other_version(hold)
        if hold.phase is None and _is_stopped(hold):
            raise NoAnswerError(
                f"{self._who} does not answer: its process is stopped; resume it with kill -CONT, "
                "or end it with kill -KILL"
            )

    def _send(self, request: Request, timeout: float) -> client.Answer:
        request = replace(request, job=self.status.id) if self.line else request
        answer = client.ask([self.socket], request, timeout, only=self.peer).get(self.socket)
        if answer is None or (answer.hung_up and self._has_gone()):
            raise HoldEndedError(f"{self.status.label} has ended")
        answer.peer = answer.peer or self.peer
        return answer

    def _has_gone(self) -> bool:
        time.sleep(POLL_SECONDS)  # a process that is killed closes one socket after another
        return not client.ask([self.socket], protocol.GetStatus(), 0, only=self.peer)

    def refresh(self, timeout: float = STATUS_SECONDS) -> "HoldClient":
        """With its present status, which has no phase if it does not answer in time."""
        answer = self._send(protocol.GetStatus(), timeout)
        if self.line and "error" in (answer.message or {}):  # it has left the spool
            return find(self.status, spooled=False)
        return replace(self, status=answer.as_status(self.status.name))

    def answering(self) -> "HoldClient":
        """As `refresh`, for a caller that acts on the status. Raises `NoAnswerError`."""
        hold = self.refresh()
        hold._check_can_answer()
        if not (hold.status.phase or (hold := hold.refresh(ORDER_SECONDS)).status.phase):
            raise NoAnswerError(f"{self._who} does not answer")
        return hold

    def wait_until(
        self, condition: Callable[[HoldStatus], bool], deadline: float = math.inf
    ) -> HoldStatus:
        """Raises `HoldEndedError` if it ends first, and `WaitTimeoutError` at the deadline.

        That is on the monotonic clock. A hold that does not answer is waited for.
        """
        while True:
            # One connection for a whole silence, since a stopped hold's backlog has an end.
            status = self.refresh(max(STATUS_SECONDS, deadline - time.monotonic())).status
            if condition(status):
                return status
            if status.is_of_other_version:
                raise other_version(status)
            if time.monotonic() >= deadline:
                state = "waiting" if status.is_waiting else status.state
                how = f"is still {state}" if status.phase else "does not answer"
                raise WaitTimeoutError(f"time is up, and {status.label} {how}")
            time.sleep(POLL_SECONDS)

    def wait_until_held(self, deadline: float = math.inf) -> HoldStatus:
        return self.wait_until(lambda status: status.has_gpus, deadline)

    def wait_for_all_gpus(self, deadline: float = math.inf) -> HoldStatus:
        """As `wait_until_held`, and for those that a resize has queued for."""
        status = self.wait_until(lambda status: status.has_gpus and not status.for_job, deadline)
        if status.growing_since:
            status = self.wait_until(lambda it: it.has_gpus and not it.growing_since, deadline)
            if status.growth_error:
                raise NotObtainedError(f"{status.label} cannot grow: {status.growth_error}")
        return status

    def extend(self, seconds: float) -> HoldStatus:
        limit = limits.current().duration if self.is_own else None
        self.ask(protocol.Extend(seconds, limit), protocol.Done)
        return self.answering().status

    def stop(self, request: protocol.Stop) -> StopResult:
        """Unless that is for later, end it and return once its memory is free."""
        if request.is_for_later and self.status.for_job:
            flag = "--when-done" if request.when_done else "--in"
            raise SettingsError(f"{self.status.label} is a job, and {flag} is for holds")
        process = processes.find(self.status.pid) if self.status.pid else None
        try:
            reply = self.ask(request, protocol.Stopped)
        except HoldEndedError:
            if request.in_seconds:
                raise
            return StopResult.STOPPED
        if reply.exiting and process:  # the torch engine's context goes only with its process
            deadline = time.monotonic() + _EXIT_SECONDS
            while not process.has_ended() and time.monotonic() < deadline:
                time.sleep(0.005)
        return reply.result


def not_yours(hold: HoldStatus) -> NotPermittedError:
    owner = hold.user or "another user"
    kind = "job" if hold.for_job else "hold"
    return NotPermittedError(
        f"{hold.label} is {owner}'s {kind}; only its owner or root may do that"
    )


def not_for_a_job(name: str, request: Request) -> KeepGPUError:
    match request:
        case protocol.Stop(when_done=when_done):
            flag = "--when-done" if when_done else "--in"
            return SettingsError(f"{name} is a job, and {flag} is for holds")
        case protocol.Extend():
            return SettingsError(f"{name} lasts as long as its job, and has no expiry to move")
        case protocol.Resize():
            return SettingsError(f"{name} is a job, and only a hold can be resized")
    return NotObtainedError(f"{name} belongs to another job")


def other_version(hold: HoldStatus) -> KeepGPUError:
    return KeepGPUError(
        f"{hold.label} runs another version of keep-gpu ({printable(hold.version or '?', 20)})\n"
        f"Restart it: end it with `kill {hold.pid or 'PID'}`, and start it again."
    )


def find_all(name: str | None = None, spooled: bool = True) -> list[HoldClient]:
    """Everybody's holds and jobs, or only those called `NAME` or `USER/NAME`. Oldest first.

    Without `spooled`, those that have no process of their own yet are left out.
    """
    plain = name and name.rpartition("/")[2]
    waiting = _in_spools(plain) if spooled else []  # first, since a job moves on to its runner
    listed = sockets.listening(registration.FOLDER)
    wanted = [socket for socket in listed if plain in (None, registration.name_in(socket))]
    answers = client.ask(wanted, protocol.GetStatus(), STATUS_SECONDS)
    if any(answer.hung_up for answer in answers.values()):  # it may have ended meanwhile
        alive = sockets.listening(registration.FOLDER)
        answers = {socket: answer for socket, answer in answers.items() if socket in alive}
    for socket, answer in answers.items():
        answer.peer = answer.peer or registration.presumed_peer(socket)
    found = [
        HoldClient(socket, answer.peer, answer.as_status(registration.name_in(socket)))
        for socket, answer in answers.items()
    ]
    running = {(hold.status.uid, hold.status.name) for hold in found}
    found += [job for job in waiting if (job.status.uid, job.status.name) not in running]
    found = [hold for hold in found if name is None or is_named(hold.status, name)]
    if any(hold.status.phase is None for hold in found):
        claimed = claims.by_pid()
        found = [_with_claims(hold, claimed.get(hold.status.pid, [])) for hold in found]
    last = "~"  # sorts after any time
    return sorted(
        found, key=lambda hold: (hold.status.started_at or last, hold.status.id or "", hold.socket)
    )


def _in_spools(name: str | None) -> list[HoldClient]:
    found = []
    for socket in sockets.listening(dispatchers.FOLDER):
        peer, jobs = dispatchers.waiting_jobs(socket)
        if (peer := peer or registration.presumed_peer(socket)) is None:
            continue
        if jobs is None:  # so that its jobs do not seem to have gone
            status = client.Answer(peer).as_status("dispatcher")
            found.append(HoldClient(socket, peer, status))
        elif name:
            found += _clients(socket, peer, [job for job in jobs if spool.name_in(job.id) == name])
        else:
            if socket not in _spooled or _spooled[socket][0] is not jobs:
                _spooled[socket] = jobs, _clients(socket, peer, jobs)
            found += _spooled[socket][1]
    return found


def _clients(
    socket: str, peer: sockets.Peer, jobs: Sequence[protocol.WaitingJob]
) -> list[HoldClient]:
    return [HoldClient(socket, peer, status_of_waiting(job, peer), job.line) for job in jobs]


@functools.lru_cache(maxsize=protocol.MOST_WAITING)
def status_of_waiting(job: protocol.WaitingJob, dispatcher: sockets.Peer) -> HoldStatus:
    return HoldStatus(
        name=spool.name_in(job.id),
        pid=dispatcher.pid,
        uid=dispatcher.uid,
        user=processes.user_name(dispatcher.uid),
        phase=Phase.QUEUED,
        reason=f"waiting for its turn on {job.hold}"
        if job.hold
        else "behind its owner's other jobs",
        note=job.note,
        command=job.command,
        started_at=job.queued_at,
        for_job=True,
        borrows_from=job.hold,
        simulated=job.simulated,
        version=__version__,
        id=job.id,
        asked=job.asked,
    )


def _with_claims(hold: HoldClient, uuids: list[str]) -> HoldClient:
    """A hold that says nothing still has its claims, which tell its GPUs."""
    if hold.status.phase:
        return hold
    state, reason = UNRESPONSIVE, "its program is too busy to answer just now"
    if hold.status.is_of_other_version:
        state, reason = "other version", "it runs another version of keep-gpu; restart it"
    elif _is_stopped(hold.status):
        reason = "its process is stopped"
    gpus = tuple(HeldGPU(uuid=uuid, state=state, reason=reason) for uuid in uuids)
    return replace(hold, status=replace(hold.status, reason=reason, gpus=gpus))


def _is_stopped(hold: HoldStatus) -> bool:
    process = processes.find(hold.pid) if hold.pid else None
    return process is not None and process.stopped


def is_named(hold: HoldStatus, name: str) -> bool:
    """`name` is `NAME` or `USER/NAME`."""
    user, _, plain = name.rpartition("/")
    return hold.name == plain and user in ("", hold.user)


def no_such_hold(name: str, holds: Sequence[HoldStatus]) -> SettingsError:
    hint = did_you_mean(name.rpartition("/")[2], (hold.name for hold in holds))
    return _missing(name, f"there is no hold or job {name!r}", hint)


def _missing(name: str, cause: str, hint: str = "") -> SettingsError:
    error = SettingsError(cause + (hint or "; keep-gpu status lists them"))
    error.missing_hold = name
    return error


def find(wanted: str | HoldStatus, *, own: bool = False, spooled: bool = True) -> HoldClient:
    """By name, the caller's hold or else the only one. By an earlier status, that very hold.

    With `own`, another user's hold is refused, even to root.
    """
    if isinstance(wanted, HoldStatus):
        for hold in find_all(wanted.name, spooled):
            if hold.status.uid == wanted.uid and _is_the_same(hold.status, wanted):
                return hold
        raise HoldEndedError(f"{wanted.label} has already ended")
    if not (found := find_all(wanted, spooled)):
        raise no_such_hold(wanted, [hold.status for hold in find_all()])
    found = [hold for hold in found if hold.is_own] or found
    if own and not found[0].is_own:
        owner, kind = found[0].status.user, "job" if found[0].status.for_job else "hold"
        raise NotPermittedError(
            f"{printable(wanted)} is {owner}'s {kind}; you can use only your own"
        )
    if len(found) > 1 and os.geteuid() == 0:
        choices = " or ".join(f"{hold.status.user}/{hold.status.name}" for hold in found)
        raise SettingsError(f"several users have a hold {wanted!r}; say {printable(choices)}")
    return found[0]


def _is_the_same(now: HoldStatus, earlier: HoldStatus) -> bool:
    """For two of one name and owner. A job keeps its id from one process to the next."""
    if earlier.id:
        return now.id == earlier.id or now.phase is None
    return None in (now.pid, earlier.pid) or now.pid == earlier.pid


def find_each(names: Sequence[str]) -> tuple[list[HoldClient], list[SettingsError]]:
    """As `find` for each name, and all the caller's that a pattern matches; and what is missing."""
    everybodys, found, missing = find_all(), [], []
    own = {hold.status.name: hold for hold in everybodys if hold.is_own}
    for name in names:
        user, _, pattern = name.rpartition("/")
        among = [hold for hold in everybodys if hold.status.user == user] if user else own.values()
        try:
            if not is_pattern(pattern):
                found.append(own.get(name) or find(name))
            elif matched := [hold for hold in among if fnmatchcase(hold.status.name, pattern)]:
                found += matched
            else:
                raise _missing(name, f"no hold or job matches {name!r}")
        except SettingsError as error:
            missing.append(error)
    return list({(hold.socket, hold.status.id): hold for hold in found}.values()), missing


def stop_each(
    found: Sequence[HoldClient], request: protocol.Stop
) -> Iterator[tuple[HoldStatus, StopResult | KeepGPUError]]:
    """Unless it is `by_name`, no job that runs is stopped. One that fails does not spare the others."""
    # Waiters go first, from the back, or each would start in the place of the one before.
    waiting = [hold for hold in reversed(found) if hold.status.phase is Phase.QUEUED]
    for hold in waiting + [hold for hold in found if hold.status.phase is not Phase.QUEUED]:
        result: StopResult | KeepGPUError
        try:
            hold = hold.answering()  # it may be a job, or have started since it was listed
            spared = hold.status.for_job and hold.status.is_lent and not request.by_name
            result = StopResult.LEFT_RUNNING if spared else hold.stop(request)
        except HoldEndedError as error:
            result = error if request.in_seconds else StopResult.STOPPED
        except KeepGPUError as error:
            result = error
        yield hold.status, result
