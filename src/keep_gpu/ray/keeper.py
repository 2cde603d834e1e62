"""The actor that owns a hold: it places, watches, lends, heals and ends it.

It runs on the head, outside the group, so that it is there while the hold is pending or lent and
when a node dies. Every look starts from what Ray says, so a restarted keeper just carries on.
"""

import json
import logging
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import ray

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError
from keep_gpu.ray import cluster, internals
from keep_gpu.ray.fit import fit
from keep_gpu.ray.holder import GPUBundle, dismiss, hear_from
from keep_gpu.ray.ray_records import (
    MISSING,
    HoldState,
    RayGPUStatus,
    RayHoldStatus,
    Request,
    Slot,
    summarize,
)
from keep_gpu.status import State
from keep_gpu.units import format_time

log = logging.getLogger(__name__)


PROTOCOL = 1  # raise it when the keeper's methods change, or the records that they return

_LOOK_SECONDS = 1.0
_CLOCK_STEP_SECONDS = 1.0  # a smaller one is not worth a new date


@dataclass(frozen=True)
class _Tenure:
    """What a restarted keeper cannot find out by looking."""

    obtained: bool = False  # every GPU has been held, so the hold no longer needs its command
    expires_at: float | None = None  # by the wall clock
    deadline: float = 0  # the same moment by `_uptime`, which means something only on `node`
    node: str | None = None
    loan: str | None = None  # the borrower's lease
    borrower: str | None = None


