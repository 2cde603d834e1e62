"""Find this machine's holds, and ask things of them."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.machine import registration
from keep_gpu.machine.admission import claims, limits
from keep_gpu.machine.ipc import client, protocol, sockets
from keep_gpu.machine.ipc.protocol import Refusal, Request
from keep_gpu.status import HELD_STATES, UNRESPONSIVE, HeldGPU, HoldStatus, Phase
from keep_gpu.system import processes
from keep_gpu.system.records import Record, read_record
from keep_gpu.system.text import did_you_mean, printable
from keep_gpu.units import parse_time

ORDER_SECONDS = 30
STATUS_SECONDS = 0.7

_EXIT_SECONDS = 2
_POLL_SECONDS = 0.1


class NoAnswerError(KeepGPUError):
    """The hold's process is there, but said nothing in time."""


class StopResult(Enum):
    STOPPED = auto()
    DRAINING = auto()  # it is lent, and ends when its jobs do
    LEFT_RUNNING = auto()  # a job, which only a stop by name cancels


@dataclass(frozen=True)
class HoldClient:
    """One hold on this machine, and never a later one of the same name."""

    socket: str
    peer: sockets.Peer | None
    status: HoldStatus  # when it was found

    @property
    def is_own(self) -> bool:
        return self.status.uid == os.getuid()

    def ask(self, request: Request, reply: type[Record], timeout: float = ORDER_SECONDS) -> Record:
        """Raises the hold's own error if it refuses."""
        hold = self.status
        who = f"{hold.label} (pid {hold.pid or '?'})"
        if hold.state == UNRESPONSIVE:
            if not self.is_own and os.geteuid() != 0:
                raise not_yours(hold)
            if _is_stopped(hold):  # one that is only busy will get round to the request
                raise NoAnswerError(
                    f"{who} does not answer: its process is stopped; resume it with kill -CONT, "
                    "or end it with kill -KILL"
                )
        answer = client.ask([self.socket], request, timeout, only=self.peer).get(self.socket)
        if answer is None or (answer.hung_up and self._has_gone()):
            raise HoldEndedError(f"{hold.label} has just ended")
        if answer.message is None:
            raise NoAnswerError(f"{who} did not answer")
        try:
            if "error" not in answer.message:
                return read_record(reply, answer.message)
            refusal = read_record(Refusal, answer.message)
        except ValueError as error:
            raise KeepGPUError(f"{who} gave a reply that makes no sense: {error}") from None
        raise refusal.to_error()

    def _has_gone(self) -> bool:
        time.sleep(_POLL_SECONDS)  # a process that is killed closes one socket after another
        return not client.ask([self.socket], protocol.Status(), 0, only=self.peer)

    def refresh(self) -> HoldStatus:
        """Its status now, with the GPUs numbered as the hold counts them."""
        answers = client.ask([self.socket], protocol.Status(), STATUS_SECONDS, only=self.peer)
        if self.socket not in answers or answers[self.socket].hung_up:
            raise HoldEndedError(f"{self.status.label} has ended")
        return answers[self.socket].as_status(self.status.name)

    def wait_until_held(self, deadline: float = math.inf) -> None:
        """Raises `NotObtainedError` if it ends first, or the monotonic `deadline` comes."""
        while (status := self.refresh()).state not in HELD_STATES:
            if time.monotonic() >= deadline:
                raise NotObtainedError(f"time is up, and {status.label} is still {status.state}")
            time.sleep(_POLL_SECONDS)

    def extend(self, seconds: float) -> HoldStatus:
        if self.is_own:
            self._check_limit(seconds)
        return self.ask(protocol.Extend(seconds), HoldStatus)

    def _check_limit(self, more_seconds: float) -> None:
        """The hold checks too, but knows only the limits of its own environment and release."""
        if limit := limits.current().duration:
            status, now = self.refresh(), time.time()
            began = parse_time(status.held_since) if status.held_since else now
            ends = parse_time(status.expires_at) if status.expires_at else now
            total = ends - began + more_seconds
            if total > limit.value + 1:  # those times are in whole seconds
                limits.within(limit, total, "a hold")

    def stop(self, reason: str | None = None) -> StopResult:
        """End the hold, and return once its memory is free."""
        process = processes.find(self.status.pid) if self.status.pid else None
        try:
            reply = self.ask(protocol.Stop(reason), protocol.Stopped)
        except HoldEndedError:
            return StopResult.STOPPED
        if reply.exiting and process:  # the torch engine's context goes only with its process
            deadline = time.monotonic() + _EXIT_SECONDS
            while process.is_running() and time.monotonic() < deadline:
                time.sleep(0.005)
        return StopResult.DRAINING if reply.after_job else StopResult.STOPPED


