"""Run one command, and turn its errors into a message and an exit code."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from typing import NoReturn

from keep_gpu.cli import output
from keep_gpu.cli.flags import read_plain

_JOB_OPTIONS = ("hold", "timeout", "kill-after", "report")


def _dispatch(arguments: list[str]) -> None:
    """Each branch imports only what it runs."""
    first, rest = arguments[:1], arguments[1:]
    if "_KEEP_GPU_COMPLETE" not in os.environ and (plain := read_plain(arguments)):
        from keep_gpu.cli.hold import hold

        return hold(plain[0])
    if first == ["start"] and (plain := read_plain(rest)):
        from keep_gpu.cli.background import start

        return start(plain[0])
    if first == ["run"] and "--" in rest[:-1]:
        from keep_gpu.cli.job import NOT_FOR_JOBS, run_job

        split = rest.index("--")
        if plain := read_plain(rest[:split], NOT_FOR_JOBS, _JOB_OPTIONS):
            own = {key.replace("-", "_"): value for key, value in plain[1].items()}
            return run_job(plain[0], rest[split + 1 :], **own)
    from keep_gpu.cli.commands import build

    build(arguments)(arguments, prog_name="keep-gpu")
    return None


def _asks_for_debug(arguments: list[str]) -> bool:
    """`--debug` may stand anywhere, except that after a job's program it is the job's."""
    if "--debug" not in arguments:
        return False
    before = arguments[: arguments.index("--debug")]
    return before[:1] != ["run"] or read_plain(before[1:], own=_JOB_OPTIONS) is not None


def run() -> NoReturn:
    arguments = sys.argv[1:]
    debug = _asks_for_debug(arguments)
    if debug:
        arguments.remove("--debug")
    output.log_to_stderr(debug)
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's; we need none
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = 0
    try:
        _dispatch(arguments)
    except SystemExit as ending:
        code = int(ending.code or 0)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        if debug:
            traceback.print_exc()
        output.say(output.complaint(error))
        code = output.exit_code(error)
    _exit(code)


def _exit(code: int) -> NoReturn:
    if "ray" in sys.modules:
        sys.exit(code)  # it disconnects in its exit handlers
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # Tearing torch down takes a second, for which its context would stay on the card.
    os._exit(code)
