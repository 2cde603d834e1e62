"""Start a hold in a process of its own, which outlives its caller. Any thread may do so."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.hold import log
from keep_gpu.hold.events import Ended, Event, Obtained, Queued
from keep_gpu.machine.registration import new_name
from keep_gpu.settings import HoldSettings
from keep_gpu.status import HoldStatus
from keep_gpu.system import console, detach, files


@dataclass(frozen=True)
class Started:
    status: HoldStatus  # holding, or queued
    summary: str
    log: Path


def log_path(name: str) -> Path:
    return files.state_folder() / f"{name}.log"


def start(settings: HoldSettings) -> Started:
    """Return once the memory is held or the request is queued. If this raises, nothing is held."""
    name = settings.name or new_name()
    path = log_path(name)
    new_log = not path.exists()
    child = detach.Child(_be_the_hold, name, replace(settings, name=name), path)
    try:
        while isinstance(message := child.receive(), str):
            log.log.warning("%s", message)
        if isinstance(message, KeepGPUError):
            # All that it logged has been said, and a retry loop would pile the files up. But a
            # name that is refused may be that of a hold which has just started to write there.
            if new_log and not isinstance(message, SettingsError):
                path.unlink(missing_ok=True)
            raise message
    except BaseException:
        child.end()
        raise
    child.let_go()
    started: Started = message
    return started


def _be_the_hold(settings: HoldSettings, parent: detach.Parent) -> None:
    """Until the hold has started, the parent gets its warnings. Then it gets how that went."""
    from keep_gpu.hold.foreground import hold_until_it_ends  # the parent has no use for it

    def tell_parent(event: Event, hold: HoldStatus) -> None:
        level, text = log.describe(event, hold) or (logging.NOTSET, "")
        if level >= logging.WARNING:
            parent.send(text)
        elif isinstance(event, Obtained):
            parent.send(Started(hold, text, log_path(hold.name)))
        elif isinstance(event, Queued):
            parent.send(Started(hold, f"{hold.name} is {text}", log_path(hold.name)))
        elif isinstance(event, Ended):
            why = f"{hold.name} ended before it had started: {event.ending.reason}"
            parent.send(event.ending.error or HoldEndedError(why))

    try:
        hold_until_it_ends(settings, [tell_parent])
    except Exception as error:
        parent.send(console.as_our_error(error))
        raise
