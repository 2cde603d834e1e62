"""`keep-gpu env`"""

import os
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Mask, complete_name, mask_style
from keep_gpu.jobs import workspace
from keep_gpu.machine import holds
from keep_gpu.parsers import checked, one_of
from keep_gpu.system import processes, shell


def command(
    name: Annotated[str, typer.Argument(help="One of your holds.", autocompletion=complete_name)],
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="sh|fish|dotenv", help="Default: fish in fish, else sh."),
    ] = None,
    mask: Mask = "numbers",
) -> None:
    """Print the variables with which to work in a hold.

    Use them with eval "$(keep-gpu env NAME)", or in fish with keep-gpu env NAME | source.
    From then on, the hold frees a GPU whenever one of your programs comes to it.
    """
    default = "fish" if processes.name(os.getppid()) == "fish" else "sh"
    form = checked("--format", one_of(*shell.FORMATS), form or default)
    variables = workspace.enter(holds.find(name, own=True), mask_style(mask))
    if form == "dotenv":
        for stale in (
            each for each, value in variables.items() if not value and each in os.environ
        ):
            output.say(
                f"keep-gpu: warning: a dotenv file cannot unset {stale}, which would lead programs "
                "to other GPUs; unset it yourself"
            )
    output.show(shell.assignments(variables, form))
