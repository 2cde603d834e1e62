"""The screen that answers "who has what, and when is it my turn?"."""

import os
from collections.abc import Sequence

from keep_gpu.cli import output, table, words
from keep_gpu.cli.table import Cell, Column, Style
from keep_gpu.machine.listing import ListedGPU, Row
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.status import HeldGPU, HoldStatus

_GPU_COLUMNS = [
    Column("GPU"),
    Column("MEMORY", importance=2),
    Column("GiB", right=True),
    Column("WORK", importance=3, right=True),
    Column("USER", least=8),
    Column("NAME", least=18),
    Column("STATE", least=12),
    Column("LEFT", importance=4),
    Column("NOTE", least=11, importance=1),
]
_QUEUE_COLUMNS = [
    Column("PLACE", right=True),
    Column("USER", least=8),
    Column("NAME", least=18),
    Column("WAITED", importance=1),
    Column("WHY", least=20),
]
_MOST_PROCESSES = 3
_MOST_OWN_JOBS = 10  # of one sweep


def screen(machine: Snapshot, visible: Sequence[str] | None = None) -> str:
    """`visible` has the UUIDs that the viewer counts, if the snapshot was taken past their mask."""
    rows, listed = machine.rows, {gpu.uuid for gpu in machine.gpus}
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
        lines += [[words.gpu_number(row, row.simulated), "", "", "", *who] for who in _who(row)]
    parts = [table.render(_GPU_COLUMNS, lines)] if lines else []
    if waiters := machine.waiters:
        parts.append(table.render(_QUEUE_COLUMNS, _queue_rows(waiters)))
    return "\n\n".join(parts)


def _number(gpu: ListedGPU, visible: Sequence[str] | None) -> str:
    index: int | None = gpu.index
    if visible is not None:
        index = visible.index(gpu.uuid) if gpu.uuid in visible else None
    return words.gpu_number(HeldGPU(index=index, uuid=gpu.uuid), gpu.simulated)


def _lines_of(gpu: ListedGPU, number: str, rows: list[Row]) -> list[table.Cells]:
    unshown = [row for row in rows if row.kind == "process"][_MOST_PROCESSES:]
    who = [cells for row in rows if row not in unshown for cells in _who(row)]
    if unshown:
        who.append(["", f"{len(unshown)} more", words.state("in use"), "", ""])
    if gpu.error or not who:
        state = "error" if gpu.error else "free" if gpu.free else "in use"
        note = "" if gpu.free else gpu.error or gpu.reason
        who.insert(0, ["", "", Cell(state, words.activity_style(gpu)), "", note])
    figures: table.Cells = [
        number,
        words.memory_bar(gpu),
        words.memory_figure(gpu),
        output.percent(gpu.real_utilization),
    ]
    return [[*figures, *who[0]], *(["", "", "", "", *cells] for cells in who[1:])]


def _who(row: Row) -> list[table.Cells]:
    """The lines for one row. A hold's jobs are shown in its place, with the hold's time left."""
    left = "" if row.kind == "process" else words.time_left(row)
    return [
        [
            each.user or output.UNKNOWN,
            _name(each),
            words.state(each.word),
            left,
            Cell(_note(each), Style.DIM),
        ]
        for each in row.jobs or [row]
    ]


def _name(row: Row) -> str:
    return f"{row.name} on {row.borrows_from}" if row.borrows_from else row.name or output.UNKNOWN


def _note(row: Row) -> str:
    if row.kind == "process":
        return f"pid {row.pid}, {output.size(row.memory_bytes)}"
    return row.note or (row.command if row.kind == "job" else None) or ""


def _queue_rows(waiters: list[HoldStatus]) -> list[table.Cells]:
    """Another user's sweep is one row, and one's own is cut short."""
    sweeps: dict[object, list[HoldStatus]] = {}
    for hold in waiters:
        sweeps.setdefault((hold.uid, hold.borrows_from) if hold.for_job else id(hold), []).append(
            hold
        )
    rows = []
    for jobs in sweeps.values():
        shown = _MOST_OWN_JOBS if jobs[0].uid == os.getuid() else 0
        shown = len(jobs) if len(jobs) <= shown + 1 else shown
        rows += [_queue_row(each) for each in jobs[:shown]]
        if rest := jobs[shown:]:
            where = f"on {rest[0].borrows_from}" if rest[0].borrows_from else "for GPUs"
            place, user, _, waited, _ = _queue_row(rest[0])
            rows.append(
                [
                    place,
                    user,
                    "",
                    waited,
                    f"{len(rest)} {'more ' if shown else ''}jobs wait {where}",
                ]
            )
    return rows


def _queue_row(hold: HoldStatus) -> table.Cells:
    return [
        str(hold.queue_position or output.UNKNOWN),
        hold.user or output.UNKNOWN,
        hold.label,
        words.time_since(hold.started_at),
        hold.reason or "waiting for GPUs",
    ]
