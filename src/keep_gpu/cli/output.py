"""Data to stdout, diagnostics to stderr, and everybody's text shown as text."""

import contextlib
import json
import logging
import os
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from keep_gpu.errors import KeepGPUError
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import format_bytes

UNKNOWN = "?"

Row = Sequence[str]


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def say(message: str) -> None:
    """A diagnostic. Losing it, as to a closed terminal or a full disk, is no reason to fail."""
    with contextlib.suppress(OSError):
        print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def complaint(error: Exception) -> str:
    if isinstance(error, KeepGPUError):
        return f"keep-gpu: {error}"
    return f"keep-gpu: unexpected {type(error).__name__}: {first_line(error)} (--debug shows where)"


def exit_code(error: Exception) -> int:
    return error.exit_code if isinstance(error, KeepGPUError) else 1


def size(count: float | None) -> str:
    return UNKNOWN if count is None else format_bytes(count)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0f}%"


def table(header: Row, rows: Sequence[Row]) -> str:
    """Aligned plain text, one line for each row."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def on_terminal() -> bool:
    """Whether a live display would be seen, and not scribble over somebody's prompt."""
    try:
        in_front = os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except (OSError, ValueError):
        in_front = True  # not our controlling terminal, so there is no job control to respect
    return sys.stdout.isatty() and in_front and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def live() -> Iterator[Callable[[str], None]]:
    """A part of the terminal that the yielded function redraws. Log lines scroll above it."""
    from rich.live import Live  # slow to load, and only terminals need it
    from rich.text import Text

    display = Live(auto_refresh=False, redirect_stderr=sys.stderr.isatty())

    def show(content: str) -> None:
        text = Text(content, no_wrap=True, overflow="ellipsis")
        text.stylize("bold", 0, len(content.partition("\n")[0]))
        with contextlib.suppress(OSError):  # the terminal may hang up before we hear of it
            display.update(text, refresh=True)

    display.start()
    try:
        yield show
    finally:
        with contextlib.suppress(OSError):
            display.stop()


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = "warning: " if record.levelno >= logging.WARNING else ""
        say(f"{clock} {level}{printable(record.getMessage())}")
        if record.exc_info:
            say(logging.Formatter().formatException(record.exc_info))


def log_to_stderr(debug: bool) -> None:
    logger = logging.getLogger("keep_gpu")
    logger.handlers = [_LogLines()]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if debug else logging.INFO)


def hide_state_changes() -> None:
    """For commands in which a hold is only the means. Warnings and --debug still show."""
    if not logging.getLogger("keep_gpu").isEnabledFor(logging.DEBUG):
        logging.getLogger("keep_gpu.control.controller").setLevel(logging.WARNING)
