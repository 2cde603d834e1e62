"""One conversation with a machine's `keep-gpu peer`: lines of JSON, over ssh.

Nothing in it prompts, or waits without end.

The peer's lines have a mark, which tells them from whatever a login prints.

    the client's op    the peer's answer
    (none)             Hello
    status, usage      what those commands' --json has
    start              a StartProgress whenever there is news of the provisional hold
    renew              an empty StartProgress
    confirm            a StartProgress that is `confirmed`

A `Refusal` can take the place of any answer.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Literal

from keep_gpu.errors import UnavailableError
from keep_gpu.machine.protocol import NUMBER, Message, is_ours, read_reply
from keep_gpu.ssh.hosts import Host
from keep_gpu.status import HoldStatus
from keep_gpu.system import spawn
from keep_gpu.system.text import printable

COMMAND = "peer"
MARK = "@keep-gpu@"

RENEW_SECONDS = 1
OTHER_VERSION = "it has another version of keep-gpu; install the same one on both machines"
LEASE_SECONDS = 10  # a provisional hold that has not been renewed for this long ends

# `lapsed`: it was not renewed in time. `exists`: the user has something of that name already.
Stage = Literal["queued", "granted", "confirmed", "lapsed", "stopped", "exists"]

TIMEOUT_SECONDS = 15  # to log in and answer. On ROCm, that includes loading torch

_LONGEST_LINE = 32 * 2**20
_LAST_WORDS_SECONDS = 0.2  # a shared connection's master keeps ssh's streams open after its end

# What ssh adds after the real complaint of a jump host or a ProxyCommand.
_AFTERMATH = ("kex_exchange_identification", "Connection closed by UNKNOWN", "stdio forwarding")

_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",  # they would clash with those of the user's own session
    f"ConnectTimeout={TIMEOUT_SECONDS + 1}",  # should we be killed meanwhile
    "ControlMaster=no",  # the user's later sessions would end with ours. One that exists is used
    "RemoteCommand=none",
    "ServerAliveInterval=10",  # so that ssh ends by itself if we are killed on a dead link
)


@dataclass(frozen=True)
class Hello:
    uid: int
    boot_id: str | None = None
    protocol: int = NUMBER


def read_hello(message: Message) -> Hello:
    if not is_ours(message):
        raise UnavailableError(OTHER_VERSION)
    return read_reply(Hello, message)


@dataclass(frozen=True)
class StartProgress:
    stage: Stage | None = None
    hold: HoldStatus | None = None
    text: str = ""  # its summary or, without a stage, a warning


class ConnectionLostError(UnavailableError):
    """Unlike a machine's refusal, this says nothing of what it has done."""


class Connection:
    def __init__(
        self, host: Host, deliver: Callable[[Message | ConnectionLostError], None]
    ) -> None:
        """`deliver` gets each message on another thread, and at last the reason for the end."""
        self._host, self._deliver = host, deliver
        self._complaints: deque[str] = deque(maxlen=10)
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = process = _open(host)
        except OSError as error:
            deliver(ConnectionLostError(f"cannot run ssh here: {error.strerror}"))
            return
        readers = [
            threading.Thread(target=self._read_messages, args=[process.stdout], daemon=True),
            threading.Thread(target=self._read_complaints, args=[process.stderr], daemon=True),
        ]
        for reader in readers:
            reader.start()
        threading.Thread(target=self._await_end, args=[process, readers], daemon=True).start()

    def send(self, message: Message) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # its end is delivered
                self._process.stdin.write(f"{json.dumps(message)}\n".encode())
                self._process.stdin.flush()

    def hang_up(self) -> None:
        """The other side then ends in good order."""
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def close(self, deadline: float = 0) -> bool:
        """Hang up, and end ssh at this monotonic time. True if the other side ended by itself."""
        self.hang_up()
        if self._process is None:
            return True
        try:
            return self._process.wait(max(0.0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its ProxyCommand
            return False

    def _read_messages(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(_LONGEST_LINE):
                _, marked, text = line.partition(MARK.encode())
                if marked:
                    self._deliver(_decoded(text))

    def _read_complaints(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(1000):
                if text := line.decode(errors="replace").strip():
                    self._complaints.append(text)

    def _await_end(self, process: subprocess.Popen[bytes], readers: list[threading.Thread]) -> None:
        code = process.wait()
        for reader in readers:
            reader.join(_LAST_WORDS_SECONDS)
        self._deliver(ConnectionLostError(self._cause(code)))

    def _cause(self, code: int) -> str:
        if code == 2:  # it has no such command
            return OTHER_VERSION
        if code == 127:
            return f"{self._host.program} is not found there; give its path in the hosts file"
        lines = [each for each in self._complaints if not each.startswith(_AFTERMATH)]
        if code and (lines := lines or list(self._complaints)):
            return printable(lines[-1].removeprefix("ssh: ").rstrip("."), 200)
        return f"the connection has ended, with exit code {code}"


def _open(host: Host) -> subprocess.Popen[bytes]:
    if host.is_this_machine:
        argv = [sys.executable, "-m", "keep_gpu", COMMAND]
        environment = spawn.Install().starting(os.environ)
    else:
        remote = f"{host.quoted_program} {COMMAND}"
        argv = ["ssh", "-T", *(f"-o{each}" for each in _OPTIONS), "--", host.name, remote]
        environment = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
    return subprocess.Popen(
        argv,
        cwd="/" if host.is_this_machine else None,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # BatchMode does not reach a jump host, which needs a terminal
    )


def _decoded(text: bytes) -> Message:
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(text), dict):
            return message
    return {"error": "its answer makes no sense"}
