"""`keep-gpu extend`"""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, complete_name
from keep_gpu.machine import directory, snapshot
from keep_gpu.units import format_duration, parse_duration, parse_time


def command(
    name: Annotated[
        str, typer.Argument(help="NAME, or for root USER/NAME.", autocompletion=complete_name)
    ],
    by: Annotated[str, typer.Argument(metavar="TIME", help="Such as 2h or 90m.")],
    as_json: Json = False,
) -> None:
    """Add time to a hold. One without an expiry gets one."""
    seconds = parse_duration(by)
    hold = directory.find(name)
    label = hold.seen.label
    if expires_at := hold.extend(seconds).expires_at:
        left = format_duration(parse_time(expires_at) - time.time())
        output.say(f"{label} now ends in {left}, at {expires_at}.")
    else:
        output.say(f"{label} has no GPUs yet; {format_duration(seconds)} is added to its time.")
    if as_json:
        output.print_json(asdict(snapshot.latest(hold.seen)))
