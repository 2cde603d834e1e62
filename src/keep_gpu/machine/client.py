"""Ask many sockets at once, under one deadline."""

import os
import resource
import selectors
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import protocol, sockets
from keep_gpu.machine.protocol import Message, Request
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import HoldStatus
from keep_gpu.system.processes import user_name
from keep_gpu.system.records import read_record

_MOST_AT_ONCE = 512
_RETRY_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 86400  # poll() takes no endless timeout


@dataclass
class Answer:
    peer: Peer | None = None  # even a stopped process has one, until its backlog is full
    message: Message | None = None
    hung_up: bool = False

    def as_status(self, fallback_name: str) -> HoldStatus:
        """The answer as a status. Owner and pid come from the kernel, the rest from the hold."""
        message, peer = self.message or {}, self.peer
        if self.message is not None and not protocol.is_ours(message):
            message = {"version": str(message.get("version") or "unknown")}
        status = read_record(HoldStatus, message)
        return replace(
            status,
            name=status.name or fallback_name,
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
    answers: dict[str, Answer] = {}
    size = _connections_at_once() if len(listed) > 1 else 1
    for start in range(0, len(listed), size):
        answers |= _ask_together(listed[start : start + size], request, timeout, only)
    return answers


def _connections_at_once() -> int:
    """Half of the descriptors that are left, since other threads need some too."""
    left = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))
    return max(1, min(left // 2, _MOST_AT_ONCE))


def peers(names: Iterable[str]) -> dict[str, Peer | None]:
    """Who listens on each name. The kernel tells that, so it needs no answer."""
    return {name: answer.peer for name, answer in ask(names, protocol.GetStatus(), 0).items()}


def _ask_together(
    names: list[str], request: Request, timeout: float, only: Peer | None
) -> dict[str, Answer]:
    answers, deadline = {name: Answer() for name in names}, time.monotonic() + timeout
    with selectors.PollSelector() as selector, ExitStack() as connections:

        def send(name: str) -> bool:
            """False if its backlog is full, as while somebody floods it."""
            try:
                connection = connections.enter_context(sockets.connect(name))
            except BlockingIOError:
                return False
            except ConnectionRefusedError:
                del answers[name]
                return True
            except OSError as error:
                raise KeepGPUError(f"cannot ask this machine's holds: {error.strerror}") from None
            answers[name].peer = peer = sockets.peer_of(connection)
            if only is None or only.may_be(peer):
                with suppress(OSError):  # shows below, as a hang-up
                    protocol.send(connection, request.to_message())
                selector.register(connection, selectors.EVENT_READ, (answers[name], bytearray()))
            else:
                del answers[name]
            return True

        unsent = [name for name in names if not send(name)]
        while (unsent or selector.get_map()) and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(
                _RETRY_SECONDS if unsent else min(left, _LONGEST_POLL_SECONDS)
            ):
                if _receive(key.fileobj, *key.data):
                    selector.unregister(key.fileobj)
            unsent = [name for name in unsent if not send(name)]
    return answers


def _receive(connection: Any, answer: Answer, buffer: bytearray) -> bool:
    """True once there is no more to come."""
    try:
        answer.message = protocol.receive(connection, buffer)
    except OSError:
        answer.hung_up = True
    return answer.hung_up or answer.message is not None
