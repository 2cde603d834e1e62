"""One handle for a hold or a job, living or ended. `directory` finds one by its name."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NotObtainedError,
    NotPermittedError,
    SettingsError,
)
from keep_gpu.machine import client, limits, protocol, registration, requests, sockets, spool_access
from keep_gpu.machine.protocol import Request
from keep_gpu.machine.requests import Stopped
from keep_gpu.machine.roster import STATUS_SECONDS, is_stopped, read_waiting
from keep_gpu.status import HoldStatus, Phase, how_it_ended, name_in
from keep_gpu.storage import history, outcomes, spool
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.system import files, processes
from keep_gpu.system.records import Record
from keep_gpu.system.text import printable

ORDER_SECONDS = 30
POLL_SECONDS = 0.1

_EXIT_SECONDS = 2
_RECORD_SECONDS = 1  # a record is written a moment after its hold or job is listed
_REVIVE_SECONDS = 2
_CHUNK_BYTES = 64 * 1024


class NoAnswerError(KeepGPUError):
    """The hold's process is there, but said nothing in time."""


class WaitTimeoutError(NotObtainedError):
    """It is still going on."""


class Handle:
    """One hold or job, and never a later one of the same name.

    A job keeps its id as it passes from the spool to its runner, and from there to the history.
    """

    def __init__(self, seen: HoldStatus, socket: str | None = None) -> None:
        self.seen, self.socket = seen, socket  # as they were when it was found
        self.id, self.name = seen.id, seen.name
        self.other_host: str | None = None  # the machine that has it, if it is not this one
        self._revived_at = time.monotonic()

    @classmethod
    def of(cls, own_id: str) -> "Handle":
        uid = os.getuid()
        return cls(
            HoldStatus(id=own_id, name=name_in(own_id), uid=uid, user=processes.user_name(uid))
        )

    @property
    def is_own(self) -> bool:
        return self.seen.uid == os.getuid()

    # Asking its process

    def ask(self, request: Request, reply: type[Record], timeout: float = ORDER_SECONDS) -> Record:
        """Raises its own error if it refuses, and `HoldEndedError` if it has no process."""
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

    @property
    def _who(self) -> str:
        return f"{self.seen.label} (pid {self.seen.pid or '?'})"

    def _check_can_answer(self) -> None:
        """Spare the caller a long wait in vain. A hold that is only busy will get round to it."""
        hold = self.seen
        if hold.phase is None and not self.is_own and os.geteuid() != 0:
            raise not_yours(hold)
        if hold.is_of_other_version:
            raise other_version(hold)
        if hold.phase is None and is_stopped(hold):
            raise NoAnswerError(
                f"{self._who} does not answer: its process is stopped; resume it with kill -CONT, "
                "or end it with kill -KILL"
            )

    def _send(self, request: Request, timeout: float) -> client.Answer:
        answers = self._ask_sockets(replace(request, to=self.id), timeout)
        if answers and answers[0].hung_up:
            time.sleep(POLL_SECONDS)  # a process that is killed closes one socket after another
            answers = answers if self._ask_sockets(protocol.GetStatus(), 0) else []
        if not answers:
            raise HoldEndedError(f"{self.seen.label} has ended")
        return answers[0]

    def _ask_sockets(self, request: Request, timeout: float) -> list[client.Answer]:
        seen = self.seen
        names = {self.socket} if self.socket else set()
        if seen.for_job or not names:  # a job may have another process by now
            names.update(registration.sockets_of(self.name, uid=seen.uid))
        owner = sockets.Peer(None if seen.for_job else seen.pid, seen.uid or 0)
        answers = client.ask(names, request, timeout, only=owner)
        for name, answer in answers.items():
            self.socket, answer.peer = name, answer.peer or owner
        return list(answers.values())

    def status(self, timeout: float = STATUS_SECONDS) -> HoldStatus:
        """It has no phase if it does not answer in time. Raises `HoldEndedError`."""
        waited = self._is_in_spool()  # first, since a job moves on from there to its runner
        try:
            answer = self._send(protocol.GetStatus(), timeout)
            if (answer.message or {}).get("kind") == HoldEndedError.__name__:
                raise HoldEndedError(f"{self.seen.label} has ended")  # a later one has its name
        except HoldEndedError:
            if waited:
                with suppress(FileNotFoundError):  # it was refused, and has left no trace
                    return read_waiting(str(self.id))
            raise
        status = answer.as_status(self.name)
        self.id = self.id or status.id
        return status

    def _is_in_spool(self) -> bool:
        may_be_a_job = self.seen.for_job or self.seen.phase is None
        with suppress(OSError, KeepGPUError):  # then nothing can have been submitted
            return bool(self.id and self.is_own and may_be_a_job and spool.is_waiting(self.id))
        return False

    def answering(self) -> "Handle":
        """With `seen` up to date, for a caller that acts on it. Raises `NoAnswerError`."""
        for timeout in (STATUS_SECONDS, ORDER_SECONDS):
            hold = Handle(self.status(timeout), self.socket)
            hold._check_can_answer()
            if hold.seen.phase:
                return hold
        raise NoAnswerError(f"{self._who} does not answer")

    # Steering

    def extend(self, seconds: float) -> HoldStatus:
        limit = limits.current().duration if self.is_own else None
        self.order(requests.Extend(seconds, limit), protocol.Done)
        return self.answering().seen

    def order(
        self, request: Request, reply: type[Record], timeout: float = ORDER_SECONDS
    ) -> Record:
        """As `ask`, for what only a hold can do. A job may have no process to refuse it."""
        if self.seen.for_job and self.is_own:
            raise not_for_a_job(self.seen.label, request)
        return self.ask(request, reply, timeout)

    def stop(self, request: requests.Stop) -> Stopped:
        """Unless that is for later, end it and return once its memory is free."""
        if request.is_for_later:
            return self.order(request, Stopped)
        was_dropped = self._drop(request)
        try:
            return self._stop_process(request)
        finally:
            if was_dropped:
                spool_access.wake()

    def _drop(self, request: requests.Stop) -> bool:
        reason = request.words(processes.user_name(os.getuid()))
        cause = outcomes.cause_of_stop(request.by_name)
        return self._is_in_spool() and spool_access.drop(
            str(self.id), "cancelled", 128 + signal.SIGTERM, reason, cause
        )

    def _stop_process(self, request: requests.Stop) -> Stopped:
        process = processes.find(self.seen.pid) if self.seen.pid else None
        try:
            reply = self.ask(request, Stopped)
        except HoldEndedError:
            return Stopped()
        if reply.exiting and process:  # the torch engine's context goes only with its process
            deadline = time.monotonic() + _EXIT_SECONDS
            while not process.has_ended() and time.monotonic() < deadline:
                time.sleep(0.005)
        return reply

    # Waiting. Deadlines are on the monotonic clock, and raise `WaitTimeoutError`.

    def wait_until(
        self, condition: Callable[[HoldStatus], bool], deadline: float = math.inf
    ) -> HoldStatus:
        """Raises `HoldEndedError` if it ends first. A hold that does not answer is waited for."""
        while True:
            # One connection for a whole silence, since a stopped hold's backlog has an end.
            status = self.status(max(STATUS_SECONDS, deadline - time.monotonic()))
            if condition(status):
                return status
            if status.is_of_other_version:
                raise other_version(status)
            if status.has_given_way and self.is_own:  # so its owner is back
                with suppress(NoAnswerError):
                    self.ask(requests.Reclaim(), protocol.Done)
            state = "waiting" if status.is_waiting else status.state
            self._pause(deadline, f"is still {state}" if status.phase else "does not answer")

    def wait_until_held(self, deadline: float = math.inf) -> HoldStatus:
        return self.wait_until(lambda status: status.has_gpus, deadline)

    def wait_for_all_gpus(self, deadline: float = math.inf) -> HoldStatus:
        """For a hold: also for the GPUs that a resize has queued for."""
        status = self.wait_until(lambda status: status.has_gpus and not status.for_job, deadline)
        if status.growing_since:
            status = self.wait_until(lambda it: it.has_gpus and not it.growing_since, deadline)
            if status.growth_error:
                raise NotObtainedError(f"{status.label} cannot grow: {status.growth_error}")
        return status

    def wait(self, deadline: float = math.inf) -> HoldStatus | HistoryRecord:
        """Until a hold has its GPUs or a job has ended. Raises if a hold has ended without them."""
        while True:
            record = self.record()
            if record and record.kind == "job" and record.outcome != history.LOST:
                if record.is_over:
                    return record
            elif record and self.other_host and not record.is_over:  # only its machine can tell
                raise SettingsError(is_on(self.name, self.other_host))
            else:
                with suppress(HoldEndedError):  # a lost job's processes may still run
                    return self.wait_for_all_gpus(deadline)
                if (record := self.record()) is None:
                    raise HoldEndedError(f"{self.name} has ended, and left no record of how")
                if record.kind == "hold" and record.is_over and not record.started_at:
                    how = how_it_ended(record.outcome, record.reason)
                    never = "" if record.exit_code else ", and never got its GPUs"
                    raise HoldEndedError(f"{self.name} {how}{never}")
                if record.is_over or (record.kind == "hold" and record.started_at):
                    return record
            self._pause(deadline, f"is still {record.outcome}")

    def _pause(self, deadline: float = math.inf, state: str = "") -> None:
        if time.monotonic() >= deadline:
            raise WaitTimeoutError(f"time is up, and {self.seen.label} {state}")
        time.sleep(POLL_SECONDS)
        if time.monotonic() - self._revived_at > _REVIVE_SECONDS:  # or we might wait for ever
            spool_access.revive()
            self._revived_at = time.monotonic()

    # What it has left

    def record(self) -> HistoryRecord | None:
        """`None` for another user's, or if it has none yet."""
        found = history.read(self.id) if self.id and self.is_own else None
        return found and found.record

    def ending(self) -> tuple[str | None, str | None] | None:
        """The cause and reason of one's own hold's end. `None` while it is yet to tell."""
        with suppress(HoldEndedError):
            status = self.status()
            return (status.cause, status.reason) if status.cause else None
        if (record := self.record()) is None:
            return None, None
        return (record.outcome, record.reason) if record.is_over else None

    def log_path(self) -> Path:
        if not self.is_own:
            raise not_yours(self.seen)
        deadline = time.monotonic() + _RECORD_SECONDS
        while not (record := self.record()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if record is None:
            raise KeepGPUError(f"{self.name} has no record or log in {files.state_folder()}")
        if record.log is None:
            raise SettingsError(f"{self.name} ran in the foreground, so it has no log")
        return Path(record.log)

    def log(self, follow: bool = False, last_lines: int | None = None) -> Iterator[bytes]:
        """Its log in pieces. With `follow`, what is added too, until it has ended."""
        path = self.log_path()
        try:
            with path.open("rb") as file:
                if last_lines is not None:
                    yield b"".join(deque(file, maxlen=last_lines))
                while True:
                    goes_on = follow and (record := self.record()) and not record.is_over
                    while chunk := file.read(_CHUNK_BYTES):
                        yield chunk
                    if not goes_on:
                        break
                    self._pause()
        except OSError as error:
            raise KeepGPUError(f"cannot read {path}: {error.strerror}") from None


def stop_each(
    found: Sequence[Handle], request: requests.Stop
) -> list[tuple[HoldStatus, Stopped | KeepGPUError]]:
    """One that fails does not spare the others."""

    def stop(hold: Handle) -> tuple[HoldStatus, Stopped | KeepGPUError]:
        try:
            if request.is_for_later:
                return hold.seen, hold.stop(request)
            if not hold._drop(request):
                hold = hold.answering()  # what a hold leaves may have changed since it was listed
            return hold.seen, hold._stop_process(request)
        except HoldEndedError as error:
            return hold.seen, error if request.is_for_later else Stopped()
        except KeepGPUError as error:
            return hold.seen, error

    # Waiters go first, from the back, or each would start in the place of the one before.
    waiting = [stop(hold) for hold in reversed(found) if hold.seen.phase is Phase.QUEUED]
    if any(status.for_job for status, _ in waiting) and spool.ids(*spool.Stage):
        spool_access.wake()
    return waiting + [stop(hold) for hold in found if hold.seen.phase is not Phase.QUEUED]


def not_yours(hold: HoldStatus) -> NotPermittedError:
    owner = hold.user or "another user"
    kind = "job" if hold.for_job else "hold"
    return NotPermittedError(
        f"{hold.label} is {owner}'s {kind}; only its owner or root may do that"
    )


def not_for_a_job(name: str, request: Request) -> KeepGPUError:
    match request:
        case requests.Stop(when_done=when_done):
            flag = "--when-done" if when_done else "--in"
            return SettingsError(f"{name} is a job, and {flag} is for holds")
        case requests.Extend():
            return SettingsError(f"{name} lasts as long as its job, and has no expiry to move")
        case requests.Resize():
            return SettingsError(f"{name} is a job, and only a hold can be resized")
    return NotObtainedError(f"{name} belongs to another job")


def other_version(hold: HoldStatus) -> KeepGPUError:
    return KeepGPUError(
        f"{hold.label} runs another version of keep-gpu ({printable(hold.version or '?', 20)})\n"
        f"Restart it: end it with `kill {hold.pid or 'PID'}`, and start it again."
    )


def is_on(name: str, host: str) -> str:
    """Only that machine can tell whether it still runs."""
    return (
        f"{name} is on {host}, unless it was lost there\nCheck with: keep-gpu status --hosts {host}"
    )
