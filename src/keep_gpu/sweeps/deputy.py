"""Start the runners of one login's jobs, where the dispatcher is another login's.

A process cannot give its child other groups, higher limits or another cgroup than its own.
"""

import os
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

from keep_gpu.errors import NotPermittedError, SettingsError
from keep_gpu.machine import protocol, registration, requests, spool_access
from keep_gpu.machine.server import Server
from keep_gpu.machine.sockets import Peer
from keep_gpu.storage import spool
from keep_gpu.storage.job import read_job
from keep_gpu.sweeps import submission
from keep_gpu.system import processes, spawn
from keep_gpu.system.records import read_record
from keep_gpu.system.threads import in_thread

_LOOK_SECONDS = 1
_BLIND_SECONDS = 60  # after that long without the spool, its login has lost the home for good


def main(task: None, send: spawn.Send) -> None:
    os.chdir("/")
    login = processes.login()
    while True:
        with closing(Server(_respond)) as server:
            try:
                registration.register(server, spool_access.deputy_name(login), spool_access.FOLDER)
            except SettingsError:  # another one was quicker
                return
            finally:
                send("ready")
            _outlast_jobs_of(login)
        if not _last_job_of(login):  # one may have come just before our socket closed
            return


def _outlast_jobs_of(login: str) -> None:
    job_id, seen_at = None, time.monotonic()
    while time.monotonic() - seen_at < _BLIND_SECONDS:
        time.sleep(_LOOK_SECONDS)
        try:
            if not (job_id and spool.is_waiting(job_id)) and not (job_id := _last_job_of(login)):
                return
        except OSError:
            continue
        seen_at = time.monotonic()


def _last_job_of(login: str) -> str | None:
    own = [each for each in spool.entries() if each.login == login]
    return next((each.id for each in reversed(own) if each.stage is spool.Stage.WAITING), None)


def _respond(peer: Peer, message: protocol.Message) -> Future[None]:
    if peer.uid != os.geteuid():
        raise NotPermittedError("this is another user's deputy")
    request = read_record(requests.StartRunner, message)

    def start() -> None:
        job = read_job(request.job_id)
        submission.start_runner(replace(job, install=None) if request.with_our_install else job)

    return in_thread(start)
