"""Start a hold in a process of its own, which outlives its caller. Any thread may do so."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NotObtainedError,
    NotPermittedError,
    UnavailableError,
)
from keep_gpu.hold.events import Event, log
from keep_gpu.machine.registration import new_name
from keep_gpu.reports.history import hold_log
from keep_gpu.settings import HoldSettings
from keep_gpu.status import HoldStatus
from keep_gpu.system import console, detach


@dataclass(frozen=True)
class Started:
    status: HoldStatus  # holding, running or queued
    summary: str
    log: Path


def start(settings: HoldSettings, variables: Mapping[str, str] = {}) -> Started:
    """Return once the memory is held or the request is queued. If this raises, nothing is held.

    `variables` are set for the hold alone.
    """
    name = settings.name or new_name()
    path = hold_log(name)
    new_log, settings = not path.exists(), replace(settings, name=name)
    launch = detach.Launch.like_ours()._replace(environment={**os.environ, **variables})
    try:
        return await_start(
            detach.Child(f"{__name__}:be_the_hold", name, settings, path, launch),
            lambda warning: log.warning("%s", warning),
        )
    except (NotObtainedError, NotPermittedError, UnavailableError):
        if new_log:  # all that it logged has been said, and a retry loop would pile the files up
            path.unlink(missing_ok=True)
        raise


def await_start(child: detach.Child, on_warning: Callable[[str], None]) -> Started:
    """Until it has started, the child sends its warnings. Then it sends `Started`, or its error."""
    try:
        while isinstance(message := child.receive(), str):
            on_warning(message)
    except BaseException:
        child.end()
        raise
    if isinstance(message, KeepGPUError):
        child.wait()
        raise message
    child.let_go()
    started: Started = message
    return started


def tell_parent(parent: detach.Parent, path: Path, event: Event, hold: HoldStatus) -> None:
    """A subscriber, which sends the warnings, and `Started` for a request that has to wait."""
    if event.level >= logging.WARNING:
        parent.send(event.text)
    elif event.kind == "queued":
        parent.send(Started(hold, event.text, path))


def tell_parent_all(parent: detach.Parent, path: Path, event: Event, hold: HoldStatus) -> None:
    """As `tell_parent`, for a hold, which has also started once it has its memory."""
    tell_parent(parent, path, event, hold)
    if event.kind == "obtained":
        parent.send(Started(hold, event.text, path))
    elif event.is_last:
        parent.send(event.error or HoldEndedError(hold.ending_words))


def be_the_hold(settings: HoldSettings, parent: detach.Parent) -> None:
    from keep_gpu.hold.foreground import hold_until_it_ends  # the parent has no use for it

    path = hold_log(str(settings.name))
    try:
        hold_until_it_ends(settings, [partial(tell_parent_all, parent, path)], log_file=path)
    except Exception as error:
        parent.send(console.as_our_error(error))
        raise
