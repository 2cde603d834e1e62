"""`keep-gpu usage`"""

import csv
import io
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.flags import Hosts, Json, Simulate, simulated_count
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError
from keep_gpu.ledger import summary
from keep_gpu.ledger.locations import find_ledger
from keep_gpu.system import files
from keep_gpu.system.text import printable
from keep_gpu.units import format_duration, parse_time

if TYPE_CHECKING:
    from keep_gpu.ledger.queries import Usage, UsageReport
    from keep_gpu.ssh.summing import Coverage

_WHEN = "Such as 7d (ago), today, yesterday, 2026-03-01 or 2026-03-01T14:30."
_MOST_HOLDS = 20
_NAMES = {
    "user": [Column("USER", least=18)],
    "gpu": [Column("GPU"), Column("UUID", importance=1)],
    "hold": [Column("HOLD", least=18), Column("USER", least=14)],
    "day": [Column("DAY")],
}


def usage_command(
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help=f"{_WHEN} Default: the ledger's start.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Default: now. For one day, repeat --since.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="user|gpu|hold|day", help="What a row is.")] = "user",
    hosts: Hosts = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    ledger: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: the system service's, or else your own."),
    ] = None,
    simulate: Simulate = None,
) -> None:
    """Show held against used GPU time, as `serve` has recorded it."""
    from keep_gpu.ledger import queries  # --help has no use for SQLite

    if as_json and as_csv:
        raise SettingsError("give either --json or --csv")
    path = files.absolute(ledger) if ledger else None
    if path is None and simulated_count(simulate):
        path = find_ledger(simulated=True)
    machines: list[Coverage] = []
    if hosts is None:
        report = queries.report(since, until, by, path)
    elif path:
        raise SettingsError("--hosts reads each machine's own ledger, and no other")
    else:
        from keep_gpu.ssh import hosts as lab
        from keep_gpu.ssh import summing

        report, machines = summing.report(lab.named(hosts), since, until, by)
    if as_json:
        listed = {"hosts": list(map(vars, machines))} if machines else {}
        output.print_json(report.to_json() | listed)
        return
    if as_csv:
        output.show(_csv(report), end="")
    elif report.usage:
        output.show(f"{_table(report)}\n")
    output.say("\n".join([*_coverage(report), *_of_machines(machines, report)]))
    if report.total.capacity_seconds and not as_csv:
        output.show("\n".join(summary.sentences(report.total)))


def _table(report: "UsageReport") -> str:
    rows = report.usage[:_MOST_HOLDS] if report.by == "hold" else report.usage
    idle = [row.unused_seconds if report.by == "gpu" else row.idle_seconds for row in rows]
    figures: dict[Column, list[float | None]] = {
        Column("HELD"): [row.held_seconds for row in rows],
        Column("IDLE"): idle,
        Column("ASLEEP"): [row.asleep_seconds for row in rows],
        Column("USED", importance=6): [row.used_seconds for row in rows],
        Column("BUSY", importance=4): [row.busy_seconds for row in rows],
        Column("WAITED"): [row.waited_seconds for row in rows],
        Column("BEHIND OWN", importance=2): [row.waited_on_hold_seconds for row in rows],
        Column("ENERGY", importance=3): [row.energy_joules for row in rows],
        Column("UNKNOWN", importance=5): [row.unknown_seconds for row in rows],
    }
    shown = {
        column: map(_energy if column.title == "ENERGY" else _time, values)
        for column, values in figures.items()
        if any(values) or column.title not in ("BEHIND OWN", "UNKNOWN")
    }
    lines = [
        [*_names(row, report.by), *cells] for row, *cells in zip(rows, *shown.values(), strict=True)
    ]
    text = table.render([*_NAMES[report.by], *shown], lines)
    more = len(report.usage) - len(rows)
    return f"{text}\nand {more:,} more, which --csv and --json list" if more else text


def _names(row: "Usage", by: str) -> list[str]:
    if by == "day":
        return [f"{row.day}{' ~' * row.estimated}"]
    if by == "gpu":
        return [str(row.gpu), (row.uuid or output.UNKNOWN)[:12]]
    user = row.user or output.UNKNOWN
    return [row.hold or "(none)", user] if by == "hold" else [user]


def _time(seconds: float | None) -> str:
    return output.UNKNOWN if seconds is None else summary.gpu_time(seconds)


def _energy(joules: float | None) -> str:
    if joules is None:
        return output.UNKNOWN
    watt_hours = joules / 3600
    return f"{watt_hours / 1000:,.1f} kWh" if watt_hours >= 1000 else f"{watt_hours:.1f} Wh"


def _coverage(report: "UsageReport") -> Iterator[str]:
    from keep_gpu.ledger.database import WRITE_SECONDS

    label = "Simulated GPUs. " if report.simulated else ""
    period = f"from {_local(report.since)} to {_local(report.until, ' %Z')}"
    if report.recorded_since is None:
        yield f"{label}Nothing is recorded yet."
    elif not report.observed_seconds:
        yield f"{label}Nothing was observed {period}."
        yield f"That time is unknown. The ledger begins at {_local(report.recorded_since)}."
    else:
        yield f"{label}Observed {format_duration(report.observed_seconds)} {period}."
        if report.unobserved_seconds > 2 * WRITE_SECONDS:  # less is just not written yet
            yield f"The other {format_duration(report.unobserved_seconds)} is unknown."
        if not report.usage:
            yield "Nobody held, used or waited for a GPU."
    if report.estimated:
        which = "Days with ~" if report.by == "day" else "These figures"
        yield f"{which} are estimates: after 35 days, the ledger keeps only UTC days."


def _of_machines(machines: "list[Coverage]", report: "UsageReport") -> Iterator[str]:
    if summed := [each.host for each in machines if not each.error]:
        yield f"This is the sum of {', '.join(summed)}."
    for each in machines:
        if each.error:
            yield f"{each.host} is missing: {each.error}"
        elif (observed := each.observed_seconds or 0) < 0.95 * report.observed_seconds:
            yield f"{each.host} was observed for only {format_duration(observed)}."


def _local(moment: str, zone: str = "") -> str:
    return time.strftime(f"%Y-%m-%d %H:%M{zone}", time.localtime(parse_time(moment)))


def _csv(report: "UsageReport") -> str:
    text, columns = io.StringIO(), report.columns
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
