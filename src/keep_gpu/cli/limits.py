"""`keep-gpu limits`"""

import os
import pwd
from typing import Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.options import Json
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError
from keep_gpu.machine.admission import limits
from keep_gpu.system.processes import user_name

_COLUMNS = [Column("RULE"), Column("LIMIT"), Column("SET IN", least=20, wraps=True)]


def command(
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
        output.show(table.render(_COLUMNS, rows))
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
