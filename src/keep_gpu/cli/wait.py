"""`keep-gpu wait`"""

import math
import time
from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, complete_past_name
from keep_gpu.machine import directory, snapshot
from keep_gpu.machine.holds import is_on
from keep_gpu.parsers import checked
from keep_gpu.reports import outcomes
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus, how_it_ended
from keep_gpu.system.text import is_pattern
from keep_gpu.units import parse_seconds


def command(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...",
            help="Holds and jobs, or patterns such as 'lr*'.",
            autocompletion=complete_past_name,
        ),
    ],
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long (exit 75).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Wait until holds have their GPUs, and jobs have ended.

    A job gives its exit code, even long afterwards. Of several, the first that is not 0 counts.
    """
    seconds = math.inf if timeout is None else checked("--timeout", parse_seconds, timeout)
    deadline, results = time.monotonic() + seconds, []
    found, missing = directory.find_each(names, past=True)
    if missing:
        raise missing[0]
    for hold in found:
        if hold.other_host and (record := hold.record()) and record.kind == "job":
            output.say(is_on(hold.name, hold.other_host))
        result = hold.wait(deadline)
        if isinstance(result, HoldStatus) and result.trouble:
            result = snapshot.latest(result)  # with the GPUs numbered as the reader counts
        results.append(result)
        output.say(_sentence(result))
    if as_json:
        listed = iter(
            snapshot.latest_of([each for each in results if isinstance(each, HoldStatus)])
        )
        records = [
            asdict(next(listed) if isinstance(each, HoldStatus) else each) for each in results
        ]
        just_one = len(records) == 1 and not any(map(is_pattern, names))
        output.print_json(records[0] if just_one else {"results": records})
    raise SystemExit(next(filter(None, map(_exit_code, results)), 0))


def _sentence(result: HoldStatus | HistoryRecord) -> str:
    if isinstance(result, HoldStatus):
        if result.trouble:
            return f"{result.label} got its GPUs, but {result.trouble}."
        return f"{result.label} has its GPUs."
    if result.kind == "hold":
        return f"{result.name} got its GPUs, but {how_it_ended(result.outcome, result.reason)}."
    return f"{result.name} {outcomes.as_clause(result)}"


def _exit_code(result: HoldStatus | HistoryRecord) -> int:
    """A job that was lost has no code of its own."""
    if isinstance(result, HoldStatus) or result.kind == "hold":
        return 0
    return 1 if result.exit_code is None else result.exit_code
