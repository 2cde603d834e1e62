"""`keep-gpu usage`"""

import csv
import io
from typing import TYPE_CHECKING, Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, Simulate, simulated_count
from keep_gpu.errors import SettingsError
from keep_gpu.ledger.locations import find_ledger
from keep_gpu.system import files
from keep_gpu.system.text import printable
from keep_gpu.units import format_duration

if TYPE_CHECKING:
    from keep_gpu.ledger.usage import Usage, UsageReport

_WHEN = "Such as 7d (ago), 2026-03-01 or 2026-03-01T14:30."


def command(
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help=f"{_WHEN} Default: the ledger's start.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Default: now.")] = None,
    by: Annotated[str, typer.Option(metavar="user|gpu|hold", help="What a row is.")] = "user",
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    ledger: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: the system service's, or else your own."),
    ] = None,
    simulate: Simulate = None,
) -> None:
    """Show held against used GPU time, as `serve` has recorded it."""
    from keep_gpu.ledger import usage  # --help has no use for SQLite

    if as_json and as_csv:
        raise SettingsError("give either --json or --csv")
    path = files.absolute(ledger) if ledger else None
    if path is None and simulated_count(simulate):
        path = find_ledger(simulated=True)
    report = usage.report(since, until, by, path)
    if as_json:
        output.print_json(report.to_json())
        return
    if as_csv:
        output.show(_csv(report, [*usage.KEYS[report.by], *usage.FIGURES]), end="")
    elif report.usage:
        output.show(_table(report))
    output.say(_coverage(report))


def _table(report: "UsageReport") -> str:
    names = {"user": ["USER"], "gpu": ["GPU", "UUID"], "hold": ["HOLD", "USER"]}[report.by]
    lines = [
        [*names, "HELD", "IDLE", "USED", "BUSY", "WAITED", "ENERGY", "UNKNOWN"],
        *([*_names(row, report.by), *_figures(row)] for row in report.usage),
    ]
    if not any(row.unknown_seconds for row in report.usage):
        lines = [line[:-1] for line in lines]
    return output.table(lines[0], lines[1:], spare=["UUID", "WAITED", "ENERGY", "BUSY"])


def _names(row: "Usage", by: str) -> list[str]:
    if by == "gpu":
        return [str(row.gpu), (row.uuid or output.UNKNOWN)[:12]]
    user = row.user or output.UNKNOWN
    return [row.hold or "(none)", user] if by == "hold" else [user]


def _figures(row: "Usage") -> list[str]:
    times = row.held_seconds, row.idle_seconds, row.used_seconds, row.busy_seconds
    waited, unknown = _time(row.waited_seconds), _time(row.unknown_seconds)
    return [*map(_time, times), waited, _energy(row.energy_joules), unknown]


def _time(seconds: float | None) -> str:
    if seconds is None:
        return output.UNKNOWN
    # GPU time is counted in hours: "3 d" of eight GPUs would read as a date range.
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else format_duration(seconds)


def _energy(joules: float | None) -> str:
    if joules is None:
        return output.UNKNOWN
    watt_hours = joules / 3600
    return f"{watt_hours / 1000:,.1f} kWh" if watt_hours >= 1000 else f"{watt_hours:.1f} Wh"


def _coverage(report: "UsageReport") -> str:
    from keep_gpu.ledger.database import WRITE_SECONDS

    label = "Simulated GPUs. " if report.simulated else ""
    period = f"from {report.since} to {report.until}"
    if not report.observed_seconds:
        return f"{label}Nothing was observed {period}, so that time is unknown."
    text = f"{label}Observed {format_duration(report.observed_seconds)} {period}."
    if report.unobserved_seconds > 2 * WRITE_SECONDS:  # less is just not written yet
        text += f" The other {format_duration(report.unobserved_seconds)} is unknown."
    return text if report.usage else f"{text} Nobody held, used or waited for a GPU."


def _csv(report: "UsageReport", columns: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(getattr(row, name)) for name in columns] for row in report.usage)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
