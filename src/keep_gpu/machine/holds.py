"""Find this machine's holds, and ask things of them."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from keep_gpu import errors
from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine.admission import claims
from keep_gpu.machine.ipc import client, sockets
from keep_gpu.machine.ipc.protocol import Message
from keep_gpu.machine.ipc.records import UNRESPONSIVE, HeldGPU, HoldRecord, read_record, text
from keep_gpu.system import processes
from keep_gpu.system.text import did_you_mean

FOLDER = "hold/"

_STATUS_SECONDS = 0.7
_EXIT_SECONDS = 2


def socket_name(hold_name: str) -> str:
    return f"{FOLDER}{os.getuid()}/{hold_name}"


class Entry(NamedTuple):
    socket: str
    record: HoldRecord

    @property
    def is_own(self) -> bool:
        return self.record.uid == os.getuid()

    def order(self, op: str, patience: float = 30, **arguments: object) -> Message:
        """Have the hold do something, and raise its own error if it refuses."""
        hold = self.record
        if hold.state == UNRESPONSIVE:
            if not self.is_own and os.geteuid() != 0:
                raise NotPermittedError(not_yours(hold.name, hold.user))
            raise KeepGPUError(
                f"{hold.name} does not answer: its process (pid {hold.pid or '?'}) is stopped or "
                "hung; resume it with kill -CONT, or end it with kill -KILL"
            )
        answer = client.ask([self.socket], {"op": op, **arguments}, patience).get(self.socket)
        if answer is None or (answer.hung_up and self.socket not in sockets.listening(FOLDER)):
            raise EndedError(f"{hold.name} has just ended")
        if answer.message is None:
            raise KeepGPUError(f"{hold.name} (pid {hold.pid or '?'}) did not answer")
        if problem := text(answer.message.get("error")):
            raise _ERRORS.get(str(answer.message.get("kind")), KeepGPUError)(problem)
        return answer.message

    def stop(self) -> bool:
        """End the hold, and return once its memory is free. False if a job keeps it alive."""
        process = processes.find(self.record.pid) if self.record.pid else None
        with suppress(EndedError):
            reply = self.order("stop")
            if reply.get("after_job"):
                return False
            if reply.get("exiting") and process:
                # The torch engine's context goes only with its process.
                deadline = time.monotonic() + _EXIT_SECONDS
                while process.is_running() and time.monotonic() < deadline:
                    time.sleep(0.005)
        return True


class EndedError(errors.NotObtainedError):
    """The hold was listed a moment ago, and is gone."""


_ERRORS: dict[str, type[KeepGPUError]] = {
    kind.__name__: kind for kind in (NotPermittedError, SettingsError, errors.NotObtainedError)
}


def not_yours(name: str, user: str | None) -> str:
    return f"{name} is {user or 'another user'}'s hold; only its owner or root may do that"


def holds() -> list[Entry]:
    """Everybody's holds, oldest first."""
    answers = client.ask(sockets.listening(FOLDER), {"op": "status"}, _STATUS_SECONDS)
    alive = sockets.listening(FOLDER) if any(each.hung_up for each in answers.values()) else answers
    entries = [
        Entry(name, read_record(answer, _name_in(name)))
        for name, answer in answers.items()
        if name in alive
    ]
    if any(entry.record.state == UNRESPONSIVE for entry in entries):
        entries = _with_claims(entries)
    return sorted(entries, key=lambda entry: (entry.record.started_at or "~", entry.socket))


def _name_in(socket: str) -> str:
    return socket.split("/")[2:3][0] if socket.count("/") > 1 else "?"


def _with_claims(entries: list[Entry]) -> list[Entry]:
    """A hold that says nothing still has its claims, whose credentials need no answer."""
    claimed: dict[int | None, list[HeldGPU]] = {}
    for name, answer in client.ask(sockets.listening(claims.FOLDER), {}, timeout=0).items():
        if answer.peer and answer.peer.pid:
            reason = "its process is stopped or hung"
            gpu = HeldGPU(uuid=claims.uuid_in(name), state=UNRESPONSIVE, reason=reason)
            claimed.setdefault(answer.peer.pid, []).append(gpu)
    return [
        entry._replace(record=replace(entry.record, gpus=tuple(claimed.get(entry.record.pid, ()))))
        if entry.record.state == UNRESPONSIVE
        else entry
        for entry in entries
    ]


def named(entries: Sequence[Entry], name: str) -> list[Entry]:
    """The holds called `NAME` or `USER/NAME`."""
    user, _, plain = name.rpartition("/")
    found = [
        entry for entry in entries if entry.record.name == plain and user in ("", entry.record.user)
    ]
    if not found:
        hint = did_you_mean(plain, (entry.record.name for entry in entries))
        raise SettingsError(f"there is no hold {name!r}{hint or '; keep-gpu status lists them'}")
    return found


def find(name: str) -> Entry:
    """The caller's hold of that name, or else the only one."""
    found = named(holds(), name)
    found = [entry for entry in found if entry.is_own] or found
    if len(found) > 1 and os.geteuid() == 0:
        choices = " or ".join(f"{entry.record.user}/{entry.record.name}" for entry in found)
        raise SettingsError(f"several users have a hold {name!r}; say {choices}")
    return found[0]
