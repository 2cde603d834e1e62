"""`keep-gpu` without a command: hold in the foreground."""

import logging
from collections.abc import Callable
from contextlib import suppress

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.attend import SignalledError, attend, in_background
from keep_gpu.cli.flags import Flags
from keep_gpu.coordinator import begin_hold
from keep_gpu.hold.hold import Hold
from keep_gpu.settings import HoldSettings
from keep_gpu.status import State
from keep_gpu.system import signals
from keep_gpu.system.text import printable
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)


def hold(flags: Flags) -> None:
    settings = config.settings_from(flags.gather())
    if output.on_terminal():
        with output.live() as show:
            hold_to_the_end(settings, lambda hold: show(_table(hold)), refresh_seconds=0.5)
    else:
        hold_to_the_end(settings)


def hold_to_the_end(
    settings: HoldSettings,
    on_change: Callable[[Hold], None] = lambda hold: None,
    refresh_seconds: float | None = None,
) -> None:
    """Return when the hold expires, is stopped or gets a signal. Raise if it fails."""
    with suppress(SignalledError):
        hold = in_background(lambda: begin_hold(settings, signals.wake))
        announced = False
        try:
            for _ in attend(hold, refresh_seconds):
                if hold.held and not announced:
                    announced = True
                    log.info("%s", summary(hold))
                on_change(hold)
        finally:
            if hold.held:
                on_change(hold)


def summary(hold: Hold) -> str:
    settings, left = hold.settings, hold.expiry.seconds_left
    gpus = ", ".join(str(station.gpu) for station in hold.stations)
    until = "until it is stopped" if left is None else f"for {format_duration(left)}"
    margin = f" ({settings.vram_to_keep})" if settings.vram_to_keep.kind == "all" else ""
    return f"{hold.name} holds {gpus}{margin} {until}"


def _table(hold: Hold) -> str:
    left, statuses = hold.expiry.seconds_left, hold.statuses()
    waiting = statuses[0].state is State.WAITING
    rows = [
        [
            f"{status.index}{' (simulated)' * status.simulated}",
            status.state,
            output.size(status.held_bytes),
            output.percent(status.own_utilization),
            output.percent(status.other_utilization),
            "-" if left is None or status.state.ended else format_duration(left),
            status.engine or "-",
            "" if waiting else status.reason,
        ]
        for status in statuses
    ]
    header = ["GPU", "STATE", "HELD", "OURS", "OTHERS", "LEFT", "ENGINE", "WHY"]
    why = statuses[0].reason.split("; ") if waiting else []
    return "\n".join([output.table(header, rows), *map(printable, why)])
