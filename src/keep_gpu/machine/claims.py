"""Claims on GPUs. Each is a socket in one of the GPU's numbered slots.

Binding is atomic, so two holds never win one slot, and a claim needs no answer to be seen:
it outlasts a hung holder and ends with a dead one.

Torch cannot close a context. A hold that gives one GPU back and lives on marks the context that it
leaves there with another socket, so that nobody takes it for work.
"""

import errno
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from keep_gpu.machine import client, protocol, sockets
from keep_gpu.machine.server import Server
from keep_gpu.status import HoldStatus, State

FOLDER = "gpu/"

_CONTEXTS = "gpu-context/"
_SLOTS = 256
_UNKNOWN_BYTES = 2**50  # a hold that does not answer may have been promised the whole card
_TIMEOUT_SECONDS = 0.3


def _uuid_in(name: str) -> str:
    return name.split("/")[1]


def _holders(names: list[str], timeout: float = _TIMEOUT_SECONDS) -> dict[str, HoldStatus]:
    answers = client.ask(names, protocol.GetStatus(), timeout)
    return {name: answer.as_status("?") for name, answer in answers.items()}


def by_pid() -> dict[int | None, list[str]]:
    """The UUIDs that each process has claimed, even if the process is hung."""
    claimed: dict[int | None, list[str]] = {}
    for name, peer in client.peers(sockets.listening(FOLDER)).items():
        if peer and peer.pid:
            claimed.setdefault(peer.pid, []).append(_uuid_in(name))
    return claimed


def promised_besides(pid: int | None) -> dict[str, int]:
    """What the other holds on that process's GPUs have been promised, by UUID."""
    peers = client.peers(sockets.listening(FOLDER))
    uuids = {_uuid_in(name) for name, peer in peers.items() if peer and peer.pid == pid}
    holds = _holders([name for name in peers if _uuid_in(name) in uuids])
    ours = {pid, *(loan.pid for hold in holds.values() if hold.pid == pid for loan in hold.loans)}
    promised: Counter[str] = Counter()
    for name, hold in holds.items():
        if hold.pid not in ours:
            here = [gpu.promised_bytes or 0 for gpu in hold.gpus if gpu.uuid == _uuid_in(name)]
            promised[_uuid_in(name)] += sum(here) if hold.phase else _UNKNOWN_BYTES
    return dict(+promised)  # without zeros


def _has_its_memory(hold: HoldStatus, uuid: str) -> bool:
    """A hold that grows has GPUs, but not yet the one that it has just claimed."""
    here = [gpu for gpu in hold.gpus if gpu.uuid == uuid and gpu.state != State.ALLOCATING]
    return hold.has_gpus and bool(here)


class ClaimReader:
    """Who has claimed what. A claimant that has said that it has its memory is not asked again."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], HoldStatus] = {}  # by the socket's name and inode
        self.idle_contexts: dict[str, list[int]] = {}  # pids by UUID, as of the last `read`

    def read(
        self, timeout: float = _TIMEOUT_SECONDS, afresh: bool = False
    ) -> dict[str, list[HoldStatus]]:
        """The holds on each GPU, by UUID. Only `afresh` are their promises up to date."""
        both = sockets.listening("gpu")
        present = {name: inode for name, inode in both.items() if name.startswith(FOLDER)}
        self.idle_contexts = {}
        for name, peer in client.peers(name for name in both if name.startswith(_CONTEXTS)).items():
            self.idle_contexts.setdefault(_uuid_in(name), []).append((peer and peer.pid) or 0)
        self._known = {
            key: hold
            for key, hold in self._known.items()
            if not afresh and key in present.items() and _has_its_memory(hold, _uuid_in(key[0]))
        }
        new = [name for name, inode in present.items() if (name, inode) not in self._known]
        for name, hold in _holders(new, timeout).items():
            self._known[name, present[name]] = hold
        claims: dict[str, list[HoldStatus]] = {}
        for (name, _), hold in self._known.items():
            claims.setdefault(_uuid_in(name), []).append(hold)
        return claims


def claim(server: Server, uuid: str, blocks: Callable[[HoldStatus], bool]) -> str | None:
    """Claim a GPU unless a hold that `blocks` us has. Returns the name to drop at release."""
    folder = f"{FOLDER}{uuid}/"
    for slot in range(_SLOTS):
        name = f"{folder}{slot}"
        try:
            server.listen(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            if any(map(blocks, _holder_in(name))):
                return None
            continue
        # Slots before ours may have been taken again since, and later ones by earlier sharers.
        others = _holders([other for other in sockets.listening(folder) if other != name])
        if not any(map(blocks, others.values())):
            return name
        server.drop(name)
        return None
    return None


def add(server: Server, uuid: str) -> None:
    """Claim a GPU that is already this user's to use, whoever else has a claim."""
    claim(server, uuid, blocks=lambda hold: False)


def mark_idle_context(server: Server, uuid: str) -> None:
    with suppress(OSError):  # it has been marked before
        server.listen(f"{_CONTEXTS}{uuid}/{os.getpid()}")


def _holder_in(name: str) -> list[HoldStatus]:
    if not (found := _holders([name])):
        time.sleep(0.02)  # bound, but not yet listening; or just gone
        found = _holders([name])
    return list(found.values())
