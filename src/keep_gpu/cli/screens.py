"""The machine on a terminal, in a person's words: who has what, and when it is my turn."""

import os
import re
import time
from collections.abc import Mapping, Sequence

from keep_gpu.cli import output, table
from keep_gpu.cli.table import Cell, Column, Style, symbols
from keep_gpu.machine.listing import EndsBy, Line, ListedGPU, Row, Waiter, word_for
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.occupancy import ListedProcess
from keep_gpu.status import UNRESPONSIVE, HeldGPU, HoldStatus
from keep_gpu.system.text import plural, printable
from keep_gpu.units import GIB, Timestamp, format_duration, parse_time

_BAR_CELLS = 10
_ACTIVITY_STYLES = {"free": Style.GREEN, "idle": Style.YELLOW, "used": Style.CYAN}
_WORD_STYLES = {
    "free": Style.GREEN,
    **dict.fromkeys(["held", "held, idle", "kept", "asleep"], Style.YELLOW),
    **dict.fromkeys(["in use", "running", "lent"], Style.CYAN),
    **dict.fromkeys(["taking back", "shared", "taken", "failed", UNRESPONSIVE], Style.RED),
}

_GPU_COLUMNS = [
    Column("GPU"),
    Column("MEMORY", importance=2),
    Column("GiB", right=True),
    Column("WORK", importance=3, right=True),
    Column("USER", least=8),
    Column("NAME", least=16),
    Column("STATE", least=14),
    Column("LEFT", importance=4),
    Column("NOTE", least=11, importance=1),
]
_LIST_COLUMNS = [
    Column("GPU"),
    Column("UUID", importance=2),
    Column("NAME", least=9, importance=4),
    Column("MEMORY", importance=3),
    Column("GiB", right=True),
    Column("WORK", right=True),
    Column("POWER", importance=1, right=True),
    Column("USE", least=36, wraps=True),
]
_QUEUE_COLUMNS = [
    Column("PLACE", right=True),
    Column("USER", least=8),
    Column("NAME", least=14),
    Column("WANTS", least=20),
    Column("WAITED", importance=2),
    Column("TURN"),
    Column("WHY", least=14, importance=1),
]
_MOST_PROCESSES = 3
_MOST_OWN_JOBS = 10  # of one line


def state(word: str) -> Cell:
    return Cell(word, _WORD_STYLES.get(word, Style.PLAIN))


def gpu_state(hold: HoldStatus, gpu: HeldGPU) -> Cell:
    return state(word_for(hold, gpu))


def gpu_number(gpu: HeldGPU | ListedGPU | Row, simulated: bool) -> str:
    """The GPU's number, or the start of its UUID if the viewer's mask hides the GPU."""
    number = (gpu.uuid or "-")[:12] if gpu.index is None else str(gpu.index)
    return f"{number} (simulated)" if simulated else number


def time_left(ends_at: Timestamp | None, ends_by: EndsBy | None) -> str:
    if ends_at is None:
        return "after jobs" if ends_by == "jobs" else ends_by or output.UNKNOWN
    left = _brief(parse_time(ends_at) - time.time())
    minutes = re.sub(r"(?<=m)\d+s", "", left)
    return {"idle": f"{minutes} if idle", "jobs": f"jobs or {minutes}"}.get(ends_by or "", left)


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


def screen(machine: Snapshot, numbers: Mapping[str, str] = {}) -> str:
    """`numbers` has what to call the GPUs, by UUID, if that is not their index."""
    rows, listed = _without_repeats(machine.rows), {gpu.uuid for gpu in machine.gpus}
    lines = [
        line
        for gpu in machine.gpus
        for line in _lines_of(
            gpu,
            numbers.get(gpu.uuid) or gpu_number(gpu, gpu.simulated),
            [row for row in rows if row.uuid == gpu.uuid],
        )
    ]
    # On pretend GPUs, on GPUs that the viewer's mask hides, or on none that is known.
    elsewhere = [row for row in rows if row.uuid not in listed]
    for row in sorted(elsewhere, key=lambda row: (row.index is None, row.index or 0)):
        lines.append([gpu_number(row, row.simulated), "", "", "", *_who(row)])
    parts = [table.render(_GPU_COLUMNS, lines)] if lines else []
    return "\n\n".join(parts + [_queue(line) for line in machine.lines])


def _without_repeats(rows: Sequence[Row]) -> list[Row]:
    """A hold's jobs are shown in its place. The hold itself is shown at least once, for its end."""
    shown = {row.key for row in rows if not row.jobs}
    flat: list[Row] = []
    for row in rows:
        flat += row.jobs if row.jobs and row.key in shown else [row, *row.jobs]
        shown.add(row.key)
    return flat


