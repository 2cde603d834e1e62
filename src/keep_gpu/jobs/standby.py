"""Keep a job's GPUs claimed for as long as any of its processes runs, even once `run` has gone.

While `run` lives, the standby is only a shell that waits for it to go, with a copy of its claims.
Then it becomes this module, which takes the job's name and follows its processes.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace

from keep_gpu.errors import SettingsError
from keep_gpu.hold.answers import responder
from keep_gpu.hold.follower import LOOK_SECONDS
from keep_gpu.machine import claims, registration, requests
from keep_gpu.machine.handle import not_for_a_job
from keep_gpu.machine.protocol import Request
from keep_gpu.machine.queue import QueueReader
from keep_gpu.machine.requests import Stopped, StopResult
from keep_gpu.machine.server import Server
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import HoldStatus
from keep_gpu.system import spawn
from keep_gpu.system.leftovers import Leftovers
from keep_gpu.system.records import read_record
from keep_gpu.system.threads import in_thread


class Standby:
    def __init__(self, status: HoldStatus, mark: str, claim_descriptors: list[int]) -> None:
        script = 'read -r task; read ending; exec "$@" "$task" "$ending"'
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", sys.executable, "-m", __name__],
            cwd="/",
            env=spawn.Install().starting(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=claim_descriptors,
            start_new_session=True,
        )
        self.pid = self._shell.pid
        assert self._shell.stdin is not None
        self._shell.stdin.write(  # this will be on a command line, for all to see
            f"{json.dumps([asdict(status.public()), mark, claim_descriptors])}\n".encode()
        )
        self._shell.stdin.flush()

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()

    def take_over(self) -> None:
        """The job is over, so whatever still runs was only left in the background."""
        assert self._shell.stdin is not None
        self._shell.stdin.write(b"over")  # with no end of line, it waits until we have gone
        self._shell.stdin.flush()


def _stand_in(status: HoldStatus, mark: str, inherited_claims: list[int], is_over: bool) -> None:
    job = Leftovers(mark)
    if not (left := job.look_or("its processes")):
        return

    def describe() -> HoldStatus:
        reason = f"kept for {left}, left running by the job"
        gpus = tuple(replace(gpu, reason=reason) for gpu in status.gpus)
        return replace(status, reason=reason, gpus=gpus, timeout_at=None)  # `run` kept the time

    def obey(peer: Peer, request: Request) -> object:
        if not isinstance(request, requests.Stop) or request.is_for_later:
            raise not_for_a_job(status.name, request)
        if not request.by_name:
            return Stopped(StopResult.LEFT_RUNNING)
        return in_thread(stop)

    def stop() -> Stopped:
        Leftovers(mark).end()
        return Stopped(exiting=True)

    server = Server(responder(str(status.id), describe, obey))
    for gpu in status.gpus:
        claims.add(server, gpu.uuid)
    for descriptor in inherited_claims:  # these still name `run` as owner, and never answer
        os.close(descriptor)
    with suppress(SettingsError):  # a later job has the name by now
        registration.register(server, status.name)
    while left := job.look_or(left):
        with suppress(OSError):
            if is_over and job.are_dormant() and _is_waited_for(status):
                break
        time.sleep(LOOK_SECONDS)
    server.close()


def _is_waited_for(status: HoldStatus) -> bool:
    uuids = {gpu.uuid for gpu in status.gpus}
    return any(each.wants & uuids for each in QueueReader().ahead_of(None, afresh=True))


if __name__ == "__main__":
    described, job_mark, descriptors = json.loads(sys.argv[1])
    _stand_in(read_record(HoldStatus, described), job_mark, descriptors, bool(sys.argv[2]))
