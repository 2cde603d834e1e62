"""Which `--need` a job on a hold should be given next time. Pure."""

import math
from collections.abc import Iterable, Sequence

from keep_gpu.jobs.oom.diagnosis import FailedAllocation
from keep_gpu.reports.report import GPUReport
from keep_gpu.units import GIB, format_bytes

_MARGIN = 1.25  # a peak is sampled, and the next trial may differ
_SMALL_SHARE = 0.45  # of the card: two such jobs fit side by side


def after_running_out(
    hold: str,
    need_bytes: int,
    kept_bytes: int,
    gpus: Iterable[GPUReport],
    refusals: Sequence[FailedAllocation],
    card_bytes: int,
) -> str:
    """For a job that borrowed a part of each GPU."""
    peak = max(gpu.peak_bytes or 0 for gpu in gpus)
    # It had at least its need, and sampling may have missed its peak. Without figures, double it.
    wanted = max(
        max(peak + (each.asked_bytes or 0), need_bytes + (each.shortfall_bytes or need_bytes))
        for each in refusals
    )
    kept = f"{hold} kept {format_bytes(kept_bytes)}" if kept_bytes else f"{hold} kept nothing"
    instead = _flag(wanted) if wanted + GIB < card_bytes else "it without --need"
    return f"{kept} beside its need of {format_bytes(need_bytes)}; try {instead}"


def after_a_small_peak(hold: str, gpus: Iterable[GPUReport], card_bytes: int) -> str | None:
    """For a job that completed on whole GPUs."""
    peaks = [gpu.peak_bytes if gpu.given and not gpu.partial else None for gpu in gpus]
    if not all(peaks):
        return None
    if (wanted := max(filter(None, peaks)) * _MARGIN) > card_bytes * _SMALL_SHARE:
        return None
    return f"with {_flag(wanted)}, {hold} would keep the rest of the card for you"


def _flag(size_bytes: float) -> str:
    return f"--need {math.ceil(size_bytes / GIB)}GiB"
