"""`keep-gpu shell`"""

import os
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.env import Mask, Need
from keep_gpu.cli.options import Flags, complete_name, hold_options
from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.errors import SettingsError
from keep_gpu.hold import background
from keep_gpu.jobs.shell import opening
from keep_gpu.machine import directory
from keep_gpu.machine.holds import Handle
from keep_gpu.machine.ipc import protocol
from keep_gpu.status import Phase


@hold_options()
def command(
    flags: Flags,
    hold_name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="One of your holds.", autocompletion=complete_name),
    ] = None,
    need: Need = None,
    mask: Mask = "numbers",
    prompt: Annotated[
        bool, typer.Option(envvar="KEEP_GPU_PROMPT", help="Show the hold's name in the prompt.")
    ] = True,
) -> None:
    """Open your shell on a hold's GPUs. Programs that you run there just get them.

    Without NAME, it starts a hold of one GPU, which ends with the shell.
    """
    style, size = config.parse_flag("mask", mask), config.parse_flag("need", need)
    shell = opening.users_shell()
    if hold_name is None:
        hold = _start_for_this_process(flags.gather())
    elif flags.typed:
        option = next(iter(flags.typed))
        raise SettingsError(
            f"--{option} does not go with {hold_name!r}, which has its own settings"
        )
    else:
        hold = directory.find(hold_name, own=True).answering()
        if hold.seen.phase is Phase.QUEUED:
            output.say(
                f"{hold.seen.label} is waiting for its GPUs. The shell opens once it has them."
            )
    hold.wait_until_held()
    opening.become_shell(shell, hold, style, size, prompt, output.say)


def _start_for_this_process(values: config.Values) -> Handle:
    if "gpus" not in values:
        values.setdefault("count", 1)
    own = [each.seen for each in directory.find_all() if each.is_own]
    here = os.environ.get(HOLD_VARIABLE)
    if names := [status.name for status in own if not status.for_job and status.name != here]:
        output.say(
            f"You already have {', '.join(names)}. To work there, type: keep-gpu shell {names[-1]}"
        )
    started = background.start(config.settings_from(values))
    hold = Handle(started.status)
    hold.ask(protocol.Lease(), protocol.Done)
    output.say(f"{started.summary}. It ends with the shell.")
    return hold
