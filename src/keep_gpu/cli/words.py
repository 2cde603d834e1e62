"""A hold and its GPUs as a person would put it. The JSON keeps the exact states."""

import re
import time

from keep_gpu.cli import output
from keep_gpu.cli.table import Cell, Style, symbols
from keep_gpu.machine.listing import EndsBy, ListedGPU, Row, word_for
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus
from keep_gpu.units import GIB, Timestamp, format_duration, parse_time

_BAR_CELLS = 10
_ACTIVITY_STYLES = {"free": Style.GREEN, "idle": Style.YELLOW, "used": Style.CYAN}
_WORD_STYLES = {
    "free": Style.GREEN,
    **dict.fromkeys(["held", "held, idle", "kept", "asleep"], Style.YELLOW),
    **dict.fromkeys(["in use", "running", "lent"], Style.CYAN),
    **dict.fromkeys(["taking back", "shared", "taken", "failed", UNRESPONSIVE], Style.RED),
}


def state(word: str) -> Cell:
    return Cell(word, _WORD_STYLES.get(word, Style.PLAIN))


def state_of(row: Row) -> Cell:
    how_long = row.asleep_since and _roughly(time.time() - parse_time(row.asleep_since))
    return state(row.word)._replace(text=f"{row.word} {how_long}" if how_long else row.word)


def gpu_state(hold: HoldStatus, gpu: HeldGPU) -> Cell:
    return state(word_for(hold, gpu))


def gpu_number(gpu: HeldGPU | Row, simulated: bool) -> str:
    """The GPU's number, or the start of its UUID if the viewer's mask hides the GPU."""
    number = (gpu.uuid or "-")[:12] if gpu.index is None else str(gpu.index)
    return f"{number} (simulated)" if simulated else number


def time_left(ends_at: Timestamp | None, ends_by: EndsBy | None) -> str:
    if ends_at is None:
        return "after jobs" if ends_by == "jobs" else ends_by or output.UNKNOWN
    seconds = parse_time(ends_at) - time.time()
    return f"{_roughly(seconds)} if idle" if ends_by == "idle" else _brief(seconds)


def turn(served_by: Timestamp | None) -> str:
    if served_by is None:
        return "unknown"
    seconds = parse_time(served_by) - time.time()
    return f"within {_brief(seconds)}" if seconds > 0 else "now"


def _roughly(seconds: float) -> str:
    """In its largest unit alone."""
    return re.sub(r"(?<=[a-z]).+", "", _brief(seconds))


def _brief(seconds: float) -> str:
    """Such as `3h20m`, which is also how one would type it."""
    return format_duration(seconds).replace("min", "m").replace(" ", "")


def time_since(moment: Timestamp | None) -> str:
    return _brief(time.time() - parse_time(moment)) if moment else output.UNKNOWN


def memory_bar(gpu: ListedGPU) -> Cell:
    """Solid for work, shaded for what holds reserve."""
    if not gpu.total_bytes or (used_bytes := gpu.used_bytes) is None:
        return Cell("")
    work, held, free = tuple(symbols("█▒·", "#=."))
    held_bytes = min(used_bytes, sum(claim.held_bytes or 0 for claim in gpu.claims))
    used = round(_BAR_CELLS * used_bytes / gpu.total_bytes)
    working = round(_BAR_CELLS * (used_bytes - held_bytes) / gpu.total_bytes)
    bar = (work * working).ljust(used, held).ljust(_BAR_CELLS, free)
    return Cell(bar, activity_style(gpu))


def memory_figure(gpu: ListedGPU) -> str:
    if not gpu.total_bytes or gpu.used_bytes is None:
        return output.UNKNOWN
    return f"{gpu.used_bytes / GIB:.0f}/{gpu.total_bytes / GIB:.0f}"


def activity_style(gpu: ListedGPU) -> Style:
    return _ACTIVITY_STYLES.get(gpu.activity, Style.RED)
