"""`keep-gpu` without a command: hold in the foreground."""

from contextlib import suppress
from functools import partial

from keep_gpu import config
from keep_gpu.cli import output, screens, table
from keep_gpu.cli.flags import Flags
from keep_gpu.cli.table import Column
from keep_gpu.hold.foreground import hold_until_it_ends
from keep_gpu.hold.hold import Hold
from keep_gpu.machine.listing import end_of
from keep_gpu.status import HoldStatus, Phase, State
from keep_gpu.system import signals
from keep_gpu.system.text import plural

_REFRESH_SECONDS = 0.5
_COLUMNS = [
    Column("GPU"),
    Column("STATE"),
    Column("HELD", right=True),
    Column("FILLER", importance=2, right=True),
    Column("WORK", importance=3, right=True),
    Column("LEFT"),
    Column("ENGINE", importance=1),
    Column("WHY", least=32, wraps=True),
]


def hold(flags: Flags) -> None:
    with suppress(signals.Interrupted):
        signals.interrupt()
        settings = config.settings_from(flags.gather())
        watcher = partial(_show_live, is_bare=not flags.typed) if output.on_terminal() else None
        hold_until_it_ends(settings, watcher=watcher)


def _show_live(hold: Hold, is_bare: bool) -> None:
    with output.live() as show:
        for status in hold.snapshots(_REFRESH_SECONDS):
            if status.held_since or not hold.ending:  # otherwise an error follows, or nothing
                show(_table(status) + _footer(status, is_bare))


def _footer(hold: HoldStatus, is_bare: bool) -> str:
    if hold.phase is Phase.DRAINING:
        return "\nIt ends when the work on it does. Ctrl-C twice ends it at once."
    if not (is_bare and hold.has_gpus):
        return ""
    # For the newcomer who has typed only the command's name.
    until = "until the expiry" if hold.expires_at else "with no end"
    took = f"{plural(len(hold.gpus), 'GPU')} {until}"
    return f"\nHolding {took}. Ctrl-C ends it. For help: keep-gpu --help"


def _table(hold: HoldStatus) -> str:
    rows: list[table.Cells] = [
        [
            screens.gpu_number(gpu, hold.simulated),
            screens.gpu_state(hold, gpu),
            output.size(gpu.held_bytes),
            output.percent(gpu.own_utilization),
            output.percent(gpu.other_utilization),
            "-"
            if gpu.state in (State.FAILED, State.RELEASED)
            else screens.time_left(*end_of(hold)),
            gpu.engine or "-",
            gpu.reason or "",
        ]
        for gpu in hold.gpus
    ]
    return table.render(_COLUMNS, rows)
