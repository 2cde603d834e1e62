"""Keep systemd informed: readiness, a status line, and signs of life."""

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from keep_gpu.control.controller import GPUController
from keep_gpu.hold.hold import Hold
from keep_gpu.status import GPUStatus, State
from keep_gpu.system.notify import Notifier
from keep_gpu.system.text import printable
from keep_gpu.units import format_bytes

_LONGEST_REFRESH_SECONDS = 5.0
_NOTIFY_SECONDS = 15


class Supervisor:
    """One datagram for each update is the whole protocol. Without systemd it does nothing."""

    def __init__(self) -> None:
        # Taken out of the environment, so that a notify command cannot speak for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6 or float("inf")
        self.refresh_seconds = min(self._watchdog_seconds / 4, _LONGEST_REFRESH_SECONDS)
        self._ready = False
        self._notifier = Notifier(None)

    def update(self, hold: Hold) -> None:
        self._notifier = hold.notifier
        lines = [f"STATUS={printable(status_line(hold.statuses()), 1000)}"]
        if not self._ready and (hold.held or hold.queued):
            self._ready = True
            lines.append("READY=1")
        if not all_stuck(hold.stations, time.monotonic() - self._watchdog_seconds):
            lines.append("WATCHDOG=1")
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
                sender.sendto("\n".join(lines).encode(), self._address)

    def finish(self) -> None:
        """Our exit ends everything in the unit, so let a last notification leave first."""
        self._notifier.wait(min(_NOTIFY_SECONDS, self._watchdog_seconds / 2))


def status_line(statuses: Sequence[GPUStatus]) -> str:
    label = "simulated GPU" if statuses[0].simulated else "GPU"
    if statuses[0].state is State.WAITING:
        return f"waiting: {statuses[0].reason}"
    return "; ".join(
        f"{label} {each.index} {each.state}"
        + (f", {format_bytes(each.held_bytes)} held" if each.held_bytes else f": {each.reason}")
        for each in statuses
    )


def all_stuck(stations: Sequence[GPUController], overdue_before: float) -> bool:
    """A restart gives up every GPU, so one stuck thread is not enough."""
    active = [each for each in stations if not each.status.state.ended]
    return bool(active) and all(each.due < overdue_before for each in active)
