"""A real terminal for a command, as its controlling one."""

import contextlib
import fcntl
import os
import struct
import termios

from tests.support import until


class Terminal:
    def __init__(self, box, *argv, env=None, columns=160):
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        self.resize(columns)
        self._screen = b""
        self.process = box.spawn(
            *argv,
            env={"TERM": "xterm"} | (env or {}),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(["stdin", "stdout", "stderr"], slave),
        )
        os.close(slave)

    @property
    def screen(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._master, 65536):
                self._screen += chunk
        return self._screen.decode(errors="replace")

    def shows(self, text):
        until(lambda: text in self.screen, what=lambda: self.screen)
        return self

    def type(self, text):
        os.write(self._master, text.encode())
        return self

    def resize(self, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))

    def hang_up(self):
        os.close(self._master)
