"""`limits` and `doctor`"""

import os
import pwd
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Annotated

import typer

from keep_gpu import doctor
from keep_gpu.cli import output, table
from keep_gpu.cli.flags import Json, Simulate, simulated_count
from keep_gpu.cli.screens import gpu_table
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError
from keep_gpu.gpus.base import GPU
from keep_gpu.machine import limits
from keep_gpu.options import checked, parse_gpus
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import printable

_LIMIT_COLUMNS = [Column("RULE"), Column("LIMIT"), Column("SET IN", least=20, wraps=True)]

_TRIAL_COLUMNS = [
    *map(Column, ["ENGINE", "TAKEN", "RETURNED", "LEFT", "BUSY"]),
    Column("POWER", least=14),
    Column("RESULT", least=14, wraps=True),
]

_HANDOVER = {
    "won": "ok, held until the job came and free by then",
    "lost": "the job came before the memory was free",
    "freed first": "arrivals cannot be seen, so the memory is freed first",
}


def limits_command(
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="A login name or a uid. Default: you.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the admin's limits that apply to you, and check their files."""
    uid = os.getuid() if user is None else _uid_of(user)
    files, rules, warnings = limits.files(), limits.rules_for(uid), limits.warnings()
    for warning in warnings:
        output.say(f"keep-gpu: warning: {warning}")
    if as_json:
        listed = {key: _record(rules.get(key)) for key in limits.KEYS}
        report = {"user": user_name(uid), "uid": uid, "files": list(map(str, files))}
        output.print_json(report | {"limits": listed, "warnings": warnings})
    elif files:
        rows = [
            [key, rule.amount, rule.source] if (rule := rules.get(key)) else [key, "none", ""]
            for key in limits.KEYS
        ]
        output.show(table.render(_LIMIT_COLUMNS, rows))
    else:
        output.say(f"There are no limits. An admin can set them in {limits.SYSTEM_FILE}.")


def _uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise SettingsError(f"--user: this machine has no user {user!r}") from None


def _record(rule: limits.Limit | None) -> dict[str, object] | None:
    if rule is None or not rule.is_finite:
        return None
    unit = "gpus" if rule.key == limits.GPUS_KEY else "seconds"
    return {unit: rule.value, "file": rule.file, "table": rule.table}


def doctor_command(
    gpus: Annotated[str, typer.Option(metavar="LIST", help="Try a free one of these.")] = "all",
    as_json: Json = False,
    simulate: Simulate = None,
) -> None:
    """Check keep-gpu on this machine's hardware. Attach the output to a bug report."""
    checkup = doctor.check(
        checked("--gpus", parse_gpus, gpus), simulated_count(simulate), _announce
    )
    failure = checkup.failure
    if as_json:
        report = {"ok": failure is None, "error": failure and failure.for_commands}
        report |= asdict(replace(checkup, failure=None))
        del report["failure"]
        output.print_json(report)
    else:
        parts = [_pairs(checkup.versions, "not found"), _pairs(checkup.masks, "unset")]
        if checkup.gpus:
            parts.append(gpu_table(checkup.gpus))
        if checkup.engines:
            parts.append(_trials(checkup.engines))
        if checkup.handover:
            parts.append(f"Hand-over to a job: {_HANDOVER[checkup.handover]}")
        output.show("\n\n".join([*parts, *map(textwrap.fill, checkup.advice)]))
    if failure:
        raise failure


def _announce(gpu: GPU) -> None:
    output.say(f"Holding {gpu} for a few seconds...")


def _pairs(values: Mapping[str, str | None], absent: str) -> str:
    width = max(map(len, values))
    shown = {name: absent if value is None else value or '""' for name, value in values.items()}
    return "\n".join(f"{name:{width}}  {printable(value)}" for name, value in shown.items())


def _trials(trials: list[doctor.Trial]) -> str:
    rows = [
        [
            trial.engine,
            output.size(trial.taken_bytes),
            output.size(trial.returned_bytes),
            output.size(trial.left_bytes),
            f"{output.percent(trial.mean_utilization)} of {trial.target_utilization:g}%",
            f"{output.watts(trial.working_watts)}, idle {output.watts(trial.idle_watts)}",
            f"skipped: {trial.skipped}" if trial.skipped else "; ".join(trial.problems) or "ok",
        ]
        for trial in trials
    ]
    return table.render(_TRIAL_COLUMNS, rows)
