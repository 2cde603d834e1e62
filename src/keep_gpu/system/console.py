"""What a process of ours says on stderr, and how it exits."""

import contextlib
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from keep_gpu.errors import KeepGPUError
from keep_gpu.system import processes
from keep_gpu.system.text import first_line, printable

_PACKAGE_LOG = logging.getLogger("keep_gpu")


def say(message: str) -> None:
    """A diagnostic. Losing it, as to a closed terminal or a full disk, is no reason to fail."""
    with contextlib.suppress(OSError):
        # In one write, so that lines from several threads do not run into each other.
        sys.stderr.write("".join(f"{printable(line)}\n" for line in message.split("\n")))
        sys.stderr.flush()


def as_our_error(error: Exception) -> KeepGPUError:
    """The error itself, or for a bug, one that stands for it."""
    if isinstance(error, KeepGPUError):
        return error
    ours = KeepGPUError(f"unexpected {type(error).__name__}: {first_line(error)}")
    ours.__cause__ = error
    # An import fails during an upgrade, and a thread is refused at the limit on processes.
    ours.may_pass = isinstance(error, OSError | MemoryError | ImportError) or "new thread" in str(
        error
    )
    return ours


def complain(error: Exception) -> None:
    if is_debugging():
        say("".join(traceback.format_exception(error)))
    hint = "" if isinstance(error, KeepGPUError) else " (--debug shows where)"
    say(f"keep-gpu: {as_our_error(error).for_commands}{hint}")


def is_debugging() -> bool:
    return _PACKAGE_LOG.isEnabledFor(logging.DEBUG)


def start_debugging() -> None:
    _PACKAGE_LOG.setLevel(logging.DEBUG)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = "warning: " if record.levelno >= logging.WARNING else ""
        say(f"{clock} {level}{printable(record.getMessage())}")
        if record.exc_info:
            say(logging.Formatter().formatException(record.exc_info))


def run_as_main(main: Callable[[], object]) -> NoReturn:
    """Log to stderr, turn an error into a message and an exit code, and exit."""
    processes.take_our_name()
    _PACKAGE_LOG.handlers = [_LogLines()]
    _PACKAGE_LOG.propagate = False
    _PACKAGE_LOG.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's; we need none
    code = 0
    try:
        try:
            main()
        except Exception as error:
            code = as_our_error(error).exit_code
            complain(error)
    except SystemExit as ending:
        code = int(ending.code or 0)
    except KeyboardInterrupt:
        code = code or 130
    if "ray" in sys.modules:
        sys.exit(code)  # it disconnects in its exit handlers
    # Tearing torch down would keep its context on the card for a second, and flushing would wait
    # for any thread that is stuck on a stalled stream. So whoever prints also flushes.
    os._exit(code)
