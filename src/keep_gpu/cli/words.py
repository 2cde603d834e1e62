"""A hold and its GPUs as a person would put it. The JSON keeps the exact states."""

import time

from keep_gpu.cli import output
from keep_gpu.cli.table import Cell, Style, symbols
from keep_gpu.machine.snapshot import ListedGPU
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus, Phase, State
from keep_gpu.units import GIB, Timestamp, format_duration, parse_time

_BAR_CELLS = 10
_ACTIVITY_STYLES = {"free": Style.GREEN, "idle": Style.YELLOW, "used": Style.CYAN}


def gpu_state(hold: HoldStatus, gpu: HeldGPU) -> Cell:
    """`working` is only our own filler, and `yielded` is when the real work happens."""
    if gpu.state in (State.WORKING, State.RESTING):
        return Cell("held", Style.YELLOW)
    if gpu.state == State.YIELDED:
        if gpu.attempts:
            return Cell("taking back", Style.RED)
        if hold.for_job:
            return Cell("running", Style.CYAN)
        lent = hold.phase in (Phase.LENT, Phase.DRAINING)
        return Cell("lent" if lent else "made room", Style.CYAN)
    return Cell(gpu.state, Style.RED if gpu.state in (State.FAILED, UNRESPONSIVE) else Style.PLAIN)


def gpu_number(hold: HoldStatus, gpu: HeldGPU) -> str:
    """One that the viewer's mask hides goes by its UUID."""
    number = gpu.uuid[:12] if gpu.index is None else str(gpu.index)
    return f"{number} (simulated)" if hold.simulated else number


def time_left(hold: HoldStatus) -> str:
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
    if not gpu.total_bytes or gpu.free_bytes is None:
        return Cell("")
    work, held, free = tuple(symbols("█▒·", "#=."))
    used_bytes = gpu.total_bytes - gpu.free_bytes
    held_bytes = min(used_bytes, sum(claim.held_bytes or 0 for claim in gpu.claims))
    used = round(_BAR_CELLS * used_bytes / gpu.total_bytes)
    working = round(_BAR_CELLS * (used_bytes - held_bytes) / gpu.total_bytes)
    bar = (work * working).ljust(used, held).ljust(_BAR_CELLS, free)
    return Cell(bar, activity_style(gpu))


def memory_figure(gpu: ListedGPU) -> str:
    if not gpu.total_bytes or gpu.free_bytes is None:
        return output.UNKNOWN
    return f"{(gpu.total_bytes - gpu.free_bytes) / GIB:.0f}/{gpu.total_bytes / GIB:.0f}"


def activity_style(gpu: ListedGPU) -> Style:
    return _ACTIVITY_STYLES.get(gpu.activity, Style.RED)
