"""The `keep-gpu` command."""

import gc
import os
import sys

from keep_gpu.system import signals


def main() -> None:
    _fill_closed_streams()  # before anything is opened
    signals.defer()  # early, so that Ctrl-C during the imports below is not a traceback
    gc.disable()  # imports make no garbage, and searching for it would take a tenth of their time
    from keep_gpu.cli.app import run
    from keep_gpu.system.console import run_as_main

    run_as_main(run)


def _fill_closed_streams() -> None:
    """Open /dev/null in place of each standard stream that is closed.

    Otherwise a driver's file would get that descriptor, and with it the stream's output.
    Diagnostics are dropped, while writing data still fails.
    """
    for number, name, flags in [
        (0, "stdin", os.O_RDONLY),
        (1, "stdout", os.O_RDONLY),
        (2, "stderr", os.O_WRONLY),
    ]:
        if getattr(sys, name) is None:  # as Python leaves one that was closed at its start
            os.set_inheritable(os.open(os.devnull, flags), True)  # it gets the lowest free number
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))


if __name__ == "__main__":
    main()
