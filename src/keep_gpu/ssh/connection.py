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

import errno
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Literal

from keep_gpu.errors import UnavailableError
from keep_gpu.machine.protocol import NUMBER, Message, is_ours, read_reply
from keep_gpu.ssh.hosts import Host
from keep_gpu.ssh.login import Route
from keep_gpu.status import HoldStatus
from keep_gpu.system import spawn
from keep_gpu.system.text import printable
from keep_gpu.system.threads import in_thread

COMMAND = "peer"
MARK = "@keep-gpu@"

RENEW_SECONDS = 1
OTHER_VERSION = "it has another version of keep-gpu; install the same one on both machines"
LEASE_SECONDS = 10  # a provisional hold that has not been renewed for this long ends

# `lapsed`: it was not renewed in time. `exists`: the user has something of that name already.
Stage = Literal["queued", "granted", "confirmed", "lapsed", "stopped", "exists"]

_LONGEST_LINE = 32 * 2**20
_LAST_WORDS_SECONDS = 0.2  # a shared connection's master keeps ssh's streams open after its end

# What ssh adds after the real complaint of a jump host or a ProxyCommand.
_AFTERMATH = ("kex_exchange_identification", "Connection closed by UNKNOWN", "stdio forwarding")

_KEY_REFUSED = re.compile(r"Permission denied \(|Too many authentication failures")
_DROPPED = re.compile(r"kex_exchange_identification: |Connection (closed|reset) by ")
_ATTEMPTS = 3  # at a login that is dropped
_TURN_SECONDS = 3  # by then a login has passed the jump host, or been refused there


@dataclass(frozen=True)
class Hello:
    uid: int
    machine_id: str | None = None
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
        self._lock, self._is_over, self._has_spoken = threading.Lock(), False, False
        self.began_at = math.inf  # its login, which may have to wait for its turn
        self._heard = threading.Event()  # its first message, or its end
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            cause = self._talk_here() if self._host.is_this_machine else self._talk_over_ssh()
        except OSError as error:
            cause = f"cannot run ssh here: {error.strerror}"
        self._deliver(ConnectionLostError(cause))

    def _talk_here(self) -> str:
        argv = [sys.executable, "-m", "keep_gpu", COMMAND]
        return self._start(argv, spawn.Install().starting(os.environ), "/").result()

    def _talk_over_ssh(self) -> str:
        route, environment = Route(self._host.name), os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
        argv = [*route.argv, f"{self._host.quoted_program} {COMMAND}"]
        for _ in range(_ATTEMPTS):
            with route.first_door.turn():
                if refusal := route.first_door.refusal or route.own_door.refusal:
                    return refusal
                end = self._start(argv, environment)
                if self._heard.wait(_TURN_SECONDS) and not self._has_spoken:
                    self._note_refusal(route, end.result())
            self._note_refusal(route, cause := end.result())
            if (
                self._has_spoken
                or not self._complaints
                or not all(map(_DROPPED.match, self._complaints))
            ):
                break
            time.sleep(random.uniform(0.2, 1))
        return cause

    def _note_refusal(self, route: Route, cause: str) -> None:
        if not self._has_spoken and any(map(_KEY_REFUSED.search, self._complaints)):
            on_the_way = self._complaints[-1].startswith(_AFTERMATH)
            (route.first_door if on_the_way else route.own_door).refusal = cause

    def _start(
        self, argv: list[str], env: Mapping[str, str], cwd: str | None = None
    ) -> Future[str]:
        """Gives the cause of its end."""
        with self._lock:
            if self._is_over:
                raise OSError(errno.ECANCELED, "it is no longer wanted")
            self._complaints.clear()
            self._heard.clear()
            self.began_at = time.monotonic()
            self._process = process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # so that no ProxyCommand can prompt on the terminal
            )
        return in_thread(lambda: self._await_end(process))

    def send(self, message: Message) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # its end is delivered
                self._process.stdin.write(f"{json.dumps(message)}\n".encode())
                self._process.stdin.flush()

    def hang_up(self) -> None:
        """The other side then ends in good order."""
        with self._lock:
            self._is_over = True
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
                    self._has_spoken = True
                    self._heard.set()
                    self._deliver(_decoded(text))

    def _read_complaints(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(1000):
                if text := line.decode(errors="replace").strip():
                    self._complaints.append(text)

    def _await_end(self, process: subprocess.Popen[bytes]) -> str:
        readers = [
            threading.Thread(target=self._read_messages, args=[process.stdout], daemon=True),
            threading.Thread(target=self._read_complaints, args=[process.stderr], daemon=True),
        ]
        for reader in readers:
            reader.start()
        code = process.wait()
        for reader in readers:
            reader.join(_LAST_WORDS_SECONDS)
        self._heard.set()
        return self._cause(code)

    def _cause(self, code: int) -> str:
        if code == 2:  # it has no such command
            return OTHER_VERSION
        if code == 127:
            return f"{self._host.program} is not found there; give its path in the hosts file"
        lines = [each for each in self._complaints if not each.startswith(_AFTERMATH)]
        if code and (lines := lines or list(self._complaints)):
            return printable(lines[-1].removeprefix("ssh: ").rstrip("."), 200)
        return f"the connection has ended, with exit code {code}"


def _decoded(text: bytes) -> Message:
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(text), dict):
            return message
    return {"error": "its answer makes no sense"}
