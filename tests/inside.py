"""Run a test's body inside its box, where the simulator lies beneath the real libraries.

The simulator must be preloaded, so the body needs another process.
"""

import faulthandler
import functools
import importlib
import traceback
from pathlib import Path

import pytest

from tests.forking import Forked
from tests.gpusim import gpusim
from tests.support import Box


def inside(test):
    """The test takes `box`, and otherwise only plain values. `box.torch` says if it needs that."""

    @functools.wraps(test)
    def outside(box, **values):
        log = box.folder / "inside.log"
        arguments = [test.__module__, test.__name__, box.folder, box.env, values]
        imports = [__name__, *["torch"] * getattr(box, "torch", False)]
        if Forked(f"{__name__}:_run", arguments, box.env, [log, log], imports).wait() != 0:
            pytest.fail(log.read_text(), pytrace=False)

    outside.runs_inside = True
    return outside


def _run(module, name, folder, env, values):
    faulthandler.dump_traceback_later(150, exit=True)
    state = env.get("GPUSIM_STATE")
    box = Box(Path(folder), env, gpusim.Machine(Path(state), env) if state else None)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(box, **values)
    except BaseException as error:
        frames = error.__traceback__.tb_next  # this frame has the whole environment in its locals
        shown = traceback.TracebackException(type(error), error, frames, capture_locals=True)
        for frame in shown.stack:
            frame.locals = frame.locals if frame.name == name else None
        print("".join(line[:2000] for line in shown.format()), flush=True)
        return 1
    return 0
