"""One GPU of a hold: the `Holder` actor in its bundle, and the keeper's `GPUBundle` for it.

A holder is an ordinary hold, on the one GPU that Ray shows it. The keeper never waits long for
one, since it may be starting, hung or on a dead node.
"""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup

from keep_gpu.errors import KeepGPUError, NotObtainedError, UnavailableError
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.nvidia.cuda_backend import frugal_variables, holding_variables
from keep_gpu.hold.hold import RELEASE_SECONDS, Hold
from keep_gpu.hold.launch import candidates, launch
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.options import HoldSettings
from keep_gpu.ray import cluster
from keep_gpu.ray.ray_records import UNRESPONSIVE, RayGPUStatus, Request
from keep_gpu.status import Cause, GPUStatus, State
from keep_gpu.system.text import first_line


class Holder:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._hold: Hold | None = None
        self._expiring = False

    def keep(self, seconds_left: float | None) -> GPUStatus | KeepGPUError | dict[str, str]:
        """Begin at the first call, and at each one say how it is going.

        With the expiry, the machine's own `keep-gpu status` shows it, and the memory is freed on
        time even if the keeper is gone.

        If it lacks variables for the driver, it returns those instead. Setting one here could
        crash the process, since Ray's own threads read the environment.
        """
        if self._hold is None and (lacking := holding_variables(self._options["engine"])):
            return lacking
        try:
            hold = self._hold = self._hold or self._launch()
        except KeepGPUError as error:
            return _for_ray(error)
        # Set the expiry only now, as the hold's clock starts when it has its memory.
        if seconds_left and hold.was_held and not self._expiring:
            self._expiring = True
            hold.expire_within(seconds_left)
        (status,) = hold.statuses()
        if status.state is State.FAILED:
            return _for_ray(hold.failure or KeepGPUError(status.reason))
        return status

    def release(self) -> None:
        if self._hold:
            self._hold.release(Ending(Cause.RELEASED, "released by its Ray hold"))

    def _launch(self) -> Hold:
        settings = HoldSettings.parse({**self._options, "gpu_ids": [0]})
        backend = find_backend(dedicated=True, engine=settings.engine)
        if (visible := len(backend.gpus())) > 1:
            raise UnavailableError(
                f"Ray shows this holder {visible} GPUs instead of its own; start Ray on that node "
                "without RAY_EXPERIMENTAL_NOSET_*_VISIBLE_DEVICES"
            )
        (gpu,) = candidates(settings, backend)
        as_on_its_node = replace(gpu, shown_as=str(ray.get_gpu_ids()[0]))
        return launch(settings, backend, [as_on_its_node], dedicated=True)


def _for_ray(error: KeepGPUError) -> KeepGPUError:
    """The error without the advice on its later lines, which does not apply on Ray."""
    message = first_line(error)
    if type(error) is NotObtainedError:
        message += "\nRay does not know of that work, so cannot wait for it. --share holds anyway."
    return type(error)(message)


_ANSWER_SECONDS = 0.3
_SILENCE_SECONDS = 10
_RETRY_SECONDS = 10  # between the starts of two holders, since each is a new process

_STARTING = "its holder starts once no other task or actor uses the bundle"


class GPUBundle:
    def __init__(self, request: Request, bundle: int, actors: Collection[str]) -> None:
        """Adopts the holder among `actors` that the keeper started before it was restarted."""
        self.number = bundle
        self.failure: KeepGPUError | None = None  # kept until a new holder has the memory
        self._options = request.controller_options(bundle)
        self._prefix = f"{request.name}/holder/{bundle}/"
        mine = [name for name in actors if name.startswith(self._prefix)]
        self._holder: cluster.Actor | None = cluster.find_actor(mine[0]) if mine else None
        self._heard: GPUStatus | None = None
        self._heard_at = self._retry_at = 0.0
        self._question: Any = None
        self._lacking: dict[str, str] = {}  # what the last holder found that its node calls for

    def status(self, node: str | None) -> RayGPUStatus:
        gpu = RayGPUStatus(bundle=self.number, node=node, state=State.ALLOCATING, reason=_STARTING)
        if self.failure:
            return replace(gpu, state=State.FAILED, reason=first_line(self.failure))
        if (heard := self._heard) is None:
            return gpu
        gpu = replace(gpu, uuid=heard.uuid)
        silent = time.monotonic() - self._heard_at > _SILENCE_SECONDS
        if silent and heard.state is not State.ALLOCATING:  # importing torch can take that long
            return replace(gpu, state=UNRESPONSIVE, reason="its holder is silent", held_bytes=None)
        return replace(gpu, state=heard.state, reason=heard.reason, held_bytes=heard.held_bytes)

    def ask(self, group: PlacementGroup, seconds_left: float | None) -> Any:
        """Start a holder if one is due, and ask for its status unless an answer is outstanding.

        Returns Ray's reference to that answer, or `None` while there is no holder.
        """
        if self._holder is None and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            # Ray frees a dead actor's name a little later, so each holder gets a new one.
            name = self._prefix + os.urandom(4).hex()
            pin = cluster.in_bundle(group, self.number)
            variables = frugal_variables(self._options["engine"]) | self._lacking
            options = pin | {"runtime_env": {"env_vars": variables}}
            self._lacking = {}  # a later holder may be on another node
            self._holder = cluster.start_actor(
                Holder, name, self._options, num_gpus=1, lifetime="detached", **options
            )
        if self._holder and self._question is None:
            self._question = self._holder.keep.remote(seconds_left)
        return self._question

    def listen(self) -> None:
        """Record the holder's answer to `ask`. This blocks, so call it once the answer is ready."""
        question, self._question = self._question, None
        try:
            answer = ray.get(question)
        except ActorUnavailableError:
            return  # Ray does not know yet whether it is dead
        except RayTaskError as error:
            answer = KeepGPUError(f"unexpected error in its holder: {first_line(error.cause)}")
        except RayError as error:
            answer = cluster.why_dead(error, "holder")
        if isinstance(answer, dict):
            self._lacking, self._retry_at = answer, 0.0
            self._kill()
        elif isinstance(answer, KeepGPUError):
            self.failure = answer
            self._kill()
        else:
            self._heard, self._heard_at = answer, time.monotonic()
            if answer.state is not State.ALLOCATING:
                self.failure = None

    def ask_to_release(self) -> Any:
        """Ray's reference to the call, or `None` if no holder has ever answered."""
        return self._holder.release.remote() if self._holder and self._heard else None

    def reset(self) -> None:
        """Kill the holder and forget its failure, so that the next `ask` starts a new one."""
        self._kill()
        self.failure, self._retry_at = None, 0.0

    def _kill(self) -> None:
        if self._holder:
            ray.kill(self._holder)
        self._holder = self._heard = self._question = None


def hear_from(
    bundles: Sequence[GPUBundle], group: PlacementGroup, seconds_left: float | None
) -> None:
    asked = {
        question: bundle for bundle in bundles if (question := bundle.ask(group, seconds_left))
    }
    for question in _answered(list(asked), _ANSWER_SECONDS):
        asked[question].listen()


def dismiss(bundles: Sequence[GPUBundle]) -> None:
    """Return once the memory is free. A holder that does not let go in time is killed anyway."""
    _answered([call for bundle in bundles if (call := bundle.ask_to_release())], RELEASE_SECONDS)
    for bundle in bundles:
        bundle.reset()


def _answered(calls: list[Any], timeout: float) -> list[Any]:
    return list(ray.wait(calls, num_returns=len(calls), timeout=timeout)[0]) if calls else []
