"""Start a hold in this process: with its log, its notifications and its name on the machine."""

import atexit
import functools
import logging
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from keep_gpu.errors import NotObtainedError, ReleaseTimeoutError, SettingsError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import GPU, HOLD_VARIABLE, Backend
from keep_gpu.hold import answers, events
from keep_gpu.hold.events import EventBus, Recording, Subscriber
from keep_gpu.hold.hold import RELEASE_SECONDS, ForJob, Hold
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.machine import directory, limits, registration
from keep_gpu.machine.server import Server
from keep_gpu.options import HoldSettings
from keep_gpu.status import Cause
from keep_gpu.system.processes import Process

_EXIT_SECONDS = 2
_RECORD_SECONDS = 30  # for a slow disk. A hold whose end is not written reads as lost

_started: "weakref.WeakSet[Hold]" = weakref.WeakSet()  # a running one is kept alive by its thread


os.register_at_fork(after_in_child=_started.clear)


def candidates(settings: HoldSettings, backend: Backend) -> list[GPU]:
    """The GPUs that the settings name. Raises `SettingsError` if this machine cannot obey."""
    if settings.engine == "driver" and backend.vendor == "amd":
        raise SettingsError("the driver engine is for NVIDIA GPUs; use 'auto' or 'torch' on ROCm")
    return detect.select(backend.gpus(), settings.gpu_ids)


def launch(
    settings: HoldSettings,
    backend: Backend,
    gpus: Sequence[GPU],
    to_log: Subscriber = events.to_log,
    *,
    subscribers: Iterable[Subscriber] = (),
    dedicated: bool = False,
    job: ForJob | None = None,
    recording: Recording | None = None,
    lessee: Process | None = None,
    can_give_way: bool = False,
) -> Hold:
    """Returns at once. Raises if its name is taken, or it asks for more time than is allowed.

    A hold with a `lessee` is provisional. Until it is confirmed it ends with that process, and it
    logs, notifies and records nothing.
    """
    if job is None:  # a job has a limit of its own, which its runner keeps
        if settings.give_way and not can_give_way:
            raise SettingsError("a program's own hold cannot give way; use keep_gpu.start()")
        settings = limits.current().applied_to(settings)
        if not can_give_way:  # its program, or Ray, counts on the GPUs that it has chosen
            settings = replace(settings, give_way=None)
        if settings.name:
            registration.check_not_in_spool(settings.name)
        _check_not_in_own_shell(settings, backend)
    hold = Hold(settings, backend, gpus, dedicated=dedicated, job=job)
    server, bus = _register(hold), EventBus()
    for subscriber in subscribers:
        bus.subscribe(subscriber)
    bus.subscribe(to_log, withheld=bool(lessee))
    if settings.notify:
        bus.subscribe(functools.partial(events.to_command, settings.notify), withheld=bool(lessee))
    if recording:
        bus.subscribe(recording, _RECORD_SECONDS, withheld=bool(lessee))
    hold.start(server, bus)
    if lessee:
        hold.lease_to(lessee)
    _started.add(hold)
    return hold


def launch_dedicated(settings: HoldSettings, **options: Any) -> Hold:
    """For a process that uses the GPUs for nothing else. Finding them can take seconds."""
    backend = detect.find_backend(settings.simulate, dedicated=True, engine=settings.engine)
    return launch(settings, backend, candidates(settings, backend), dedicated=True, **options)


def _check_not_in_own_shell(settings: HoldSettings, backend: Backend) -> None:
    """A request for free GPUs, under a hold's mask, could only wait for that very hold."""
    name = os.environ.get(HOLD_VARIABLE)
    if not name or settings.share or not (settings.count or settings.wait):
        return
    own = directory.own(name)
    held = {gpu.uuid for gpu in own.seen.gpus} if own and own.seen.has_gpus else set()
    if all(gpu.uuid in held for gpu in backend.gpus()):
        count = len(held) + (settings.asked_count or 1)
        raise NotObtainedError(
            f"this shell sees only {name}'s GPUs, so a new hold would wait for those\n"
            f"For more, use your hold: keep-gpu resize {name} --count {count}"
        )


def _register(hold: Hold) -> Server | None:
    """`None` where there are no abstract sockets."""
    server = Server(answers.responder_for(hold))
    try:
        registration.register(server, hold.name)
    except BaseException as error:
        server.close()
        if not isinstance(error, OSError):
            raise
        logging.getLogger(__name__).warning(
            "others will not see this hold, as it cannot open its socket: %s", error
        )
        return None
    return server


@atexit.register
def _release_all() -> None:
    """Get our threads out of the driver before the interpreter goes, but never wait long."""
    started, deadline = list(_started), time.monotonic() + _EXIT_SECONDS
    ending = Ending(Cause.RELEASED, "the program is exiting")
    for hold in started:
        hold.end(ending, drain=False)
    for hold in started:
        with suppress(ReleaseTimeoutError):
            hold.release(ending, deadline - time.monotonic())
    for hold in started:  # only a stalled disk takes this long
        hold.wait_for_subscribers(deadline + RELEASE_SECONDS - time.monotonic())
