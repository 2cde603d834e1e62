"""Be the service: a hold that keeps systemd informed of readiness, status and signs of life."""

from dataclasses import replace
from functools import partial

from keep_gpu.errors import NeverFitsError, SettingsError
from keep_gpu.hold.foreground import hold_until_it_ends
from keep_gpu.hold.hold import Hold
from keep_gpu.options import HoldSettings
from keep_gpu.status import HoldStatus, Phase, State
from keep_gpu.system import notify
from keep_gpu.system.notify import Systemd
from keep_gpu.system.text import printable
from keep_gpu.units import format_bytes

_LONGEST_REFRESH_SECONDS = 5.0
_NOTIFY_SECONDS = 15


def serve(settings: HoldSettings) -> None:
    systemd = Systemd()
    watcher = partial(_inform, systemd)
    try:
        # A stop must not wait for a job that has borrowed the hold. The job has claims of its own.
        hold_until_it_ends(replace(settings, wait=True), watcher=watcher, drain=False)
    except NeverFitsError as error:
        raise SettingsError(str(error)) from error  # so that systemd does not try again
    finally:
        # Our exit ends everything in the unit, so let a last notification leave first.
        notify.wait(min(_NOTIFY_SECONDS, systemd.watchdog_seconds / 2))


def _inform(systemd: Systemd, hold: Hold) -> None:
    for status in hold.snapshots(min(systemd.watchdog_seconds / 4, _LONGEST_REFRESH_SECONDS)):
        lines = [f"STATUS={printable(_status_line(status), 1000)}"]
        if status.held_since or status.phase is Phase.QUEUED:
            lines.append("READY=1")
        # A restart gives up every GPU, so one stuck thread is not enough.
        if not hold.is_stuck(systemd.watchdog_seconds):
            lines.append("WATCHDOG=1")
        systemd.tell(*lines)


def _status_line(hold: HoldStatus) -> str:
    label = "simulated GPU" if hold.simulated else "GPU"
    if hold.phase is Phase.QUEUED:
        each_gpu = [f"{label} {gpu.index}: {gpu.reason}" for gpu in hold.gpus]
        return "; ".join([f"waiting: {hold.reason}", *each_gpu])
    parts = [f"{hold.ending_words}, and is still lent"] if hold.phase is Phase.DRAINING else []
    for gpu in hold.gpus:
        detail = f"{format_bytes(gpu.held_bytes)} held" if gpu.held_bytes else gpu.reason
        parts.append(f"{label} {gpu.index}: {'failed: ' * (gpu.state == State.FAILED)}{detail}")
    return "; ".join(parts)
