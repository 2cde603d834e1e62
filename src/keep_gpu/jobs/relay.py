"""Pass a job's stderr on to ours, untouched, while reading along."""

import errno
import logging
import os
import select
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl

log = logging.getLogger(__name__)

_STDERR = 2
_CHUNK_BYTES = 64 * 1024
_CLOSE_SECONDS = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LINGER_SECONDS = 0.2  # for a `tee` of the job's, which ends just after it

# Should we be killed, or the job leave something running, its stderr must still have a reader,
# or it would die of SIGPIPE. This waits for its stdin to close, then copies the descriptor that
# it was given as stdout.
_SPARE_READER = "read _; exec cat <&1 >&2 2>/dev/null"


class Relay:
    """Copies what the job writes to `job_end`, which is a terminal if our stderr is one."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self._terminal = os.isatty(_STDERR)
        self._source, self.job_end = os.openpty() if self._terminal else os.pipe()
        if self._terminal:
            modes = termios.tcgetattr(self.job_end)
            modes[1] &= ~termios.OPOST  # the real terminal does that, and must do it only once
            termios.tcsetattr(self.job_end, termios.TCSANOW, modes)
            self.resize()
        self._job_ended, self._end = os.pipe()
        self._still_open = True
        self._thread = threading.Thread(target=self._pump, name="keep-gpu-relay", daemon=True)
        self._spare_reader = subprocess.Popen(
            _SPARE_READER,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=self._source,
            start_new_session=True,
        )
        self.helper_pid = self._spare_reader.pid
        self._ends_in_newline = True
        self.lost: tuple[int, str] | None = None  # how many bytes found no room, and why
        self._gap_bytes = 0  # lost since the last that were written

    def start(self) -> None:
        os.close(self.job_end)
        self._thread.start()

    def resize(self) -> None:
        if self._terminal:
            with suppress(OSError):
                size = ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8))
                ioctl(self._source, termios.TIOCSWINSZ, size)

    def _pump(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        poller.register(self._job_ended, select.POLLIN)
        while self._still_open and all(ready != self._job_ended for ready, _ in poller.poll()):
            self._pass_chunk()
        poller.unregister(self._job_ended)
        # A process that the job left behind may write for ever, so only the backlog is awaited.
        deadline, backlog_bytes = time.monotonic() + _LINGER_SECONDS, 2**20
        while self._still_open and (time.monotonic() < deadline or backlog_bytes > 0):
            if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                break
            backlog_bytes -= self._pass_chunk()

    def _pass_chunk(self) -> int:
        try:
            chunk = os.read(self._source, _CHUNK_BYTES)
        except OSError as error:
            if error.errno != errno.EIO:  # how a pty says that its last writer has gone
                raise
            chunk = b""
        if not chunk:
            self._still_open = False
            return 0
        self._ends_in_newline = chunk.endswith(b"\n")
        try:
            self._on_data(chunk)
        except Exception:  # reading along must never cost the job its output
            log.debug("could not read along", exc_info=True)
        self._write(chunk)
        return len(chunk)

    def close(self) -> None:
        """After the job's end, pass on what is left, as far as our own reader keeps up."""
        if self._thread.ident is None:  # the job never started
            self.start()
        os.write(self._end, b"x")
        self._thread.join(_CLOSE_SECONDS)
        poller = select.poll()
        poller.register(self._source, select.POLLHUP)
        if poller.poll(0):  # no writer is left
            self._spare_reader.kill()
            self._spare_reader.wait()

    def drain(self) -> bool:
        """After `close`, wait for a slow reader. False if the output ended in mid-line."""
        self._thread.join()
        return self._ends_in_newline

    def _write(self, data: bytes) -> None:
        """If our stderr is full or closed, the output is lost, but the job is not."""
        gap = f"\nkeep-gpu: {self._gap_bytes} bytes are missing here\n" if self._gap_bytes else ""
        rest = memoryview(gap.encode() + data)
        while rest:
            try:
                rest = rest[os.write(_STDERR, rest) :]
            except BlockingIOError:
                select.select([], [_STDERR], [])
            except OSError as error:
                if error.errno in _NO_ROOM:
                    missing = min(len(rest), len(data))
                    self._gap_bytes += missing
                    self.lost = (self.lost[0] if self.lost else 0) + missing, str(error.strerror)
                return
        self._gap_bytes = 0