def not_yours(hold: HoldStatus) -> NotPermittedError:
    owner = hold.user or "another user"
    return NotPermittedError(f"{hold.label} is {owner}'s hold; only its owner or root may do that")


def find_all() -> list[HoldClient]:
    """Everybody's holds, oldest first."""
    answers = client.ask(sockets.listening(registration.FOLDER), protocol.Status(), STATUS_SECONDS)
    if any(answer.hung_up for answer in answers.values()):  # it may have ended meanwhile
        alive = sockets.listening(registration.FOLDER)
        answers = {name: answer for name, answer in answers.items() if name in alive}
    found = [
        HoldClient(name, answer.peer, answer.as_status(registration.name_in(name)))
        for name, answer in answers.items()
    ]
    if any(hold.status.state == UNRESPONSIVE for hold in found):
        claimed = claims.by_pid()
        found = [_with_claims(hold, claimed.get(hold.status.pid, [])) for hold in found]
    found = [_with_place(hold, found) for hold in found]
    last = "~"  # sorts after any time
    return sorted(found, key=lambda hold: (hold.status.started_at or last, hold.socket))


def _with_place(job: HoldClient, everybodys: list[HoldClient]) -> HoldClient:
    """A job that waits for a loan has its place from its lender."""
    if not job.status.borrows_from or job.status.phase is not Phase.QUEUED:
        return job
    for lender in (each.status for each in everybodys):
        if lender.uid == job.status.uid and job.status.pid in lender.waiting_pids:
            position = 1 + lender.waiting_pids.index(job.status.pid)
            return replace(job, status=replace(job.status, queue_position=position))
    return job


def _with_claims(hold: HoldClient, uuids: list[str]) -> HoldClient:
    """A hold that says nothing still has its claims, which tell its GPUs."""
    if hold.status.state != UNRESPONSIVE:
        return hold
    reason = "its program is too busy to answer just now"
    if _is_stopped(hold.status):
        reason = "its process is stopped"
    gpus = tuple(HeldGPU(uuid=uuid, state=UNRESPONSIVE, reason=reason) for uuid in uuids)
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
    return SettingsError(
        f"there is no hold or job {name!r}{hint or '; keep-gpu status lists them'}"
    )


def find(name: str) -> HoldClient:
    """The caller's hold of that name, or else the only one."""
    everybodys = find_all()
    found = [hold for hold in everybodys if is_named(hold.status, name)]
    if not found:
        raise no_such_hold(name, [hold.status for hold in everybodys])
    found = [hold for hold in found if hold.is_own] or found
    if len(found) > 1 and os.geteuid() == 0:
        choices = " or ".join(f"{hold.status.user}/{hold.status.name}" for hold in found)
        raise SettingsError(f"several users have a hold {name!r}; say {printable(choices)}")
    return found[0]


def client_of(hold: HoldStatus) -> HoldClient:
    """For a hold that the caller has just started."""
    peer = sockets.Peer(hold.pid, os.geteuid())
    for socket, listener in client.peers(registration.sockets_of(hold.name)).items():
        if listener == peer:
            return HoldClient(socket, peer, hold)
    raise HoldEndedError(f"{hold.label} has already ended")


def stop_own(reason: str | None = None) -> Iterator[tuple[HoldStatus, StopResult | KeepGPUError]]:
    """Stop the caller's holds, but no job that runs. One that fails does not spare the others."""
    own = [hold for hold in find_all() if hold.is_own]
    # Waiters go first, or they would take the GPUs that the others give up.
    for hold in sorted(own, key=lambda hold: hold.status.phase is not Phase.QUEUED):
        result: StopResult | KeepGPUError = StopResult.LEFT_RUNNING
        if not (hold.status.for_job and hold.status.state == "running"):
            try:
                result = hold.stop(reason)
            except KeepGPUError as error:
                result = error
        yield hold.status, result
