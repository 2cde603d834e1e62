"""What each GPU was doing over the last day or week, in equal slices."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.ledger import database
from keep_gpu.ledger.database import DAY, HOUR, MINUTE, SCALE
from keep_gpu.ledger.tally import Grouping
from keep_gpu.parsers import checked, one_of
from keep_gpu.units import Timestamp, format_time

# Each span's length and slice. No slice is shorter than the ledger's buckets are at that age.
_SPANS = {"day": (DAY, 10 * MINUTE), "week": (7 * DAY, HOUR)}

_QUERY = f"""
    SELECT uuid, (bucket - :start) / :size,
        total(used) / {SCALE}, total(observed - used - free) / {SCALE}, total(free) / {SCALE}
    FROM tallies JOIN gpus ON gpus.id = gpu
    WHERE view = {Grouping.GPU.value} AND bucket >= :start AND bucket < :end
    GROUP BY 1, 2
"""


@dataclass(frozen=True)
class Track:
    """Seconds in each slice. Whatever they leave of it is unknown."""

    used_seconds: list[int]
    idle_seconds: list[int]  # held, with nobody's work on the GPU
    free_seconds: list[int]


@dataclass(frozen=True)
class Timeline:
    start: Timestamp
    slice_seconds: int
    slices: int  # the last one is still under way
    gpus: dict[str, Track]  # by UUID; one that was never seen in this time is left out


def read(ledger: Path, span: str = "day") -> Timeline:
    length, size = _SPANS[checked("span", one_of(*_SPANS), span)]
    end, count = math.ceil(time.time() / size) * size, length // size
    tracks: dict[str, Track] = {}
    with database.reading(ledger) as connection:
        rows = connection.execute(_QUERY, {"start": end - length, "end": end, "size": size})
        for uuid, place, used, idle, free in rows:
            if uuid not in tracks:
                tracks[uuid] = Track([0] * count, [0] * count, [0] * count)
            tracks[uuid].used_seconds[place] = round(used)
            tracks[uuid].idle_seconds[place] = round(idle)
            tracks[uuid].free_seconds[place] = round(free)
    return Timeline(format_time(end - length), size, count, tracks)
