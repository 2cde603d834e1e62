"""`keep-gpu` without a command: hold in the foreground."""

import time
from contextlib import suppress

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags
from keep_gpu.hold.foreground import hold_until_it_ends
from keep_gpu.hold.hold import Hold
from keep_gpu.status import HoldStatus, Phase, State
from keep_gpu.system import signals
from keep_gpu.units import format_duration, parse_time

_REFRESH_SECONDS = 0.5


def hold(flags: Flags) -> None:
    with suppress(signals.Interrupted):
        signals.interrupt()
        settings = config.settings_from(flags.gather())
        hold_until_it_ends(settings, watcher=_show_live if output.on_terminal() else None)


def _show_live(hold: Hold) -> None:
    with output.live() as show:
        for status in hold.snapshots(_REFRESH_SECONDS):
            if status.held_since or not hold.ending:  # otherwise an error follows, or nothing
                show(_table(status))


def _table(hold: HoldStatus) -> str:
    left = format_duration(parse_time(hold.expires_at) - time.time()) if hold.expires_at else "-"
    rows = [
        [
            f"{gpu.index} (simulated)" if gpu.simulated else str(gpu.index),
            gpu.state,
            output.size(gpu.held_bytes),
            output.percent(gpu.own_utilization),
            output.percent(gpu.other_utilization),
            "-" if gpu.state in (State.FAILED, State.RELEASED) else left,
            gpu.engine or "-",
            gpu.reason or "",
        ]
        for gpu in hold.gpus
    ]
    table = output.table(["GPU", "STATE", "HELD", "OURS", "OTHERS", "LEFT", "ENGINE", "WHY"], rows)
    if hold.phase is Phase.DRAINING:
        return f"{table}\nIt ends with its job. Ctrl-C twice ends it at once."
    return table
