"""Tell the user's own command about an event, or systemd about a service, and depend on neither."""

import json
import logging
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import IO

from keep_gpu.system.text import printable
from keep_gpu.units import now_text

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60

_LONGEST_MESSAGE = 500

running: set[int] = set()  # the pids of this process's commands


@dataclass(frozen=True)
class Listener:
    """A `--notify` command. It gets each event as one line of JSON on its stdin."""

    command: str
    folder: str | None = None  # None: that of the process that runs it
    environment: dict[str, str] | None = field(default=None, compare=False)  # likewise

    def send(self, event: str, details: Mapping[str, object]) -> None:
        """Start the command and return. It may outlive this process. `details` has a `message`."""
        if not self.command:
            return
        import tempfile  # most holds never notify

        host = socket.gethostname()
        message = printable(f"{host.partition('.')[0]}: {details['message']}", _LONGEST_MESSAGE)
        record = {"event": event, "time": now_text(), **details, "host": host, "message": message}
        try:
            # Files, not pipes: a command that reads nothing or prints a lot blocks nobody.
            with tempfile.TemporaryFile() as stdin, ExitStack() as cleanup:
                stdin.write(f"{json.dumps(record)}\n".encode())
                stdin.seek(0)
                output = cleanup.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    # It may outlive us, so the time limit cannot be ours to keep.
                    ["timeout", "-s", "KILL", str(TIMEOUT_SECONDS), "sh", "-c", self.command],
                    cwd=self.folder if self.folder and os.path.isdir(self.folder) else None,
                    env={**(self.environment or os.environ), "KEEP_GPU_MESSAGE": message},
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                cleanup.pop_all()
        except OSError as error:
            log.warning("the notify command did not start: %s", error)
            return
        running.add(process.pid)
        threading.Thread(
            target=self._see_out, args=(process, output), name="keep-gpu-notify", daemon=True
        ).start()

    def _see_out(self, process: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
        with output:
            if (code := process.wait()) == -signal.SIGKILL:
                log.warning("the notify command was killed; it may run for %d s", TIMEOUT_SECONDS)
            elif code:
                output.seek(max(0, output.tell() - 200))
                said = printable(output.read(200).decode(errors="replace").strip())
                log.warning("the notify command exited with %d. %s", code, said)
        running.discard(process.pid)


def wait(timeout: float) -> None:
    """Wait for running notify commands, for when our exit would kill them, as a service's does."""
    deadline = time.monotonic() + timeout
    while running and time.monotonic() < deadline:
        time.sleep(0.02)


class Systemd:
    """The manager that started this process. Without one, `tell` does nothing."""

    def __init__(self) -> None:
        # Taken out of the environment, so that a command that we start cannot speak for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6 or float("inf")

    def tell(self, *lines: str) -> None:
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
                sender.sendto("\n".join(lines).encode(), self._address)
