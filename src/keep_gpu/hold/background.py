"""Start a hold in a process of its own, which outlives its caller. Any thread may do so."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from keep_gpu.errors import NotObtainedError, NotPermittedError, UnavailableError
from keep_gpu.hold.events import log
from keep_gpu.machine.registration import new_name
from keep_gpu.options import HoldSettings
from keep_gpu.status import HoldStatus
from keep_gpu.storage.history import hold_log
from keep_gpu.system import files, spawn
from keep_gpu.system.processes import Process


class Started(NamedTuple):
    status: HoldStatus  # holding, running or queued
    summary: str


def start(settings: HoldSettings, variables: Mapping[str, str] = {}) -> Started:
    """Return once the memory is held or the request is queued. If this raises, nothing is held.

    `variables` are set for the hold alone.
    """
    name = settings.name or new_name()
    new_log = not files.exists(hold_log(name))
    try:
        return await_start(spawn_hold(replace(settings, name=name), variables))
    except (NotObtainedError, NotPermittedError, UnavailableError):
        if new_log:  # all that it logged has been said, and a retry loop would pile the files up
            hold_log(name).unlink(missing_ok=True)
        raise


def spawn_hold(
    settings: HoldSettings, variables: Mapping[str, str] = {}, lessee: Process | None = None
) -> spawn.Child:
    """The child sends each event with the hold's status. `launch` says what a `lessee` is."""
    name, task = str(settings.name), (settings, lessee)
    main = "keep_gpu.hold.foreground:hold_in_background"
    return spawn.Child(main, name, task, hold_log(name), {**os.environ, **variables})


def await_start(
    child: spawn.Child, on_warning: Callable[[str], None] = lambda text: log.warning("%s", text)
) -> Started:
    """For a hold's process or a job's. If this raises, that process has ended."""
    while True:
        event, status = child.receive()
        if event.kind in ("queued", "obtained"):
            child.let_go()
            return Started(status, event.text)
        if event.level >= logging.WARNING:
            on_warning(event.text)
