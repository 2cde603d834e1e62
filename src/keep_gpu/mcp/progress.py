"""What `start_hold` and `wait` answer: how far a hold or a job has got, and what to do next."""

import os
import shlex
import sys
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from keep_gpu.errors import HoldEndedError, KeepGPUError
from keep_gpu.jobs import workspace
from keep_gpu.machine import snapshot
from keep_gpu.machine.holds import Handle
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus, Phase
from keep_gpu.system import shell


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
        cause = str(error).partition("\n")[0]
        advice = f"Put `run` before each command. There are no variables, because {cause}."
        return replace(ready, advice=advice)
    exports = " ".join(shell.assignments(variables, "sh").splitlines())
    return replace(ready, variables=variables, exports=exports)


def _our_command() -> list[str]:
    """In full, since the agent's shell may not have this installation on its PATH."""
    if os.path.basename(sys.argv[0]) == "keep-gpu":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-m", "keep_gpu"]
