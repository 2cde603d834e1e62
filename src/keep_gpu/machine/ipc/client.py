"""Ask many sockets at once, under one deadline."""

import selectors
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from keep_gpu.machine.ipc import protocol, sockets
from keep_gpu.machine.ipc.protocol import Message, Request
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system.processes import user_name
from keep_gpu.system.records import read_record

_BATCH = 512  # connections at a time, well within the usual limit of 1,024 open files

# The first release tells only the state.
_PHASE_OF_STATE = {
    "waiting": Phase.QUEUED,
    "allocating": Phase.ALLOCATING,
    "holding": Phase.HOLDING,
    "running": Phase.LENT,
}


@dataclass
class Answer:
    peer: Peer | None = None  # even a stopped process has one, until its backlog is full
    message: Message | None = None
    hung_up: bool = False

    def as_status(self, fallback_name: str) -> HoldStatus:
        """The owner and pid are the kernel's word; all the rest is the hold's own."""
        status, peer = read_record(HoldStatus, self.message or {}), self.peer
        return replace(
            status,
            name=status.name or fallback_name,
            phase=status.phase or _PHASE_OF_STATE.get(status.state),
            pid=peer.pid if peer else None,
            uid=peer.uid if peer else None,
            user=user_name(peer.uid) if peer else None,
        )


def ask(
    names: Iterable[str], request: Request, timeout: float, only: Peer | None = None
) -> dict[str, Answer]:
    """Each listener's answer, however partial.

    Names that nobody listens on are left out, and with `only`, so are those of anybody else.
    """
    listed = list(names)
    batches = [listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH)]
    answers: dict[str, Answer] = {}
    for batch in batches:
        answers |= _ask_together(batch, request, time.monotonic() + timeout / len(batches), only)
    return answers


def peers(names: Iterable[str]) -> dict[str, Peer | None]:
    """Who listens on each name. The kernel tells that, so it needs no answer."""
    return {name: answer.peer for name, answer in ask(names, protocol.Status(), 0).items()}


def _ask_together(
    names: list[str], request: Request, deadline: float, only: Peer | None
) -> dict[str, Answer]:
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
            answer = Answer(sockets.peer_of(connection))
            if only not in (None, answer.peer):
                continue
            answers[name] = answer
            with suppress(OSError):  # shows below, as a hang-up
                protocol.send(connection, request.to_message())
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
