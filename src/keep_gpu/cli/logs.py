"""`keep-gpu logs`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import complete_past_name
from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import directory
from keep_gpu.parsers import checked, whole_number
from keep_gpu.system.console import complain


def command(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...",
            help="Holds and detached jobs, also past ones, or patterns such as 'lr*'.",
            autocompletion=complete_past_name,
        ),
    ],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until each has ended.")
    ] = False,
    lines: Annotated[
        str | None, typer.Option("--lines", "-n", metavar="N", help="Only the last N lines.")
    ] = None,
) -> None:
    """Print the log of a hold, or the output of a detached job. Several come one after another."""
    count = None if lines is None else checked("-n", whole_number(0), lines)
    (everybody, missing), code = directory.find_each(names, past=True), 0
    if missing:
        raise missing[0]
    for place, each in enumerate(everybody):
        if len(everybody) > 1:
            output.show(("\n" if place else "") + f"==> {each.name} <==")
        if each.other_host:
            output.say(f"{each.name} is on {each.other_host}.")
        try:
            for chunk in each.log(follow, count):
                output.show_bytes(chunk)
        except KeepGPUError as error:  # one without a log does not hide the others
            complain(error)
            code = code or error.exit_code
    raise SystemExit(code)
