"""Several machines' usage, summed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from keep_gpu.errors import SettingsError, UnavailableError
from keep_gpu.ledger import period, queries
from keep_gpu.ledger.queries import FIGURES, KEYS, Total, Usage, UsageReport, share
from keep_gpu.options import checked, one_of
from keep_gpu.ssh import asking
from keep_gpu.ssh.hosts import Host
from keep_gpu.system.records import read_record
from keep_gpu.units import format_time


@dataclass(frozen=True)
class Coverage:
    host: str
    error: str | None  # why it is missing
    observed_seconds: float | None = None
    unobserved_seconds: float | None = None


def report(
    hosts: Sequence[Host], since: str | None, until: str | None, by: str
) -> tuple[UsageReport, list[Coverage]]:
    """Raises `UnavailableError` if every machine is missing."""
    if (by := checked("by", one_of(*KEYS), by)) == "gpu":
        raise SettingsError("machines share no GPUs, so --hosts goes with --by user, hold or day")
    asked, options = period.parse(since, until), {"by": by}
    # In UTC, as the machines' time zones may differ from the reader's.
    options |= {"since": format_time(asked.start)} if since else {}
    options |= {} if asked.is_open else {"until": format_time(asked.end)}
    parts, coverage = [], []
    answered_by: dict[object, str] = {}
    for answer in asking.ask_all(hosts, {"op": "usage", **options}):
        try:
            part = read_record(UsageReport, answer.content)
        except ValueError:
            coverage.append(Coverage(answer.host.name, answer.error or "its answer makes no sense"))
            continue
        # Until `serve` has run again after an upgrade, all machines read a shared home's ledger.
        first = answered_by.setdefault((part.observed_seconds, part.usage), answer.host.name)
        if part.usage and first != answer.host.name:
            coverage.append(Coverage(answer.host.name, f"it reads the same ledger as {first}"))
        else:
            parts.append(part)
            seen = part.observed_seconds, part.unobserved_seconds
            coverage.append(Coverage(answer.host.name, None, *seen))
    if not parts:
        causes = [f"  {each.host}: {each.error}" for each in coverage]
        raise UnavailableError("\n".join(["no machine has given its usage:", *causes]))
    return _sum_of(parts, by), coverage


def _sum_of(parts: Sequence[UsageReport], by: str) -> UsageReport:
    alike = defaultdict(list)
    for row in (row for part in parts for row in part.usage):
        alike[tuple(getattr(row, key) for key in KEYS[by])].append(row)
    rows = [_row(each) for each in alike.values()]
    best = max(parts, key=lambda part: part.observed_seconds)
    return UsageReport(
        usage=queries.in_order(rows, by),
        by=by,
        since=min(part.since for part in parts),
        until=max(part.until for part in parts),
        observed_seconds=best.observed_seconds,
        unobserved_seconds=best.unobserved_seconds,
        simulated=any(part.simulated for part in parts),
        total=_total([part.total for part in parts]),
        estimated=any(part.estimated for part in parts),
        recorded_since=min(part.since for part in parts),
    )


def _row(rows: Sequence[Usage]) -> Usage:
    sums = {name: _sum(getattr(row, name) for row in rows) for name in FIGURES}
    return replace(rows[0], **sums, estimated=any(row.estimated for row in rows))


def _total(totals: Sequence[Total]) -> Total:
    if len(totals) == 1:
        return totals[0]
    sums = {each.name: _sum(getattr(it, each.name) for it in totals) for each in fields(Total)}
    for name in ("busy", "idle", "asleep", "free"):
        whole = "asleep_capacity_seconds" if name == "asleep" else "capacity_seconds"
        sums[whole] = sums[whole] or 0.0
        sums[f"{name}_share"] = share(sums[f"{name}_seconds"], sums[whole])
    sums["longest_wait_seconds"] = max(
        (each.longest_wait_seconds for each in totals if each.longest_wait_seconds is not None),
        default=None,
    )
    # Neither follows from the machines' own figures.
    sums["all_taken_seconds"] = sums["median_wait_seconds"] = None
    return Total(**sums)


def _sum(figures: Iterable[Any]) -> Any:
    """Of those that are known, as in a ledger."""
    known = [each for each in figures if each is not None]
    return round(sum(known), 1) if known else None
