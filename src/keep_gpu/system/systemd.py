"""Tell systemd how a service is doing. One datagram for each update is the whole protocol."""

import os
import socket
from contextlib import suppress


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
