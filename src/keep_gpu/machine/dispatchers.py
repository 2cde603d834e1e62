"""Reach the dispatchers, which speak for the jobs that wait in users' spools."""

import os
import time
import zlib
from contextlib import suppress

from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import registration, spool
from keep_gpu.machine.ipc import client, protocol, sockets
from keep_gpu.machine.spool import Stage
from keep_gpu.system import files
from keep_gpu.system.best_effort import best_effort
from keep_gpu.system.records import read_record

FOLDER = "dispatcher/"

_LIST_SECONDS = 2
_RETRY_SECONDS = 0.05
_SETTLE_SECONDS = 120  # the end of a hold may leave thousands of records to write

# The last list of each, which stays valid until its dispatcher says otherwise.
_lists: dict[str, protocol.WaitingJobs] = {}


def own_name() -> str:
    """One user may have several state folders and scopes, and so several spools."""
    return f"{zlib.crc32(os.fsencode(spool.folder() / spool.scope())):08x}"


def ask_own(request: protocol.Request, timeout: float) -> protocol.Message | None:
    """The reply of this user's dispatcher, which is started if need be. `None` if it is late."""
    deadline, owner = time.monotonic() + timeout, sockets.Peer(None, os.geteuid())
    while (left := deadline - time.monotonic()) > 0:
        answers = client.ask(registration.sockets_of(own_name(), FOLDER), request, left, only=owner)
        if replies := [each.message for each in answers.values() if each.message is not None]:
            return replies[0]
        if answers:  # it is slow, or it was ending
            time.sleep(_RETRY_SECONDS)
        else:
            _start()
    return None


def _start() -> None:
    """Return once it listens, or has found that another one does."""
    from keep_gpu.system import detach  # most submissions find the dispatcher running

    log = files.state_folder() / "dispatcher.log"
    child = detach.Child("keep_gpu.sweeps.dispatcher:main", "dispatcher", None, log)
    try:
        child.receive()
    finally:
        child.let_go()


def revive() -> None:
    """Start this user's dispatcher if there are jobs for it, as after it was killed."""
    if spool.ids(Stage.WAITING, Stage.TAKEN):
        with best_effort("starting the dispatcher of your waiting jobs"):
            if not registration.is_registered(own_name(), FOLDER):
                _start()


def wake() -> None:
    """Tell this user's dispatcher to look at the spool now."""
    with suppress(KeepGPUError):
        ask_own(protocol.Wake(), _LIST_SECONDS)


def settle() -> None:
    """Return once the records say of each job that will not run that it has not."""
    if spool.ids(Stage.WAITING, Stage.TAKEN):
        ask_own(protocol.Settle(), _SETTLE_SECONDS)


def waiting_jobs(socket: str) -> tuple[sockets.Peer | None, tuple[protocol.WaitingJob, ...] | None]:
    """Whose dispatcher it is, and its jobs in order. `None` for those if it does not answer."""
    known, jobs = _lists.get(socket, protocol.WaitingJobs()), list[protocol.WaitingJob]()
    while True:
        request = protocol.ListWaiting(jobs[-1].id if jobs else "", "" if jobs else known.version)
        answer = client.ask([socket], request, _LIST_SECONDS).get(socket)
        if answer is None or answer.hung_up:  # it has just ended
            return None, ()
        if answer.message is None:
            return answer.peer, None
        page = read_record(protocol.WaitingJobs, answer.message)
        if not jobs and page.version == known.version:
            return answer.peer, known.jobs
        if not jobs:
            known = page
        jobs += page.jobs
        if not (page.more and page.jobs) or len(jobs) >= protocol.MOST_WAITING:
            _lists[socket] = protocol.WaitingJobs(tuple(jobs), version=known.version)
            return answer.peer, tuple(jobs)
