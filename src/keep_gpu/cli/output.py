"""Data to stdout, diagnostics to stderr, and everybody's text shown as text."""

import contextlib
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict

from keep_gpu.errors import KeepGPUError
from keep_gpu.status import HoldStatus
from keep_gpu.system.console import complain
from keep_gpu.system.console import say as say
from keep_gpu.units import format_bytes

UNKNOWN = "?"

_owes_json = False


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
    global _owes_json
    _owes_json = False
    try:
        yield
    except BrokenPipeError:
        raise SystemExit(128 + signal.SIGPIPE) from None  # as after `| head`; no message needed
    except OSError as error:
        raise KeepGPUError(f"cannot write the output: {error.strerror}") from None


def expect_json(wanted: bool) -> bool:
    global _owes_json
    _owes_json = wanted
    return wanted


def owes_json() -> bool:
    """Whether `--json` was given, and nothing has been printed yet."""
    return _owes_json


def error_record(error: KeepGPUError) -> dict[str, object]:
    kind = type(error).__name__
    return {"kind": kind, "message": error.for_commands, "exit_code": error.exit_code}


def print_json(report: object) -> None:
    show(json.dumps(report, indent=2))


def announce(started: HoldStatus, text: str, as_json: bool) -> None:
    """Of a hold or a job that has just begun. A script gets its name."""
    say(text)
    try:
        if as_json:
            from keep_gpu.machine import snapshot  # slow to load

            print_json(asdict(snapshot.latest(started)))
        elif not sys.stdout.isatty():
            show(started.name)
    except KeepGPUError as error:  # it has started all the same, and a failure would deny that
        complain(error)


def size(count: float | None) -> str:
    return UNKNOWN if count is None else format_bytes(count)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0f}%"


def watts(power: float | None) -> str:
    return UNKNOWN if power is None else f"{power:.0f} W"


def on_terminal() -> bool:
    """Whether a live display would be seen, and not scribble over somebody's prompt."""
    try:
        in_front = os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except (OSError, ValueError):
        in_front = True  # not our controlling terminal, so there is no job control to respect
    return sys.stdout.isatty() and in_front and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def live() -> Iterator[Callable[[str], None]]:
    """A part of the terminal that the yielded function redraws. Log lines scroll above it.

    Without a terminal, each picture is printed after the last.
    """
    if not on_terminal():
        yield lambda content: show(f"{content}\n")
        return
    from rich.live import Live  # slow to load, and only terminals need it
    from rich.text import Text

    # Tables ask the real stdout what it can show.
    display = Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    turn = threading.Lock()  # or a line from another thread would erase by a stale height

    class AboveTheDisplay(io.StringIO):
        def write(self, text: str) -> int:
            with turn:
                display.console.print(Text(text.removesuffix("\n")), soft_wrap=True)
            return len(text)

    def redraw(content: str) -> None:
        text = Text.from_ansi(content, no_wrap=True, overflow="ellipsis")
        with turn, contextlib.suppress(OSError):  # the terminal may hang up before we hear of it
            display.update(text, refresh=True)

    with contextlib.redirect_stderr(AboveTheDisplay() if sys.stderr.isatty() else sys.stderr):
        with turn:
            display.start()
        try:
            yield redraw
        finally:
            with turn, contextlib.suppress(OSError):
                display.stop()
