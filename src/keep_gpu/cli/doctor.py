"""`keep-gpu doctor`"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu import doctor
from keep_gpu.cli import output
from keep_gpu.cli.list_gpus import table
from keep_gpu.cli.options import Json, Simulate, backend_for
from keep_gpu.devices.detect import select
from keep_gpu.errors import KeepGPUError, UnavailableError
from keep_gpu.machine.snapshot import ListedGPU, list_gpus
from keep_gpu.settings import checked, parse_gpus
from keep_gpu.system.text import printable


def command(
    gpus: Annotated[str, typer.Option(metavar="LIST", help="Try a free one of these.")] = "all",
    as_json: Json = False,
    simulate: Simulate = None,
) -> None:
    """Check keep-gpu on this machine's hardware. Attach the output to a bug report."""
    selectors = checked("--gpus", parse_gpus, gpus)
    versions, masks = doctor.versions(), doctor.masks()
    listed: list[ListedGPU] = []
    trials: list[doctor.Trial] = []
    failure = None
    output.hide_state_changes()
    try:
        backend = backend_for(simulate)
        listed = list_gpus(backend)
        versions |= backend.versions()
        gpu = doctor.pick(select(backend.gpus(), selectors), listed)
        output.say(f"Holding {output.size(doctor.SIZE_BYTES)} on {gpu} for a few seconds...")
        trials = doctor.try_engines(backend, gpu)
        if found := [f"{each.engine}: {problem}" for each in trials for problem in each.problems]:
            raise KeepGPUError("; ".join(found))
        if all(trial.skipped for trial in trials):
            raise UnavailableError(f"no engine starts: {trials[0].skipped}")
    except KeepGPUError as error:
        failure = error
    if as_json:
        output.print_json(
            {
                "ok": failure is None,
                "error": failure and str(failure),
                "simulated": bool(simulate),
                "versions": versions,
                "masks": masks,
                "gpus": [asdict(each) for each in listed],
                "engines": [asdict(each) for each in trials],
            }
        )
    else:
        parts = [_pairs(versions, "not found"), _pairs(masks, "unset")]
        parts += [table(listed)] * bool(listed) + [_trials(trials)] * bool(trials)
        print("\n\n".join(parts))
    if failure:
        raise failure


def _pairs(values: Mapping[str, str | None], absent: str) -> str:
    width = max(map(len, values))
    shown = {name: absent if value is None else value or '""' for name, value in values.items()}
    return "\n".join(f"{name:{width}}  {printable(value)}" for name, value in shown.items())


def _trials(trials: list[doctor.Trial]) -> str:
    def watts(value: float | None) -> str:
        return output.UNKNOWN if value is None else f"{value:.0f} W"

    rows = [
        [
            trial.engine,
            output.size(trial.taken_bytes),
            output.size(trial.returned_bytes),
            output.size(trial.left_bytes),
            f"{output.percent(trial.mean_utilization)} of {trial.target_utilization:g}%",
            f"{watts(trial.working_watts)}, idle {watts(trial.idle_watts)}",
            f"skipped: {trial.skipped}" if trial.skipped else "; ".join(trial.problems) or "ok",
        ]
        for trial in trials
    ]
    return output.table(["ENGINE", "TAKEN", "RETURNED", "LEFT", "BUSY", "POWER", "RESULT"], rows)
