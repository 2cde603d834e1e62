"""The real server and page, on a machine that is made up instead of sampled."""

import asyncio
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from keep_gpu import occupancy
from keep_gpu.gpus.base import GPUProcess, Reading
from keep_gpu.gpus.detect import find_backend
from keep_gpu.ledger.recorder import Sample
from keep_gpu.machine.choice import Rules
from keep_gpu.machine.listing import listed
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.status import HeldGPU, HoldStatus, Phase
from keep_gpu.system.processes import Identity
from keep_gpu.system.threads import in_thread
from keep_gpu.units import format_time
from keep_gpu.web import serving
from keep_gpu.web.actions import Actions
from keep_gpu.web.serve_settings import ServeSettings
from keep_gpu.web.views import Live
from tests.support import GIB, ROOT, clean_environment
from tests.web import history

UIDS = {user: 1000 + place for place, user in enumerate(history.USERS)}


def within(seconds):
    return format_time(time.time() + seconds)


class Scene:
    """Put holds, jobs and processes on GPUs. The real `occupancy` says what they come to."""

    def __init__(self, gpus, uids=UIDS):
        self.devices, self.uids = history.devices(gpus), uids
        self.holds, self.asleep, self.errors, self.kept = [], {}, {}, {}
        self._processes, self._identities = [], {}

    def hold(self, who, gpus=(), gib=20, state="working", held=None, **fields):
        user, name = who.split("/")
        part = {"state": state, "held_bytes": gib * GIB, "own_utilization": 0} | (held or {})
        status = {
            "name": name,
            "user": user,
            "uid": self.uids[user],
            "pid": 4000 + len(self.holds),
            "phase": Phase.HOLDING,
            "version": "1",
            "started_at": within(-600),
            "gpus": tuple(HeldGPU(index=each, uuid=f"GPU-{each}", **part) for each in gpus),
        }
        self.holds.append(HoldStatus(**status | fields))
        return self.holds[-1]

    def job(self, who, gpus, **fields):
        return self.hold(who, gpus, 0, "yielded", phase=Phase.LENT, for_job=True, **fields)

    def waiter(self, who, gpus=(), **fields):
        line = fields.get("borrows_from")
        ahead = sum(each.is_waiting and each.borrows_from == line for each in self.holds)
        fields |= {"phase": Phase.QUEUED, "queue_position": ahead + 1}
        return self.hold(who, gpus, 0, "waiting", **fields)

    def process(self, who, gpu, gib, load=0, job=None):
        (user, name), pid = who.split("/"), 8000 + len(self._processes)
        self._processes.append((gpu, GPUProcess(pid, gib * GIB), load))
        ancestors = frozenset([job.pid] if job else [])
        self._identities[pid] = Identity(self.uids[user], user, name, within(-600), ancestors)

    def snapshot(self):
        return Snapshot(tuple(map(self._listed, self.devices)), tuple(self.holds), self.asleep)

    def _listed(self, gpu):
        there = [(each, load) for index, each, load in self._processes if index == gpu.index]
        parts = [(hold, held) for hold in self.holds for held in hold.gpus if held.uuid == gpu.uuid]
        claims = [hold for hold, held in parts if held.state not in ("waiting", "failed")]
        holding = [GPUProcess(hold.pid, held.held_bytes) for hold, held in parts if held.held_bytes]
        processes, load = (*holding, *(each for each, _ in there)), sum(each for _, each in there)
        reading = Reading(
            utilization=min(load, 100),
            free_bytes=max(0, gpu.total_bytes - sum(each.used_bytes for each in processes)),
            processes=processes,
            watts=75 + 4 * load,
        )
        if gpu.index in self.errors:
            reading = Reading(error=self.errors[gpu.index], lost=True)
        view = occupancy.view(gpu, reading, claims, self._identities, time.time())
        return listed(view, Rules(uid=0, pid=1), self.kept.get(gpu.index))


class Stage:
    def __init__(self, port, file):
        self.public_url, self._file = f"http://127.0.0.1:{port}/", file
        self.url = f"{self.public_url}#token=token"

    def show(self, machine):
        self._file.with_suffix(".new").write_bytes(pickle.dumps(machine))
        self._file.with_suffix(".new").replace(self._file)


@contextmanager
def staged(machine, ledger, **variables):
    file = ledger.with_name("machine.pickle")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stage, descriptor = Stage(listener.getsockname()[1], file), listener.fileno()
        stage.show(machine)
        argv = [sys.executable, "-m", __name__, str(descriptor), file, ledger]
        env = clean_environment() | variables
        with subprocess.Popen(argv, cwd=ROOT, env=env, pass_fds=[descriptor]) as process:
            try:
                yield stage
            finally:
                process.kill()


def _serve(descriptor, file, ledger):
    def sample():
        return Sample(pickle.loads(Path(file).read_bytes()), time.time(), {}, None)

    socket.gethostname = lambda: "gpu-box"
    settings = ServeSettings.parse(None, None, ledger, None, read_only=False, simulate=1)
    live, listener = Live(sample()), socket.socket(fileno=int(descriptor))
    app = serving._app(
        settings, live, Actions("token", 1, find_backend(1), {}, live), loopback=True
    )
    in_thread(lambda: asyncio.run(serving.answer(listener, app)))
    while True:
        time.sleep(0.1)
        live.publish(sample())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
