"""`keep-gpu stop`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.machine import holds


def command(
    name: Annotated[str | None, typer.Argument(help="NAME, or for root USER/NAME.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Stop all your holds, but no job that is running.")
    ] = False,
) -> None:
    """End a hold, and return once its memory is free."""
    if everything == (name is not None):
        raise SettingsError("give either a hold's name or --all")
    entries = [holds.find(name)] if name is not None else _own_holds()
    failures = []
    for entry in entries:
        try:
            label = entry.record.label
            lent = f"{label} is lent to a job, and will end when that does."
            output.say(f"Stopped {label}." if entry.stop() else lent)
        except KeepGPUError as error:
            failures.append(error)
    for failure in failures[:-1]:
        output.say(f"keep-gpu: {failure}")
    if failures:
        raise failures[-1]


def _own_holds() -> list[holds.Entry]:
    own = [entry for entry in holds.holds() if entry.is_own]
    if not own:
        output.say("You have no holds.")
    jobs = [entry for entry in own if entry.record.for_job and entry.record.state == "running"]
    for job in jobs:
        output.say(f"Left the job {job.record.label} running; stop it by name to cancel it.")
    # Waiters go first, or they would take the GPUs that the others give up.
    rest = [entry for entry in own if entry not in jobs]
    return sorted(rest, key=lambda entry: entry.record.state != "waiting")
