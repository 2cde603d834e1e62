"""The tools that start, wait for, change and stop holds. Their docstrings are for the agent."""

import os
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotPermittedError
from keep_gpu.hold import background
from keep_gpu.machine import directory, resize_client, snapshot
from keep_gpu.machine.handle import Handle, WaitTimeoutError
from keep_gpu.machine.registration import new_name
from keep_gpu.machine.requests import Stop, StopResult
from keep_gpu.machine.resize_client import ResizeResult
from keep_gpu.mcp.arguments import (
    LONGEST_WAIT_SECONDS,
    ORDER_SECONDS,
    GPUs,
    Name,
    StillRunningError,
    check,
    hold_settings,
    option,
    within,
)
from keep_gpu.options import checked
from keep_gpu.shell import workspace
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.system import processes
from keep_gpu.system.text import first_line, is_pattern
from keep_gpu.units import now_text, parse_duration

_BY_AGENT = "_KEEP_GPU_BY_AGENT"  # in the environment of a hold from `start_hold`: its name


@dataclass(frozen=True, kw_only=True)
class Progress:
    name: str
    state: Literal["pending", "ready", "ended"]
    advice: str
    run: Annotated[
        str | None, Field(description="A shell command. Append a program and its arguments.")
    ] = None
    variables: Annotated[
        workspace.Variables | None,
        Field(description="For a program that is started without `run`. Null: unset that one."),
    ] = None
    exports: Annotated[
        str | None, Field(description="The variables for sh, to put before a command line.")
    ] = None
    hold: Annotated[HoldStatus | None, Field(description="As `status` lists it.")] = None
    record: Annotated[HistoryRecord | None, Field(description="Once it has ended.")] = None
    outcomes: Annotated[dict[str, str] | None, Field(description="For a pattern, by name.")] = None


def unlisted(name: str) -> Progress:
    advice = "It does not show in `status` just now. Call `wait` in a moment."
    return Progress(name=name, state="pending", advice=advice)


def of_record(record: HistoryRecord) -> Progress:
    advice = "It has ended. `record` says how, and `logs` has its output."
    return Progress(name=record.name, state="ended", advice=advice, record=record)


def of_several(pattern: str, outcomes: dict[str, str]) -> Progress:
    if pending := sum(outcome == "pending" for outcome in outcomes.values()):
        advice = f"{pending} of {len(outcomes)} are still to come. Call `wait` again."
        return Progress(name=pattern, state="pending", advice=advice, outcomes=outcomes)
    advice = "None is left to wait for. `history` takes the same pattern, and says how each went."
    return Progress(name=pattern, state="ended", advice=advice, outcomes=outcomes)


def of_hold(hold: HoldStatus) -> Progress:
    """A hold's progress. If it is the caller's and ready, it now yields to their programs."""
    hold = snapshot.latest(hold)
    if hold.for_job or hold.is_waiting or not (hold.has_gpus or hold.held_since):
        place = f", at place {hold.queue_position} in the queue" if hold.queue_position else ""
        state = "waiting for more GPUs" if hold.growing_since else hold.state
        advice = f"It is still {state}{place}. Call `wait`, or `stop` to give up."
        return Progress(name=hold.name, state="pending", advice=advice, hold=hold)
    if hold.phase in (Phase.DRAINING, Phase.STOPPING):
        advice = "It is ending, and takes no new work. Start another hold."
        return Progress(name=hold.name, state="ended", advice=advice, hold=hold)
    if hold.uid != os.getuid():
        advice = "It has its GPUs, but it is another user's, so you cannot work in it."
        return Progress(name=hold.name, state="ready", advice=advice, hold=hold)
    ready = _ready_for_work(hold)
    if hold.trouble:
        return replace(ready, advice=f"Beware: {hold.trouble}. {ready.advice}")
    return ready


def _ready_for_work(hold: HoldStatus) -> Progress:
    ready = Progress(
        name=hold.name,
        state="ready",
        advice="Put `run` or `exports` before each command, and call `stop` when you are done.",
        run=shlex.join([*_our_command(), "run", "--hold", hold.name, "--"]),
        hold=hold,
    )
    try:
        # The variables alone would lead a program to memory that the hold still has.
        variables = workspace.enter(Handle(hold))
    except HoldEndedError:
        raise
    except KeepGPUError as error:  # the GPUs are held anyway, so the call must not fail
        cause = first_line(error)
        advice = f"Put `run` before each command. There are no variables, because {cause}."
        return replace(ready, advice=advice)
    exports = " ".join(workspace.assignments(variables, "sh").splitlines())
    return replace(ready, variables=variables, exports=exports)


def _our_command() -> list[str]:
    """In full, since the agent's shell may not have this installation on its PATH."""
    if os.path.basename(sys.argv[0]) == "keep-gpu":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-m", "keep_gpu"]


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
        started = within(
            ORDER_SECONDS, lambda: background.start(replace(settings, name=name), {_BY_AGENT: name})
        )
    except StillRunningError:
        hold = directory.own(name)
        if hold and (hold.seen.started_at or "") >= asked_at:  # an older one may have the name
            return of_hold(hold.seen)
        return unlisted(name)
    return of_hold(started.status)


def wait(
    name: Name,
    timeout_seconds: Annotated[
        float, Field(ge=0, le=LONGEST_WAIT_SECONDS, description="How long this call may wait.")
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
        return of_several(name, {each.name: _outcome(each, deadline) for each in found})
    with suppress(WaitTimeoutError):
        found[0].wait(deadline)
    if (record := found[0].record()) and record.is_over:
        return of_record(record)
    with suppress(HoldEndedError):
        return of_hold(found[0].status())
    return unlisted(name)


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


def _to_end(name: str) -> Handle:
    """An agent reads other people's notes, which must not talk it into ending its user's work."""
    found = directory.find(name, own=True)
    lender = directory.own(found.seen.borrows_from) if found.seen.borrows_from else found
    # A job may outlive its hold, whose name a later one can have.
    is_its_own = lender and (lender.id or "") <= (found.id or "")
    if (
        lender
        and is_its_own
        and processes.has_variable(lender.seen.pid or 0, _BY_AGENT, lender.name)
    ):
        return found
    raise NotPermittedError(
        f"{found.seen.label} is not a hold from `start_hold`, nor a job on one; ask your user"
    )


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
    """Give a hold from `start_hold` more GPUs or fewer, or change its memory. It harms no job.

    If the hold then has `growing_since`, it has queued for more: call `wait`. Call that also to
    get fresh `exports`.
    """
    check({"count": count, "gpus": gpus, "vram": vram})
    return resize_client.resize(_to_end(name), gpus, count, vram, bool(wait))


@dataclass(frozen=True)
class StopOutcome:
    name: str
    outcome: Literal["stopped", "draining", "stopping"]


def stop(
    name: Name,
    reason: Annotated[str | None, Field(description="Why, for its log and the history.")] = None,
) -> StopOutcome:
    """End a hold, leave the queue, or cancel a job. Only for holds from `start_hold`.

    `stopped`: it is gone, and its memory is free. `draining`: a job is running on the hold, which
    ends when the job does; stop the job by its own name to cancel it. `stopping`: it has been
    asked and is slow to end; it leaves `status` when it has.
    """
    hold = _to_end(name)
    try:
        result = within(ORDER_SECONDS, lambda: hold.stop(Stop(reason))).result
    except StillRunningError:
        return StopOutcome(hold.seen.name, "stopping")
    return StopOutcome(hold.seen.name, "draining" if result is StopResult.DRAINING else "stopped")
