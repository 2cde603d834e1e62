"""A real terminal for a command, as its controlling one."""

import contextlib
import fcntl
import os
import struct
import termios

from tests.support import until


class Terminal:
    def __init__(self, box, *argv, env=None, columns=160, **options):
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        self.resize(columns)
        self._screen = b""
        self.process = box.spawn(
            *argv,
            env={"TERM": "xterm"} | (env or {}),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(["stdin", "stdout", "stderr"], slave),
            **options,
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

    def answer_to(self, line, prompt):
        """Type a line, and return what is shown up to the next prompt, which has this text."""
        start = len(self.screen)
        self.type(line + "\n")
        until(lambda: prompt in self.screen[start:], what=lambda: self.screen)
        return self.screen[start:]

    def type(self, text):
        os.write(self._master, text.encode())
        return self

    def resize(self, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))

    def hang_up(self):
        os.close(self._master)
