"""Who looks after the jobs in this user's spool: its dispatcher, their runners, and ourselves.

Whoever is about to move a job listens on a socket under the job's mark. So a job that is taken
and has no such socket has either had its end recorded, or been lost.
"""

import os
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import client, protocol, registration, requests, sockets
from keep_gpu.machine.protocol import Request
from keep_gpu.status import mark_of
from keep_gpu.storage import history, spool
from keep_gpu.storage.job import read_job
from keep_gpu.storage.spool import Stage
from keep_gpu.system import files, processes, spawn
from keep_gpu.system.records import Record
from keep_gpu.system.threads import best_effort

FOLDER = "dispatcher/"

_ATTENDANTS = "runner/"
_WAKE_SECONDS = 2
_RETRY_SECONDS = 0.02
_TURN_SECONDS = 5


def own_name() -> str:
    """One user may have several state folders and scopes, and so several spools."""
    return f"{zlib.crc32(os.fsencode(spool.folder().resolve() / spool.scope())):08x}"


def wake(timeout: float = _WAKE_SECONDS) -> None:
    """Return once the dispatcher has acted on the spool as it is now. It is started if need be."""
    deadline, owner = time.monotonic() + timeout, sockets.Peer(None, os.geteuid())
    with best_effort("starting the dispatcher of your waiting jobs"):
        while (left := deadline - time.monotonic()) > 0:
            names = registration.sockets_of(own_name(), FOLDER)
            answers = client.ask(names, requests.Wake(spool.is_readable()), left, only=owner)
            if any(answer.message is not None for answer in answers.values()):
                return
            if answers:  # it was ending
                time.sleep(_RETRY_SECONDS)
            else:
                _start()


def ask(name: str, request: Request, reply: type[Record], timeout: float) -> Record | None:
    """Of this user's dispatcher or deputy. `None` if there is none. Raises unless it answers."""
    owner = sockets.Peer(None, os.geteuid())
    for answer in client.ask(
        registration.sockets_of(name, FOLDER), request, timeout, owner
    ).values():
        return protocol.read_reply(reply, answer.message or {"error": "it did not answer"})
    return None


def place_of(job_id: str) -> requests.Place | None:
    """As a running dispatcher knows it, which saves listing the spool."""
    with suppress(KeepGPUError):
        return ask(own_name(), requests.Submitted(job_id), requests.Place, _WAKE_SECONDS)
    return None


def revive() -> None:
    """Start this user's dispatcher if there are jobs for it, as after it was killed."""
    if spool.ids(*Stage):
        with best_effort("starting the dispatcher of your waiting jobs"):
            if not registration.is_registered(own_name(), FOLDER):
                _start()


def deputy_name(login: str) -> str:
    return f"{own_name()}-{login}"


def appoint_deputy() -> None:
    """See that some process can start runners with this one's groups, limits and allocation."""
    with best_effort("starting a deputy for your waiting jobs"):
        if not registration.is_registered(deputy_name(processes.login()), FOLDER):
            _start("deputy")


def _start(role: str = "dispatcher") -> None:
    """Return once it listens, or has found that another one does."""
    log = files.state_folder() / "dispatcher.log"
    child = spawn.Child(f"keep_gpu.sweeps.{role}:main", role, None, log)
    child.receive()
    child.let_go()


def attend(job_id: str, role: str) -> socket.socket:
    """Until it is closed, no other process has that role for the job. Raises `OSError`."""
    return sockets.listen(f"{_ATTENDANTS}{mark_of(job_id)}/{role}")


def attendants() -> dict[str, set[str]]:
    """The roles of those who attend each job, by its mark."""
    roles: dict[str, set[str]] = {}
    for name in sockets.listening(_ATTENDANTS):
        mark, _, role = name.removeprefix(_ATTENDANTS).partition("/")
        roles.setdefault(mark, set()).add(role)
    return roles


def has_runner(job_id: str) -> bool:
    return bool(client.peers([f"{_ATTENDANTS}{mark_of(job_id)}/runner"]))


@contextmanager
def _alone(name: str) -> Iterator[None]:
    """Wait for any other process that is in such a block, but not long: anybody can bind a name."""
    deadline = time.monotonic() + _TURN_SECONDS
    with ExitStack() as bound:
        while time.monotonic() < deadline:
            with suppress(OSError):
                bound.enter_context(sockets.listen(name))
                break
            time.sleep(_RETRY_SECONDS)
        yield


def naming(name: str) -> AbstractContextManager[None]:
    """For a block that finds a job's name free and then takes it."""
    return _alone(f"naming/{own_name()}/{zlib.crc32(name.encode()):08x}")


def moving(job_id: str) -> AbstractContextManager[None]:
    """For a block that takes a waiting job, or puts it into another line."""
    return _alone(f"{_ATTENDANTS}{mark_of(job_id)}/mover")


def drop(job_id: str, outcome: str, exit_code: int, reason: str, cause: str | None = None) -> bool:
    """End a job that has not started. False if it has, or has ended already."""
    with moving(job_id):
        try:
            is_ours = spool.take(job_id)
        except OSError as error:
            raise KeepGPUError(f"cannot change {spool.folder()}: {error.strerror}") from None
        if is_ours:
            try:
                with suppress(FileNotFoundError, history.DamagedRecordError):
                    job = read_job(job_id)
                    record = job.record(detached=True)
                    job.record_end(history.not_started(record, outcome, exit_code, reason, cause))
            except OSError:  # a rename needs no room, and the dispatcher tries again
                spool.move(job_id, Stage.TAKEN, Stage.CANCELLED if cause else Stage.WAITING)
                if not cause:
                    raise
        return is_ours
