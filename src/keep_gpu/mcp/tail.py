"""The end of a log, small enough for an agent's context however large the file is."""

import os
from dataclasses import dataclass
from pathlib import Path

from keep_gpu.errors import KeepGPUError

MOST_BYTES = 16 * 1024


@dataclass(frozen=True)
class LogTail:
    path: str
    lines: list[str]
    truncated: bool  # there is more before these lines, and the first may lack its beginning


def tail(path: Path, count: int) -> LogTail:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - MOST_BYTES))
            text = file.read(MOST_BYTES).decode(errors="replace")
    except OSError as error:
        raise KeepGPUError(f"cannot read {path}: {error.strerror}") from None
    lines = text.removesuffix("\n").split("\n") if text else []
    # A progress bar redraws its line after each carriage return, and only the last drawing counts.
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in lines[-count:]]
    return LogTail(str(path), shown, truncated=start > 0 or len(lines) > count)