def _lines_of(gpu: ListedGPU, number: str, rows: list[Row]) -> list[table.Cells]:
    unshown = [row for row in rows if row.kind == "process"][_MOST_PROCESSES:]
    who = [_who(row) for row in rows if row not in unshown]
    if unshown:
        who.append(["", f"{len(unshown)} more", state("in use"), "", ""])
    if gpu.error or not who:
        note = "" if gpu.free else gpu.error or gpu.reason
        who.insert(0, ["", "", state(gpu.word), "", note])
    figures: table.Cells = [
        number,
        memory_bar(gpu),
        memory_figure(gpu),
        output.percent(gpu.real_utilization),
    ]
    return [[*figures, *who[0]], *(["", "", "", "", *cells] for cells in who[1:])]


def _who(row: Row) -> table.Cells:
    since = row.idle_since if row.word == "held, idle" else row.asleep_since
    seconds = time.time() - parse_time(since) if since else 0
    return [
        row.user or output.UNKNOWN,
        _name(row),
        state(row.word)._replace(
            text=f"{row.word} {_roughly(seconds)}" if seconds >= 60 else row.word
        ),
        "" if row.kind == "process" else time_left(row.ends_at, row.ends_by),
        Cell(_note(row), Style.DIM),
    ]


def _name(row: Row) -> str:
    return f"{row.name} on {row.borrows_from}" if row.borrows_from else row.name or output.UNKNOWN


def _note(row: Row) -> str:
    if row.kind == "process":
        return f"pid {row.pid}, {output.size(row.memory_bytes)}"
    need = f"needs {output.size(row.need_bytes)}" if row.need_bytes else None
    words = row.note or (row.command if row.kind == "job" else None)
    return row.reason or ", ".join(filter(None, [words, need]))


def _queue(line: Line) -> str:
    """Another user's sweep is one row, and one's own is cut short."""
    if line.hold and line.uid != os.getuid():
        jobs = plural(line.length, "job")
        return printable(f"Waiting for {line.user}'s {line.hold}: {jobs}")
    shown: list[Waiter] = []
    for waiter in line.waiters:
        earlier = [each for each in shown if each.is_job and each.uid == waiter.uid]
        if not waiter.is_job or len(earlier) < (_MOST_OWN_JOBS if waiter.uid == os.getuid() else 1):
            shown.append(waiter)
    columns = len(_QUEUE_COLUMNS) - bool(line.hold)  # all its jobs wait for the same reason
    parts = [
        printable(f"Waiting for {line.hold or 'the machine'}: {line.reason or ''}".rstrip()),
        table.render(_QUEUE_COLUMNS[:columns], [_queue_row(each)[:columns] for each in shown]),
    ]
    if more := line.length - len(shown):
        users = ", ".join(line.job_owners)
        parts.append(printable(f"and {plural(more, 'more job')}" + f" ({users})" * (not line.hold)))
    return "\n".join(parts)


def _queue_row(waiter: Waiter) -> table.Cells:
    return [
        str(waiter.place),
        waiter.user or output.UNKNOWN,
        f"{waiter.name} (simulated)" if waiter.simulated else waiter.name,
        waiter.asked or output.UNKNOWN,
        time_since(waiter.since),
        turn(waiter.served_by),
        waiter.reason or "",
    ]


def gpu_table(gpus: Sequence[ListedGPU]) -> str:
    rows: list[table.Cells] = [
        [
            str(gpu.index),
            gpu.uuid[:12],
            gpu.name.removeprefix("NVIDIA "),
            memory_bar(gpu),
            memory_figure(gpu),
            output.percent(gpu.real_utilization),
            output.watts(gpu.watts),
            Cell(_use(gpu), activity_style(gpu)),
        ]
        for gpu in gpus
    ]
    return table.render(_LIST_COLUMNS, rows)


def _use(gpu: ListedGPU) -> str:
    if gpu.error:
        return f"error: {gpu.error}"
    if gpu.processes:
        return ", ".join(_process(each, gpu) for each in gpu.processes)
    return "free" if gpu.free else gpu.reason


def _process(process: ListedProcess, gpu: ListedGPU) -> str:
    kind = "job" if any(each.is_job and each.pid == process.pid for each in gpu.claims) else "hold"
    what = f"{kind} {process.hold}" if process.hold else process.name or output.UNKNOWN
    size = "" if process.used_bytes == 0 else f", {output.size(process.used_bytes)}"
    whose = f"{process.user}'s " if process.user else ""
    return f"{whose}{what} (pid {process.pid}{size})"
