"""A hold and its GPUs as a person would put it. The JSON keeps the exact states."""

import time

from keep_gpu.cli import output
from keep_gpu.cli.table import Cell, Style, symbols
from keep_gpu.machine.listing import ListedGPU, Row, word_for
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, Phase
from keep_gpu.units import GIB, Timestamp, format_duration, parse_time

_BAR_CELLS = 10
_ACTIVITY_STYLES = {"free": Style.GREEN, "idle": Style.YELLOW, "used": Style.CYAN}
_WORD_STYLES = {
    **dict.fromkeys(["held", "held, idle"], Style.YELLOW),
    **dict.fromkeys(["in use", "running", "lent", "made room"], Style.CYAN),
    **dict.fromkeys(["taking back", "shared", "taken", "failed", UNRESPONSIVE], Style.RED),
}


def state(word: str) -> Cell:
    return Cell(word, _WORD_STYLES.get(word, Style.PLAIN))


def gpu_state(hold: HoldStatus, gpu: HeldGPU) -> Cell:
    return state(word_for(hold, gpu))


def gpu_number(gpu: HeldGPU | Row, simulated: bool) -> str:
    """The GPU's number, or the start of its UUID if the viewer's mask hides the GPU."""
    number = (gpu.uuid or "-")[:12] if gpu.index is None else str(gpu.index)
    return f"{number} (simulated)" if simulated else number


def time_left(hold: HoldStatus | Row) -> str:
    if hold.phase is Phase.DRAINING:
        return "draining"
    return _brief(parse_time(hold.expires_at) - time.time()) if hold.expires_at else "-"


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
