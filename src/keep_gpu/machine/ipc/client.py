"""Ask many sockets at once, under one deadline."""

import selectors
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from keep_gpu.machine.ipc import protocol, sockets
from keep_gpu.machine.ipc.protocol import Message
from keep_gpu.machine.ipc.sockets import Peer

_BATCH = 512  # connections at a time, well within the usual limit of 1,024 open files


@dataclass
class Answer:
    peer: Peer | None = None  # even a stopped process has one, until its backlog is full
    message: Message | None = None
    hung_up: bool = False


def ask(names: Iterable[str], request: Message, timeout: float) -> dict[str, Answer]:
    """Each listener's answer, however partial. Names that nobody listens on are left out."""
    listed = list(names)
    batches = [listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH)]
    answers: dict[str, Answer] = {}
    for batch in batches:
        answers |= _ask_together(batch, request, time.monotonic() + timeout / len(batches))
    return answers


def _ask_together(names: list[str], request: Message, deadline: float) -> dict[str, Answer]:
    answers = {}
    with selectors.PollSelector() as selector, ExitStack() as connections:
        for name in names:
            try:
                connection = connections.enter_context(sockets.connect(name))
            except BlockingIOError:
                answers[name] = Answer()
                continue
            except OSError:
                continue
            answers[name] = answer = Answer(sockets.peer_of(connection))
            with suppress(OSError):  # shows below, as a hang-up
                protocol.send(connection, request)
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray(), answer))
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                connection, buffer, answer = key.data
                try:
                    answer.message = protocol.receive(connection, buffer)
                except OSError:
                    answer.hung_up = True
                if answer.hung_up or answer.message is not None:
                    selector.unregister(connection)
    return answers