def _uptime() -> float:
    """A clock that nobody can set, and that all processes of a node share."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Keeper:
    def __init__(self, request: Request, command_lease: str) -> None:
        self._request, self._command_lease = request, command_lease
        self._note = f"{request.name}/{request.token}"
        self._tenure = _Tenure(**json.loads(internals.read_note(self._note) or "{}"))
        self._node = ray.get_runtime_context().get_node_id()  # a restarted node has a new one
        self._group = cluster.groups().get(request.name) or cluster.create_group(
            request.name, request.shape
        )
        actors = cluster.actor_names()
        self._bundles = [GPUBundle(request, each, actors) for each in request.shape.gpu_bundles]
        self._nodes: dict[int, str] = {}  # where each bundle was last seen
        self._lost: list[int] = []
        self._ending: KeepGPUError | None = None
        self._lock = threading.RLock()
        myself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._run, args=(myself,), name="keeper", daemon=True).start()

    # For commands and programs

    def protocol(self) -> int:
        return PROTOCOL

    def status(self) -> RayHoldStatus:
        """Take a fresh look and act on it. Once the hold has ended, raises why."""
        with self._lock:
            if self._ending is None:
                try:
                    return self._look()
                except KeepGPUError as error:
                    self._ending = error
            self._clear()
            raise self._ending

    def stop(self) -> None:
        with self._lock:
            self._ending = self._ending or HoldEndedError(f"{self._request.name} was stopped")
            self._clear()

    def lend(self, lease: str, borrower: str) -> list[Slot]:
        """Free the memory for as long as `lease` lasts."""
        with self._lock:
            status = self.status()
            # The same lease may ask twice: Ray repeats a call that our restart cut short.
            if self._tenure.loan not in (None, lease):
                raise NotObtainedError(f"{status.name} is already lent to {self._tenure.borrower}")
            if self._lost or not self._tenure.obtained:
                raise NotObtainedError(f"{status.name} is {status.state}: {status.reason}")
            self._record(replace(self._tenure, loan=lease, borrower=borrower))
            dismiss(self._bundles)
            return [self._slot(*each) for each in enumerate(self._request.shape.bundles)]

    def _slot(self, bundle: int, amounts: dict[str, float]) -> Slot:
        gpus, cpus = int(amounts.get("GPU", 0)), int(amounts.get("CPU", 0))
        options = {"num_gpus": gpus, "num_cpus": cpus, **cluster.in_bundle(self._group, bundle)}
        return Slot(bundle=bundle, node=self._nodes[bundle], gpus=gpus, cpus=cpus, options=options)

    # The keeper's own round

    def _run(self, myself: cluster.Actor) -> None:
        while True:
            try:
                with suppress(KeepGPUError):
                    self.status()
                # Outlive a command that still waits, so that it can ask why its hold ended.
                if self._ending and self._command_lease not in cluster.actor_names():
                    ray.kill(myself)
            except Exception:  # such as a slow head; without this thread, nothing would expire
                log.exception("%s: the keeper will try again", self._request.name)
            time.sleep(min(_LOOK_SECONDS, self._seconds_left or _LOOK_SECONDS))

    @property
    def _seconds_left(self) -> float | None:
        tenure = self._tenure
        if tenure.expires_at is None:
            return None
        if tenure.node == self._node:
            return max(0.0, tenure.deadline - _uptime())
        return max(0.0, tenure.expires_at - time.time())

    def _look(self) -> RayHoldStatus:
        """Read the cluster, tend the holders and return the status. Raises if the hold must end."""
        self._check_expiry()
        self._check_leases()
        group_state, node_ids = cluster.placement(self._group)
        if group_state == "REMOVED":
            raise HoldEndedError(f"the placement group of {self._request.name} was removed")
        if group_state != "CREATED" and not (self._nodes or self._tenure.obtained):
            return self._pending()
        names = cluster.node_names()
        self._nodes |= {bundle: names[key] for bundle, key in node_ids.items() if key in names}
        self._lost = sorted(bundle for bundle, key in node_ids.items() if key not in names)
        self._tend_bundles()
        gpus = [self._gpu(bundle) for bundle in self._bundles]
        missing = [f"bundle {each} is missing: {self._loss(each)}" for each in self._lost]
        state, reason = summarize(gpus, missing, self._tenure.borrower)
        if not self._tenure.obtained:
            self._all_or_nothing(state, reason)
        return self._describe(state, reason, gpus)

    def _check_expiry(self) -> None:
        """End the hold at its deadline. If the wall clock steps, the date moves instead."""
        noted, left = self._tenure.expires_at, self._seconds_left
        if noted is None or left is None:
            return
        if not left:
            raise HoldEndedError(f"{self._request.name} has expired")
        if self._tenure.node != self._node or abs(time.time() + left - noted) > _CLOCK_STEP_SECONDS:
            self._record(self._expiring(self._tenure, left))

    def _expiring(self, tenure: _Tenure, seconds: float) -> _Tenure:
        deadline = _uptime() + seconds
        return replace(tenure, expires_at=time.time() + seconds, deadline=deadline, node=self._node)

    def _check_leases(self) -> None:
        tenure = self._tenure
        if not tenure.obtained and self._command_lease not in cluster.actor_names():
            raise HoldEndedError(f"the command that asked for {self._request.name} has gone")
        if tenure.loan and tenure.loan not in cluster.actor_names():
            self._record(replace(tenure, loan=None, borrower=None))

    def _tend_bundles(self) -> None:
        for bundle in self._bundles:
            if self._tenure.loan or bundle.number in self._lost:
                bundle.reset()
        if not self._tenure.loan:
            placed = [bundle for bundle in self._bundles if bundle.number not in self._lost]
            hear_from(placed, self._group, self._seconds_left)

    def _all_or_nothing(self, state: HoldState, reason: str) -> None:
        """Until every GPU has been held once, any trouble is the end. Afterwards it is repaired."""
        for bundle in self._bundles:
            if bundle.failure:
                raise type(bundle.failure)(f"node {self._nodes[bundle.number]}: {bundle.failure}")
        if state == "degraded":
            raise NotObtainedError(reason)
        if state == "holding":
            tenure, duration = _Tenure(obtained=True), self._request.settings.duration
            self._record(tenure if duration is None else self._expiring(tenure, duration))

    def _record(self, tenure: _Tenure) -> None:
        internals.write_note(self._note, json.dumps(asdict(tenure)))
        self._tenure = tenure

    def _clear(self) -> None:
        dismiss(self._bundles)
        cluster.clear(self._request.name)

    # Building the status

    def _pending(self) -> RayHoldStatus:
        gpus = [
            RayGPUStatus(bundle=bundle.number, state=State.WAITING, reason="not placed yet")
            for bundle in self._bundles
        ]
        return self._describe("pending", fit(self._request.shape, cluster.nodes()).reason, gpus)

    def _gpu(self, bundle: GPUBundle) -> RayGPUStatus:
        gpu = bundle.status(self._nodes.get(bundle.number))
        if bundle.number in self._lost:
            return replace(gpu, state=MISSING, reason=self._loss(bundle.number))
        if self._tenure.loan:
            return replace(gpu, state=State.YIELDED, reason="lent")
        return gpu

    def _loss(self, bundle: int) -> str:
        node = f"node {self._nodes[bundle]}" if bundle in self._nodes else "its node"
        return f"{node} died, and no other has taken its place"

    def _describe(self, state: HoldState, reason: str, gpus: list[RayGPUStatus]) -> RayHoldStatus:
        request, expires_at = self._request, self._tenure.expires_at
        return RayHoldStatus(
            name=request.name,
            state=state,
            reason=reason,
            user=request.user,
            note=request.settings.note,
            expires_at=format_time(expires_at) if expires_at else None,
            gpus=tuple(replace(gpu, state=str(gpu.state)) for gpu in gpus),
        )
