"""`keep-gpu history`"""

import gc
import json
import socket
import time
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, complete_past_name
from keep_gpu.cli.table import Cell, Cells, Column, Style, render
from keep_gpu.parsers import checked
from keep_gpu.reports import history
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.units import format_bytes, format_duration, parse_duration, parse_time

_COLUMNS = [
    Column("NAME", least=18),
    Column("KIND", importance=3),
    Column("QUEUED"),
    Column("RAN", right=True),
    Column("PEAK", importance=2, right=True),
    Column("OUTCOME", least=31),
    Column("COMMAND", least=16, importance=1),
]
_STYLES = {
    "completed": Style.GREEN,
    history.RUNNING: Style.CYAN,
    **dict.fromkeys(["oom", "failed", "timeout", "not_obtained", history.LOST], Style.RED),
}


def command(
    name: Annotated[
        str | None,
        typer.Argument(help="Only those of this name.", autocompletion=complete_past_name),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only this far back, such as 2d or 12h.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List your own holds and jobs, newest first, with how each went."""
    seconds = None if since is None else checked("--since", parse_duration, since)
    gc.disable()  # it would search thousands of records for cycles, again and again
    records = history.records(name, seconds)
    if as_json:  # on one line, since indenting thousands of records takes a second
        output.show(json.dumps({"history": records}, default=vars))
    elif records:
        output.show(render(_COLUMNS, [_row(record) for record in records]))
    else:
        output.say(
            "There is nothing in your history that matches."
            if name or since
            else "Your history is empty."
        )


def _row(record: HistoryRecord) -> Cells:
    queued = time.strftime("%m-%d %H:%M", time.localtime(parse_time(record.queued_at)))
    peaks = [gpu.peak_bytes for gpu in record.gpus.values() if gpu.peak_bytes is not None]
    kind = f"simulated {record.kind}" if record.simulated else record.kind
    peak = format_bytes(max(peaks)) if peaks else "-"
    outcome = Cell(_outcome(record), _STYLES.get(record.outcome, Style.PLAIN))
    return [record.name, kind, queued, _runtime(record), peak, outcome, record.command or ""]


def _runtime(record: HistoryRecord) -> str:
    if not record.started_at:
        return "-"
    if record.report:
        return format_duration(record.report.runtime_seconds)
    if record.is_over and not record.ended_at:
        return output.UNKNOWN
    end = parse_time(record.ended_at) if record.ended_at else time.time()
    return format_duration(end - parse_time(record.started_at))


def _outcome(record: HistoryRecord) -> str:
    if record.outcome == "oom":
        shortfalls = [gpu.shortfall_bytes or 0 for gpu in record.gpus.values()]
        short = max(shortfalls, default=0)
        return f"out of memory, {format_bytes(short)} short" if short else "out of memory"
    if record.outcome == "failed" and record.kind == "job" and record.started_at:
        return f"failed, exit {record.exit_code}"
    if record.outcome in ("failed", "not_obtained"):
        return f"{record.outcome.replace('_', ' ')}: {record.reason}"
    if record.outcome == "stopped" and record.reason:
        return record.reason  # by whom, and why
    if record.outcome == "cancelled" and record.reason:
        return f"cancelled: {record.reason}"
    if not record.is_over and record.host != socket.gethostname():
        return f"{record.outcome} on {record.host}, or lost"
    return record.outcome
