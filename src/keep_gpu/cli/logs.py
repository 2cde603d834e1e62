"""`keep-gpu logs`"""

from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import complete_past_name
from keep_gpu.reports.following import Followed


def command(
    name: Annotated[
        str,
        typer.Argument(
            help="A hold or a detached job, also a past one.", autocompletion=complete_past_name
        ),
    ],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until it has ended.")
    ] = False,
) -> None:
    """Print the log of a hold, or the output of a detached job."""
    for chunk in Followed(name).log(follow):
        output.show_bytes(chunk)
