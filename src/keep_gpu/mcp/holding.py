"""The tools that steer a hold. Their docstrings are what the agent reads."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from keep_gpu.errors import HoldEndedError
from keep_gpu.hold import background
from keep_gpu.jobs import resizing
from keep_gpu.jobs.resizing import ResizeResult
from keep_gpu.machine import directory, snapshot
from keep_gpu.machine.holds import Handle, WaitTimeoutError
from keep_gpu.machine.ipc.protocol import Stop, StopResult
from keep_gpu.machine.registration import new_name
from keep_gpu.mcp import progress, timeouts
from keep_gpu.mcp.arguments import GPUs, Name, check, hold_settings, option
from keep_gpu.mcp.progress import Progress
from keep_gpu.parsers import checked
from keep_gpu.status import HoldStatus
from keep_gpu.system.text import is_pattern
from keep_gpu.units import now_text, parse_duration


def start_hold(
    gpus: GPUs = None,
    count: Annotated[int | None, option("count")] = None,
    vram: Annotated[str | None, option("vram")] = None,
    duration: Annotated[
        str | None, option("duration", "Default: 1h, or the admin's limit if that is less.")
    ] = None,
    name: Annotated[str | None, option("name")] = None,
    note: Annotated[str | None, option("note")] = None,
    wait: Annotated[bool | None, option("wait")] = None,
    wait_timeout: Annotated[str | None, option("wait_timeout")] = None,
    idle_timeout: Annotated[str | None, option("idle_timeout")] = None,
    share: Annotated[bool | None, option("share")] = None,
    target: Annotated[float | None, option("target")] = None,
) -> Progress:
    """Reserve GPUs for your work. The hold outlives this server, until `stop` or its expiry.

    If the state is `ready`, work in your own shell: put `run` before a program, which gives it the
    GPUs and reports its use of them, or put `exports` before a command line. Either way it sees
    only the held GPUs, numbered from 0, and the hold frees their memory for it. To run trials side
    by side, one on each GPU, put `--detach --count 1 --name JOB` before the `--` of `run`.

    If the state is `pending`, the hold is queued or still reserving: call `wait`, and do not start
    another. Occupied GPUs are an error unless `wait` is true. Time in the queue does not count
    towards the expiry.
    """
    settings = hold_settings(locals())  # the arguments, as nothing else is defined yet
    name, asked_at = settings.name or new_name(), now_text()
    try:
        started = timeouts.within(
            timeouts.ORDER_SECONDS, lambda: background.start(replace(settings, name=name))
        )
    except timeouts.StillRunningError:
        hold = directory.own(name)
        if hold and (hold.seen.started_at or "") >= asked_at:  # an older one may have the name
            return progress.of_hold(hold.seen)
        return progress.unlisted(name)
    return progress.of_hold(started.status)


def wait(
    name: Name,
    timeout_seconds: Annotated[
        float,
        Field(ge=0, le=timeouts.LONGEST_WAIT_SECONDS, description="How long this call may wait."),
    ] = 20,
) -> Progress:
    """Wait a little for a hold to get its GPUs, or for a job to end.

    While the state is `pending`, call it again; a queued hold keeps its place. A `ready` hold of
    yours comes with `run`, `variables` and `exports`, as from `start_hold`, and from then on frees
    its memory for your programs. An `ended` job has its exit code and peak memory in `record`. A
    hold that has ended without its GPUs is an error, which says why. A pattern such as `lr*` waits
    for all that match, and gives their `outcomes`.
    """
    deadline = time.monotonic() + timeout_seconds
    found, missing = directory.find_each([name], past=True)
    if missing:
        raise missing[0]
    if is_pattern(name):
        return progress.of_several(name, {each.name: _outcome(each, deadline) for each in found})
    with suppress(WaitTimeoutError):
        found[0].wait(deadline)
    if (record := found[0].record()) and record.is_over:
        return progress.of_record(record)
    with suppress(HoldEndedError):
        return progress.of_hold(found[0].status())
    return progress.unlisted(name)


def _outcome(hold: Handle, deadline: float) -> str:
    try:
        result = hold.wait(deadline)
    except WaitTimeoutError:
        return "pending"
    except HoldEndedError:
        return "not_obtained"
    return "ready" if isinstance(result, HoldStatus) else result.outcome


def _to_change(name: str) -> Handle:
    """A bare name is the caller's own, even for root: theirs may have ended, and left another's."""
    owner = name.rpartition("/")[0]
    return directory.find(name, own=not owner)


def extend(
    name: Name, duration: Annotated[str, Field(description="The time to add: 2h, 90m or 1d.")]
) -> HoldStatus:
    """Add time to a hold of yours, within the admin's limit. The result has the new `expires_at`.

    A hold that had no expiry gets one, this far from now.
    """
    seconds = checked("duration", parse_duration, duration)
    return snapshot.latest(_to_change(name).extend(seconds))


def resize(
    name: Name,
    count: Annotated[int | None, Field(description="Hold this many GPUs.")] = None,
    gpus: Annotated[GPUs, Field(description="Hold these, such as 0,1.")] = None,
    vram: Annotated[str | None, option("vram")] = None,
    wait: Annotated[bool | None, option("wait")] = None,
) -> ResizeResult:
    """Give a hold of yours more GPUs or fewer, or change its memory. It harms no running job.

    If the hold then has `growing_since`, it has queued for more: call `wait`. Call that also to
    get fresh `exports`.
    """
    check({"count": count, "gpus": gpus, "vram": vram})
    return resizing.resize(_to_change(name), gpus, count, vram, bool(wait))


@dataclass(frozen=True)
class StopOutcome:
    name: str
    outcome: Literal["stopped", "draining", "stopping"]


def stop(
    name: Name,
    reason: Annotated[str | None, Field(description="Why, for its log and the history.")] = None,
) -> StopOutcome:
    """End a hold, leave the queue, or cancel a job. Stop only what you started or were told to.

    `stopped`: it is gone, and its memory is free. `draining`: a job is running on the hold, which
    ends when the job does; stop the job by its own name to cancel it. `stopping`: it has been
    asked and is slow to end; it leaves `status` when it has.
    """
    hold = _to_change(name)
    try:
        result = timeouts.within(timeouts.ORDER_SECONDS, lambda: hold.stop(Stop(reason)))
    except timeouts.StillRunningError:
        return StopOutcome(hold.seen.name, "stopping")
    return StopOutcome(hold.seen.name, "draining" if result is StopResult.DRAINING else "stopped")
