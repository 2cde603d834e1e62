"""The real command and the real client, always pointed at the fake."""

import gc
import importlib
import multiprocessing
import os
import pty
import socket
import sys
import threading
from contextlib import suppress

import pytest

from keep_gpu.__main__ import main
from tests.runpod.fake import KEY, FakeRunPod
from tests.support import until

PATIENCE_SECONDS = 60


def _become_the_command(arguments, env, *streams):
    gc.freeze()  # or each collection would copy the test process's memory
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    sys.stdin, sys.stdout, sys.stderr = (os.fdopen(*each) for each in enumerate("rww"))
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["keep-gpu", "runpod", *map(str, arguments)]
    main()


class Command:
    """A running `keep-gpu runpod`. On a terminal, all that it prints is in `out`.

    It is forked, as a new Python would spend most of a test on imports.
    """

    def __init__(self, arguments, env, terminal):
        self._captured = {"out": b"", "err": b""}
        (out, stdout), (err, stderr) = pty.openpty() if terminal else os.pipe(), os.pipe()
        self._keyboard = out
        with open(os.devnull) as nothing:
            streams = [stdout] * 3 if terminal else [nothing.fileno(), stdout, stderr]
            self.process = multiprocessing.get_context("fork").Process(
                target=_become_the_command, args=(arguments, env, *streams)
            )
            self.process.start()
        os.close(stdout)
        os.close(stderr)
        self._readers = [
            threading.Thread(target=self._capture, args=each, daemon=True)
            for each in [("out", out), ("err", err)]
        ]
        for reader in self._readers:
            reader.start()

    def _capture(self, name, descriptor):
        with suppress(OSError):  # how a terminal reports its end
            while data := os.read(descriptor, 65536):
                self._captured[name] += data
        os.close(descriptor)

    @property
    def out(self):
        return self._captured["out"].decode(errors="replace")

    @property
    def err(self):
        return self._captured["err"].decode(errors="replace")

    def expect(self, text):
        until(lambda: text in self.out + self.err or not self._readers[0].is_alive())
        if text not in self.out + self.err:
            self.finish()
        assert text in self.out + self.err

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def finish(self, signal=None):
        if signal:
            os.kill(self.process.pid, signal)
        self.process.join(PATIENCE_SECONDS)
        self.code = self.process.exitcode
        assert self.code is not None, self.out + self.err
        for reader in self._readers:
            reader.join(PATIENCE_SECONDS)
        assert KEY not in self.out + self.err  # so every test checks it
        return self


@pytest.fixture
def runpod():
    pytest.importorskip("httpx")
    pytest.importorskip("dotenv")
    fake = FakeRunPod()
    yield fake
    fake.close()


@pytest.fixture
def start(runpod):
    """Start the command. Keywords in capitals set variables, or with `None` unset them."""
    for name in ("httpcore", "keep_gpu.cli.app", "keep_gpu.runpod.runpod_commands"):
        importlib.import_module(name)  # once, before any fork
    started = []

    def start(*arguments, terminal=False, **variables):
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and not name.startswith("KEEP_GPU_")
        }
        env |= {"RUNPOD_API_KEY": KEY, "RUNPOD_API_BASE_URL": runpod.url, **variables}
        env |= {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
        assert env["RUNPOD_API_BASE_URL"], "the default address is the real service"
        env = {name: value for name, value in env.items() if value is not None}
        started.append(Command(arguments, env, terminal))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.join()


@pytest.fixture
def run(start):
    return lambda *arguments, **variables: start(*arguments, **variables).finish()


@pytest.fixture
def make_client(runpod):
    from keep_gpu.runpod.rest import Account, Client

    return lambda url=runpod.url, **options: Client(Account(KEY, url), **options)


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def closed_port_url():
    """An address that is ours for the test, and refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
