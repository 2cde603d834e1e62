"""Ask the cluster for a hold, and stay until all of it is held or none of it is."""

import logging
import os
import time

import ray
from ray.exceptions import ActorDiedError

from keep_gpu.errors import NeverFitsError, NotObtainedError, SettingsError, UnavailableError
from keep_gpu.machine.registration import new_name
from keep_gpu.remote.ray import cluster, compat
from keep_gpu.remote.ray.delay import Delay
from keep_gpu.remote.ray.fit import Verdict, fit
from keep_gpu.remote.ray.handle import POLL_SECONDS, RayHold
from keep_gpu.remote.ray.keeper import Keeper
from keep_gpu.remote.ray.records import RayHoldStatus
from keep_gpu.remote.ray.request import Request, Shape
from keep_gpu.settings import HoldSettings
from keep_gpu.system.processes import user_name
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

_KEEPER_SECONDS = 120


def obtain(shape: Shape, settings: HoldSettings) -> RayHoldStatus:
    """Return once every GPU is held. If this raises, or the process dies, nothing is left."""
    compat.require_store()  # or the keeper would fail, but only after taking the memory
    began = time.monotonic()
    request = Request(settings.name or new_name(), user_name(os.getuid()), shape, settings)
    if request.name in cluster.hold_names():
        raise _name_taken(request.name)
    if not settings.wait and (outlook := fit(shape, cluster.nodes())).verdict is Verdict.NEVER:
        raise NeverFitsError(f"{outlook.reason}\nAsk for less, or --wait for the cluster to grow.")
    with cluster.lease(request.name) as lease:
        hold = RayHold(request.name, _start_keeper(request, lease))
        try:
            return _wait_until_held(hold, request, began)
        except BaseException:
            hold.stop()
            raise


def _name_taken(name: str) -> SettingsError:
    return SettingsError(
        f"the cluster already has a hold named {name!r}; choose another name, or end it with "
        f"`keep-gpu ray stop {name}`"
    )


def _start_keeper(request: Request, lease: str) -> cluster.Actor:
    options = cluster.on_head() | {"lifetime": "detached", "max_task_retries": -1}
    try:
        keeper = cluster.start_actor(Keeper, request.name, request, lease, **options)
    except ValueError:  # another command has just taken the name
        raise _name_taken(request.name) from None
    try:
        ray.get(keeper.__ray_ready__.remote(), timeout=_KEEPER_SECONDS)
    except BaseException as error:
        RayHold(request.name, keeper).stop()
        head = f"head node {cluster.head_name()}"
        if isinstance(error, ActorDiedError):
            raise UnavailableError(f"{head}: {cluster.why_dead(error, 'keeper')}") from error
        if isinstance(error, TimeoutError):
            raise UnavailableError(f"{head} does not start the hold's keeper") from error
        raise
    return keeper


def _wait_until_held(hold: RayHold, request: Request, began: float) -> RayHoldStatus:
    entered: dict[str, float] = {}  # when each state was first seen
    told: Delay | None = None
    while True:
        status = hold.status()
        delay = Delay.of(status, lambda: fit(request.shape, cluster.nodes()))
        if delay is None:
            return status
        if delay.state == "unresponsive" and hold.name not in cluster.actor_names():
            raise UnavailableError(f"the keeper of {hold.name} was killed")
        now = time.monotonic()
        entered.setdefault(delay.state, now)
        if now - entered[delay.state] >= delay.usual_seconds:
            if delay.state != "allocating":
                _check_may_wait(request.settings, now - began, delay.reason)
            if delay != told:
                log.info("%s is %s: %s", hold.name, delay.state, delay.reason)
                told = delay
        time.sleep(POLL_SECONDS)


def _check_may_wait(settings: HoldSettings, waited: float, reason: str) -> None:
    if not settings.wait:
        raise NotObtainedError(f"{reason}\nAdd --wait to queue.")
    if (timeout := settings.wait_timeout) is not None and waited >= timeout:
        raise NotObtainedError(f"gave up after waiting {format_duration(timeout)}: {reason}")
