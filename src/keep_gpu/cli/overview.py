"""The screen that answers "who has what, and when is it my turn?"."""

import os
from collections.abc import Sequence

from keep_gpu.cli import output, table, words
from keep_gpu.cli.table import Cell, Column, Style
from keep_gpu.machine.listing import ListedGPU, Row
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.machine.waiting import Line, Waiter
from keep_gpu.status import HeldGPU
from keep_gpu.system.text import plural, printable

_GPU_COLUMNS = [
    Column("GPU"),
    Column("MEMORY", importance=2),
    Column("GiB", right=True),
    Column("WORK", importance=3, right=True),
    Column("USER", least=8),
    Column("NAME", least=16),
    Column("STATE", least=13),
    Column("LEFT", importance=4),
    Column("NOTE", least=11, importance=1),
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


def screen(machine: Snapshot, visible: Sequence[str] | None = None) -> str:
    """`visible` has the UUIDs that the viewer counts, if the snapshot was taken past their mask."""
    rows, listed = _without_repeats(machine.rows), {gpu.uuid for gpu in machine.gpus}
    lines = [
        line
        for gpu in machine.gpus
        for line in _lines_of(
            gpu, _number(gpu, visible), [row for row in rows if row.uuid == gpu.uuid]
        )
    ]
    # On pretend GPUs, on GPUs that the viewer's mask hides, or on none that is known.
    elsewhere = [row for row in rows if row.uuid not in listed]
    for row in sorted(elsewhere, key=lambda row: (row.index is None, row.index or 0)):
        lines.append([words.gpu_number(row, row.simulated), "", "", "", *_who(row)])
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


def _number(gpu: ListedGPU, visible: Sequence[str] | None) -> str:
    index: int | None = gpu.index
    if visible is not None:
        index = visible.index(gpu.uuid) if gpu.uuid in visible else None
    return words.gpu_number(HeldGPU(index=index, uuid=gpu.uuid), gpu.simulated)


def _lines_of(gpu: ListedGPU, number: str, rows: list[Row]) -> list[table.Cells]:
    unshown = [row for row in rows if row.kind == "process"][_MOST_PROCESSES:]
    who = [_who(row) for row in rows if row not in unshown]
    if unshown:
        who.append(["", f"{len(unshown)} more", words.state("in use"), "", ""])
    if gpu.error or not who:
        note = "" if gpu.free else gpu.error or gpu.reason
        who.insert(0, ["", "", words.state(gpu.word), "", note])
    figures: table.Cells = [
        number,
        words.memory_bar(gpu),
        words.memory_figure(gpu),
        output.percent(gpu.real_utilization),
    ]
    return [[*figures, *who[0]], *(["", "", "", "", *cells] for cells in who[1:])]


def _who(row: Row) -> table.Cells:
    return [
        row.user or output.UNKNOWN,
        _name(row),
        words.state_of(row),
        "" if row.kind == "process" else words.time_left(row.ends_at, row.ends_by),
        Cell(_note(row), Style.DIM),
    ]


def _name(row: Row) -> str:
    return f"{row.name} on {row.borrows_from}" if row.borrows_from else row.name or output.UNKNOWN


def _note(row: Row) -> str:
    if row.kind == "process":
        return f"pid {row.pid}, {output.size(row.memory_bytes)}"
    return row.reason or row.note or (row.command if row.kind == "job" else None) or ""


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
        printable(f"Waiting for {line.hold or 'the machine'}:"),
        table.render(_QUEUE_COLUMNS[:columns], [_queue_row(each)[:columns] for each in shown]),
    ]
    if more := line.length - len(shown):
        users = ", ".join(line.job_owners)
        parts.append(printable(f"and {plural(more, 'more job')}" + f" ({users})" * (not line.hold)))
    return "\n".join(parts)


def _queue_row(waiter: Waiter) -> table.Cells:
    return [
        str(waiter.place or output.UNKNOWN),
        waiter.user or output.UNKNOWN,
        f"{waiter.name} (simulated)" if waiter.simulated else waiter.name,
        waiter.asked or output.UNKNOWN,
        words.time_since(waiter.since),
        words.turn(waiter.served_by),
        waiter.reason or "",
    ]
