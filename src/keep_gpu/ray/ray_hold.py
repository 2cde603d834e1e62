"""A hold from outside the cluster's actors: obtain it, look at it, borrow it, stop it."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NeverFitsError,
    NotObtainedError,
    SettingsError,
    UnavailableError,
)
from keep_gpu.machine.registration import new_name
from keep_gpu.options import HoldSettings
from keep_gpu.ray import cluster, internals
from keep_gpu.ray.cluster import connect
from keep_gpu.ray.fit import Delay, Verdict, fit
from keep_gpu.ray.keeper import PROTOCOL, Keeper
from keep_gpu.ray.ray_records import RayHoldStatus, Request, Shape, Slot
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import did_you_mean, first_line, printable
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)


POLL_SECONDS = 0.2

_STATUS_SECONDS = 15
_ORDER_SECONDS = 30
_RETURN_SECONDS = 20
_RETIRE_SECONDS = 2


class RayHold:
    """A hold on the cluster. Get it from `attach`.

    Once the hold has ended, this does not follow a later one of the same name.
    """

    def __init__(self, name: str, keeper: cluster.Actor | None) -> None:
        self.name = name
        self._keeper = keeper

    def status(self) -> RayHoldStatus:
        """A fresh snapshot. Raises `NotObtainedError` once the hold has ended."""
        try:
            status: RayHoldStatus = self._ask("status", timeout=_STATUS_SECONDS)
        except _NoAnswerError as error:
            return RayHoldStatus(name=self.name, state="unresponsive", reason=str(error))
        return status

    @contextmanager
    def lend(self) -> Iterator[list[Slot]]:
        """Free the memory for a block, keep the reservation, and give one slot for each bundle.

        The holders return when the block ends, or this process does. Raises `NotObtainedError`
        if the hold is pending, is lent already or has lost a node.
        """
        borrower = f"{user_name(os.getuid())}'s pid {os.getpid()} on {socket.gethostname()}"
        with ExitStack() as afterwards, cluster.lease(self.name) as lease:
            slots = self._ask("lend", lease, borrower)
            afterwards.callback(self._see_holders_back)
            try:
                yield slots
            except KeyboardInterrupt:
                # The keeper brings the holders back by itself, so skip the wait for them.
                afterwards.pop_all()
                raise
            finally:
                if ray.is_initialized():
                    _retire_idle_workers(slots)
                else:  # the block has shut Ray down, so the keeper cannot be asked any more
                    afterwards.pop_all()

    def stop(self) -> None:
        """End the hold, and return once its memory is free. Ends any work in its slots too."""
        try:
            self._ask("stop")
            cleared = True
        except HoldEndedError:
            return
        except _NoAnswerError:
            cleared = False
        if self._keeper:
            ray.kill(self._keeper)
        if _until(lambda: self.name not in cluster.actor_names(), _STATUS_SECONDS) and not cleared:
            cluster.clear(self.name)

    def _see_holders_back(self) -> None:
        with suppress(HoldEndedError):
            _until(lambda: self.status().state not in ("lent", "allocating"), _RETURN_SECONDS)
            if (status := self.status()).state != "holding":
                log.warning("%s is %s: %s", self.name, status.state, printable(status.reason))

    def _ask(self, method: str, *arguments: object, timeout: float = _ORDER_SECONDS) -> Any:
        def call(method: str, *arguments: object) -> Any:
            return ray.get(getattr(self._keeper, method).remote(*arguments), timeout=timeout)

        try:
            if self._keeper:
                if hasattr(self._keeper, "protocol") and call("protocol") == PROTOCOL:
                    return call(method, *arguments)
                raise _NoAnswerError(
                    f"the keeper of {self.name} runs another version of keep-gpu; restart the "
                    f"hold, after ending it with `keep-gpu ray stop {self.name}`"
                )
        except ActorDiedError:
            pass
        except RayTaskError as error:
            if isinstance(error.cause, KeepGPUError):
                raise error.cause from None
            raise _NoAnswerError(f"the keeper of {self.name}: {first_line(error.cause)}") from error
        except RayError:
            raise _NoAnswerError(f"the keeper of {self.name} does not answer") from None
        if self.name in cluster.groups() and self.name not in cluster.actor_names():
            raise _NoAnswerError(
                f"the keeper of {self.name} was killed; end it with `keep-gpu ray stop {self.name}`"
            )
        raise HoldEndedError(f"{self.name} has ended")


class _NoAnswerError(UnavailableError):
    pass


def attach(name: str, address: str | None = None) -> RayHold:
    """The hold of this name. Raises `SettingsError` if there is none.

    Uses this program's connection to Ray. Without one, it joins the cluster at `address`, else
    at `RAY_ADDRESS`, else on this machine, and raises `UnavailableError` if that does not answer.
    """
    connect(address)
    if name not in (names := cluster.hold_names()):
        hint = did_you_mean(name, names) or "; `keep-gpu ray status` lists them"
        raise SettingsError(f"the cluster has no hold named {name!r}{hint}")
    return RayHold(name, cluster.find_actor(name))


def statuses() -> list[RayHoldStatus]:
    found = []
    for name in cluster.hold_names():
        with suppress(KeepGPUError):  # it has just ended
            found.append(RayHold(name, cluster.find_actor(name)).status())
    return found


@ray.remote(max_calls=1, max_retries=0)
def _last_task() -> None:
    """Does nothing, but because of `max_calls=1` Ray then ends the worker that ran it."""


def _retire_idle_workers(slots: list[Slot]) -> None:
    """End the idle worker processes that still have the borrower's GPU memory.

    Ray keeps the worker of a task that got its GPU from `.options`, and gives it the slot's next
    task. So each slot gets one more task, of a kind that ends its worker.
    """
    if tasks := [_last_task.options(**slot.options).remote() for slot in slots if slot.gpus]:
        for late in ray.wait(tasks, num_returns=len(tasks), timeout=_RETIRE_SECONDS)[1]:
            ray.cancel(late)  # the slot is still in use, or had no worker to end


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return met


_KEEPER_SECONDS = 120


def obtain(shape: Shape, settings: HoldSettings) -> RayHoldStatus:
    """Return once every GPU is held. If this raises, or the process dies, nothing is left."""
    internals.require_store()  # or the keeper would fail, but only after taking the memory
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
