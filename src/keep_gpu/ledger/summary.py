"""A period's total in words, for `usage` and the page alike."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keep_gpu.system.text import plural
from keep_gpu.units import format_duration

if TYPE_CHECKING:  # --help has no use for SQLite
    from keep_gpu.ledger.queries import Total


def gpu_time(seconds: float) -> str:
    """In hours, as "3 d" of eight GPUs would read as a date range."""
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else format_duration(seconds)


def sentences(total: "Total") -> Iterator[str]:
    if not total.capacity_seconds:
        return
    shares = {
        "busy": total.busy_share,
        "idle": total.idle_share,
        "asleep": total.asleep_share,
        "free": total.free_share,
    }
    parts = [
        f"{word} unknown" if share is None else f"{share:.0%} {word}"
        for word, share in shares.items()
    ]
    yield f"Of {gpu_time(total.capacity_seconds)} of GPU time: {', '.join(parts)}."
    if not total.asleep_capacity_seconds:
        yield "An older keep-gpu recorded this time, without asleep time or lengths of waits."
        return
    older = total.capacity_seconds - total.asleep_capacity_seconds
    if (unknown := total.unknown_load_seconds / total.capacity_seconds) >= 0.01:
        yield f"{unknown:.0%} was in use at a load that is unknown."
    rest = 1 - unknown - sum(filter(None, shares.values()))
    if older > 0:
        yield f"An older keep-gpu recorded {gpu_time(older)} of it. Asleep time leaves that out."
        yield "Since the upgrade:"
    elif None not in shares.values() and rest >= 0.01:
        yield f"The other {rest:.0%} was in use, below full load."
    if taken := total.all_taken_seconds:
        yield f"Every GPU was taken for {format_duration(taken)}."
    elif taken is not None:
        yield "A GPU was always free."
    if total.waits:
        lengths = {"median": total.median_wait_seconds, "longest": total.longest_wait_seconds}
        known = [f"{word} {format_duration(it)}" for word, it in lengths.items() if it is not None]
        yield f"{plural(total.waits, 'request')} waited for GPUs: {', '.join(known)}."
    else:
        yield "Nobody waited for the machine."
