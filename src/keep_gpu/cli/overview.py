"""The screen that answers "who has what, and when is it my turn?"."""

from keep_gpu.cli import output, table, words
from keep_gpu.cli.table import Cell, Column, Row, Style
from keep_gpu.machine.snapshot import ListedGPU, ListedProcess, Snapshot
from keep_gpu.status import HeldGPU, HoldStatus, Phase, State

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


def screen(machine: Snapshot) -> str:
    waiters = sorted(
        machine.waiters, key=lambda each: (each.borrows_from or "", each.queue_position or 0)
    )
    holders = [hold for hold in machine.holds if hold.phase is not Phase.QUEUED]
    rows = [row for gpu in machine.gpus for row in _rows_of(gpu, holders)]
    rows += _rows_elsewhere(machine, holders)
    parts = [table.render(_GPU_COLUMNS, rows)] if rows else []
    if waiters:
        parts.append(table.render(_QUEUE_COLUMNS, [_queue_row(each) for each in waiters]))
    return "\n\n".join(parts)


def _rows_of(gpu: ListedGPU, holders: list[HoldStatus]) -> list[Row]:
    on_it = [(hold, held) for hold in holders for held in hold.gpus if held.uuid == gpu.uuid]
    on_it = [(hold, held) for hold, held in on_it if _has_it(hold, held)]
    who = [
        _hold_cells(hold, held, holders, gpu)
        for hold, held in on_it
        if not _has_a_job(hold, held, holders)
    ]
    owners = {hold.uid for hold, _ in on_it}
    others = [each for each in gpu.workers if each.uid not in owners and not each.hold]
    others.sort(key=lambda each: each.used_bytes or 0, reverse=True)
    who += map(_process_cells, others[:_MOST_PROCESSES])
    if len(others) > _MOST_PROCESSES:
        who.append(
            ["", f"{len(others) - _MOST_PROCESSES} more", Cell("in use", Style.CYAN), "", ""]
        )
    if gpu.error or not who:
        state = "error" if gpu.error else "free" if gpu.free else "in use"
        note = "" if gpu.free else gpu.error or gpu.reason
        who.insert(0, ["", "", Cell(state, words.activity_style(gpu)), "", note])
    number = f"{gpu.index} (simulated)" if gpu.simulated else str(gpu.index)
    figures: Row = [
        number,
        words.memory_bar(gpu),
        words.memory_figure(gpu),
        output.percent(gpu.real_utilization),
    ]
    return [[*figures, *who[0]], *(["", "", "", "", *cells] for cells in who[1:])]


def _has_it(hold: HoldStatus, gpu: HeldGPU) -> bool:
    return hold.phase is not Phase.LOOKING and gpu.state != State.RELEASED


def _has_a_job(hold: HoldStatus, gpu: HeldGPU, holders: list[HoldStatus]) -> bool:
    """Then that job's row stands for both."""
    jobs = [each for each in holders if (each.uid, each.borrows_from) == (hold.uid, hold.name)]
    return any(held.uuid == gpu.uuid for job in jobs for held in job.gpus)


def _hold_cells(
    hold: HoldStatus, held: HeldGPU, holders: list[HoldStatus], gpu: ListedGPU | None = None
) -> Row:
    state, name, lasts_with = words.gpu_state(hold, held), hold.name, hold
    if gpu and held.state in (State.WORKING, State.RESTING, State.YIELDED) and not hold.for_job:
        idle = next((claim.idle for claim in gpu.claims if claim.pid == hold.pid), None)
        if idle is False:
            state = Cell("in use", Style.CYAN)
        elif idle and held.held_bytes:
            state = Cell("held, idle", Style.YELLOW)
    if hold.borrows_from:
        name = f"{hold.name} on {hold.borrows_from}"
        lenders = (
            each for each in holders if (each.uid, each.name) == (hold.uid, hold.borrows_from)
        )
        lasts_with = next(lenders, hold)
    note = hold.note or (hold.command if hold.for_job else None) or ""
    return [
        hold.user or output.UNKNOWN,
        name,
        state,
        words.time_left(lasts_with),
        Cell(note, Style.DIM),
    ]


def _process_cells(process: ListedProcess) -> Row:
    name, note = (
        process.name or output.UNKNOWN,
        f"pid {process.pid}, {output.size(process.used_bytes)}",
    )
    return [
        process.user or output.UNKNOWN,
        name,
        Cell("in use", Style.CYAN),
        "",
        Cell(note, Style.DIM),
    ]


def _rows_elsewhere(machine: Snapshot, holders: list[HoldStatus]) -> list[Row]:
    """Holds on pretend GPUs, on GPUs that the viewer's mask hides, or on none that is known."""
    listed = {gpu.uuid for gpu in machine.gpus}
    found = [
        (hold, held)
        for hold in holders
        for held in hold.gpus or [HeldGPU(uuid="-", state=hold.state)]
        if held.uuid not in listed and _has_it(hold, held) and not _has_a_job(hold, held, holders)
    ]
    found.sort(key=lambda each: (each[1].index is None, each[1].index or 0))
    return [
        [words.gpu_number(hold, held), "", "", "", *_hold_cells(hold, held, holders)]
        for hold, held in found
    ]


def _queue_row(hold: HoldStatus) -> Row:
    return [
        str(hold.queue_position or output.UNKNOWN),
        hold.user or output.UNKNOWN,
        hold.label,
        words.time_since(hold.started_at),
        hold.reason or "waiting for GPUs",
    ]
