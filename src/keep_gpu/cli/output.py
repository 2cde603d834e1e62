"""Data to stdout, diagnostics to stderr, and everybody's text shown as text."""

import contextlib
import json
import os
import signal
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from keep_gpu.errors import KeepGPUError
from keep_gpu.system.console import say as say
from keep_gpu.system.text import printable
from keep_gpu.units import format_bytes

UNKNOWN = "?"

Row = Sequence[str]


def show(text: str, end: str = "\n") -> None:
    with _writing_data():
        print(text, end=end, flush=True)


def show_bytes(data: bytes) -> None:
    with _writing_data():
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


@contextlib.contextmanager
def _writing_data() -> Iterator[None]:
    """Unlike a diagnostic, data is what the command is for, so losing it is an error."""
    try:
        yield
    except BrokenPipeError:
        raise SystemExit(128 + signal.SIGPIPE) from None  # as after `| head`, which needs no word
    except OSError as error:
        raise KeepGPUError(f"cannot write the output: {error.strerror}") from None


def print_json(report: object) -> None:
    show(json.dumps(report, indent=2))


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
    if text.isascii():
        return len(text)
    spacing = [char for char in text if not unicodedata.combining(char)]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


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

    def redraw(content: str) -> None:
        text = Text(content, no_wrap=True, overflow="ellipsis")
        text.stylize("bold", 0, len(content.partition("\n")[0]))
        with contextlib.suppress(OSError):  # the terminal may hang up before we hear of it
            display.update(text, refresh=True)

    display.start()
    try:
        yield redraw
    finally:
        with contextlib.suppress(OSError):
            display.stop()
