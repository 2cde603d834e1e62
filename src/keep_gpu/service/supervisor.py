"""Be the service: a hold that keeps systemd informed of readiness, status and signs of life."""

import os
import socket
from contextlib import suppress
from dataclasses import replace

from keep_gpu.errors import NeverFitsError, SettingsError
from keep_gpu.hold.foreground import hold_until_it_ends
from keep_gpu.hold.hold import Hold
from keep_gpu.settings import HoldSettings
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system import notify
from keep_gpu.system.text import printable
from keep_gpu.units import format_bytes

_LONGEST_REFRESH_SECONDS = 5.0
_NOTIFY_SECONDS = 15


def serve(settings: HoldSettings) -> None:
    systemd = _Systemd()
    try:
        # A stop must not wait for a job that has borrowed the hold. Its `run` has its own claim.
        hold_until_it_ends(replace(settings, wait=True), watcher=systemd.follow, drain=False)
    except NeverFitsError as error:
        raise SettingsError(str(error)) from error  # so that systemd does not try again
    finally:
        # Our exit ends everything in the unit, so let a last notification leave first.
        notify.wait(min(_NOTIFY_SECONDS, systemd.watchdog_seconds / 2))


class _Systemd:
    """One datagram for each update is the whole protocol. Without systemd it does nothing."""

    def __init__(self) -> None:
        # Taken out of the environment, so that a notify command cannot speak for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6 or float("inf")

    def follow(self, hold: Hold) -> None:
        for status in hold.snapshots(min(self.watchdog_seconds / 4, _LONGEST_REFRESH_SECONDS)):
            lines = [f"STATUS={printable(_status_line(status), 1000)}"]
            if status.held_since or status.phase is Phase.QUEUED:
                lines.append("READY=1")
            # A restart gives up every GPU, so one stuck thread is not enough.
            if not hold.coordinator.all_stuck(self.watchdog_seconds):
                lines.append("WATCHDOG=1")
            if self._address:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
                    sender.sendto("\n".join(lines).encode(), self._address)


def _status_line(hold: HoldStatus) -> str:
    label = "simulated GPU" if hold.simulated else "GPU"
    if hold.phase is Phase.QUEUED:
        each_gpu = [f"{label} {gpu.index}: {gpu.reason}" for gpu in hold.gpus]
        return "; ".join([f"waiting: {hold.reason}", *each_gpu])
    parts = [f"draining: {hold.reason}"] if hold.phase is Phase.DRAINING else []
    for gpu in hold.gpus:
        detail = f", {format_bytes(gpu.held_bytes)} held" if gpu.held_bytes else f": {gpu.reason}"
        parts.append(f"{label} {gpu.index} {gpu.state}{detail}")
    return "; ".join(parts)
