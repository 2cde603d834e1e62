"""`shell` and `env`"""

import os
from dataclasses import replace
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.flags import Flags, complete_name, flag, hold_options
from keep_gpu.errors import SettingsError
from keep_gpu.gpus import containers
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.hold import background
from keep_gpu.machine import directory, protocol, requests
from keep_gpu.machine.handle import Handle
from keep_gpu.options import checked, one_of
from keep_gpu.shell import opening, workspace
from keep_gpu.shell.workspace import Undo, Variables
from keep_gpu.status import Phase, name_in
from keep_gpu.system import processes
from keep_gpu.system.threads import best_effort

Need = Annotated[
    str | None, flag("need", "Free this much of each GPU now, or all. The hold keeps the rest.")
]
Mask = Annotated[str, flag("mask")]


def env_command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="One of your holds.", autocompletion=complete_name),
    ] = None,
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="sh|fish|dotenv", help="Default: fish in fish, else sh."),
    ] = None,
    need: Need = None,
    mask: Mask = "numbers",
    unset: Annotated[
        bool,
        typer.Option("--unset", help="Print the earlier variables, and give back --need's room."),
    ] = False,
) -> None:
    """Print the variables with which to work in a hold.

    Use them with eval "$(keep-gpu env NAME)", or in fish with keep-gpu env NAME | source.
    Without --need, the hold then frees a GPU whenever one of your programs comes to it.
    """
    default = "fish" if processes.name(os.getppid()) == "fish" else "sh"
    form = checked("--format", one_of(*workspace.FORMATS), form or default)
    if unset:
        if need or form == "dotenv":
            raise SettingsError(f"--unset does not go with {'--need' if need else 'a dotenv file'}")
        output.show(workspace.assignments(_leave(name), form))
        return
    if name is None:
        raise SettingsError("name one of your holds, or give --unset")
    style, size = config.parse_flag("mask", mask), config.parse_flag("need", need)
    hold = directory.find(name, own=True).answering()
    moves = form != "dotenv" and hold.seen.name != os.environ.get(HOLD_VARIABLE)
    if moves and workspace.follows_a_hold(os.getppid()):
        raise SettingsError(
            f"this shell follows another hold, and would put its variables back; "
            f"type `keep-gpu shell {hold.seen.name}`"
        )
    variables = workspace.enter(hold, style, size)
    if form == "dotenv":
        variables.pop(containers.GPUS_VARIABLE, None)  # its readers differ on quotes
        for stale in (
            each for each, value in variables.items() if not value and each in os.environ
        ):
            output.say(
                f"keep-gpu: warning: a dotenv file cannot unset {stale}, which would lead programs "
                "to other GPUs; unset it yourself"
            )
    else:
        earlier = Undo.find()
        if earlier and earlier.hold_id != hold.id:
            _give_room_back(earlier)
        before = earlier.before if earlier else workspace.present()
        variables |= Undo(before, str(hold.id), bool(size)).to_variable()
        if advice := workspace.multiplexer_advice(f"keep-gpu shell {name}"):
            output.say(advice)
    output.show(workspace.assignments(variables, form))


def _leave(name: str | None) -> Variables:
    undo = Undo.find()
    if name and not (undo and name_in(undo.hold_id) == name):  # the room was made elsewhere
        workspace.give_room_back(directory.find(name, own=True))
        return {}
    if not undo:
        output.say("There is no `keep-gpu env` to undo here. Leave a `keep-gpu shell` with `exit`.")
        return {}
    if now := name and directory.own(name):
        undo = replace(undo, hold_id=str(now.id), made_room=True)  # whatever room it has now
    _give_room_back(undo)
    return undo.restored()


def _give_room_back(undo: Undo) -> None:
    """The variables must go even if this fails."""
    with best_effort(f"giving the room back to {name_in(undo.hold_id)}"):
        undo.give_room_back()


@hold_options()
def shell_command(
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

    Without NAME, it starts a hold of one GPU, which ends with the shell's last program.
    """
    style, size = config.parse_flag("mask", mask), config.parse_flag("need", need)
    shell, mark = opening.users_shell(), None
    if hold_name is None:
        mark = processes.new_mark()
        hold = _start_for_this_process(flags.gather(), mark)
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
    opening.become_shell(shell, hold, style, size, prompt, output.say, mark)


def _start_for_this_process(values: config.Values, mark: str) -> Handle:
    own = [each.seen for each in directory.find_all() if each.is_own]
    here = os.environ.get(HOLD_VARIABLE)
    if names := [status.name for status in own if not status.for_job and status.name != here]:
        output.say(
            f"You already have {', '.join(names)}. To work there, type: keep-gpu shell {names[-1]}"
        )
    started = background.start(config.settings_from(config.one_gpu_unless_told(values)))
    hold = Handle(started.status)
    hold.ask(requests.Lease(mark), protocol.Done)
    output.say(f"{started.summary}. It ends with the shell's last program.")
    return hold
