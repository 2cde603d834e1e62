"""`keep-gpu logs`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import complete_past_name
from keep_gpu.errors import KeepGPUError
from keep_gpu.parsers import checked, whole_number
from keep_gpu.reports import following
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
    everybody, code = following.follow(names), 0
    for place, followed in enumerate(everybody):
        if len(everybody) > 1:
            output.show(("\n" if place else "") + f"==> {followed.name} <==")
        if followed.other_host:
            output.say(f"{followed.name} is on {followed.other_host}.")
        try:
            for chunk in followed.log(follow, count):
                output.show_bytes(chunk)
        except KeepGPUError as error:  # one without a log does not hide the others
            complain(error)
            code = code or error.exit_code
    raise SystemExit(code)
