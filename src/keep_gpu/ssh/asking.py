"""Ask every machine the same question at once. One that fails hides no other."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.machine.protocol import Message
from keep_gpu.ssh.connection import (
    Connection,
    ConnectionLostError,
    Hello,
    read_hello,
)
from keep_gpu.ssh.hosts import Host
from keep_gpu.ssh.login import TIMEOUT_SECONDS
from keep_gpu.status import HoldStatus
from keep_gpu.system.records import read_record
from keep_gpu.system.text import first_line, printable
from keep_gpu.system.threads import Mailbox, in_thread
from keep_gpu.units import format_duration

STATUS = {"op": "status"}
_LOOK_SECONDS = 0.1
_WATCH_SECONDS = 2
_RECONNECT_SECONDS = 10


@dataclass(frozen=True)
class Machine:
    gpus: tuple[ListedGPU, ...] = ()
    holds: tuple[HoldStatus, ...] = ()


class HostAnswer(NamedTuple):
    host: Host
    error: str | None = None
    hello: Hello | None = None
    content: Message | None = None

    @property
    def machine(self) -> Machine:
        return read_record(Machine, self.content or {})


class Session:
    """Questions to one machine, one after another. For one thread."""

    def __init__(self, host: Host) -> None:
        self._inbox: Mailbox[Message | ConnectionLostError] = Mailbox(100)
        self._connection = Connection(host, self._inbox.put)
        self.host, self.hello = host, Hello(uid=-1)

    def ask(self, question: Message) -> HostAnswer:
        self._asked_at = time.monotonic()
        try:
            if self.hello.uid < 0:
                self.hello = read_hello(self._receive())
            self._connection.send(question)
            return HostAnswer(self.host, None, self.hello, self._receive())
        except (KeepGPUError, ValueError) as error:
            return HostAnswer(self.host, printable(first_line(error), 300))

    def _receive(self) -> Message:
        while (message := self._inbox.get(_LOOK_SECONDS)) is None:
            if time.monotonic() - max(self._asked_at, self._connection.began_at) > TIMEOUT_SECONDS:
                raise ConnectionLostError(f"no answer within {format_duration(TIMEOUT_SECONDS)}")
        if isinstance(message, ConnectionLostError):
            raise message
        if error := message.get("error"):
            raise KeepGPUError(error)
        return message

    def close(self) -> None:
        self._connection.close()


def ask_all(hosts: Sequence[Host], question: Message) -> list[HostAnswer]:
    """In the order of the hosts. A machine that is listed under two names answers once."""
    sessions = [Session(host) for host in hosts]
    try:
        asked = [in_thread(partial(each.ask, question)) for each in sessions]
        answers = [each.result() for each in asked]
    finally:
        for session in sessions:
            session.close()
    first_names: dict[str, str] = {}
    for place, answer in enumerate(answers):
        if answer.hello and answer.hello.machine_id:
            name = first_names.setdefault(answer.hello.machine_id, answer.host.name)
            if name != answer.host.name:
                answers[place] = HostAnswer(answer.host, f"it is the same machine as {name}")
    return answers


@contextmanager
def watching(hosts: Sequence[Host]) -> Iterator[dict[Host, HostAnswer]]:
    """Each machine's status, which threads keep fresh."""
    latest = {host: HostAnswer(host, "connecting") for host in hosts}
    sessions, over = {host: Session(host) for host in hosts}, threading.Event()

    def follow(host: Host) -> None:
        while not over.is_set():
            latest[host] = answer = sessions[host].ask(STATUS)
            if answer.error:
                sessions[host].close()
                if not over.wait(_RECONNECT_SECONDS):
                    sessions[host] = Session(host)
            else:
                over.wait(_WATCH_SECONDS)

    for host in hosts:
        in_thread(partial(follow, host))
    try:
        yield latest
    finally:
        over.set()
        for session in sessions.values():
            session.close()
