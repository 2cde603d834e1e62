"""`keep-gpu env`"""

import os
from dataclasses import replace
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import complete_name, flag
from keep_gpu.config import parse_flag
from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.errors import SettingsError
from keep_gpu.jobs import workspace
from keep_gpu.jobs.workspace import Undo, Variables
from keep_gpu.machine import directory
from keep_gpu.parsers import checked, one_of
from keep_gpu.status import name_in
from keep_gpu.system import processes, shell
from keep_gpu.system.best_effort import best_effort

Need = Annotated[
    str | None, flag("need", "Free this much of each GPU now. The hold keeps the rest.")
]
Mask = Annotated[str, flag("mask")]


def command(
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
    form = checked("--format", one_of(*shell.FORMATS), form or default)
    if unset:
        if need or form == "dotenv":
            raise SettingsError(f"--unset does not go with {'--need' if need else 'a dotenv file'}")
        output.show(shell.assignments(_leave(name), form))
        return
    if name is None:
        raise SettingsError("name one of your holds, or give --unset")
    style, size = parse_flag("mask", mask), parse_flag("need", need)
    hold = directory.find(name, own=True).answering()
    moves = form != "dotenv" and hold.seen.name != os.environ.get(HOLD_VARIABLE)
    if moves and workspace.follows_a_hold(os.getppid()):
        raise SettingsError(
            f"this shell follows another hold, and would put its variables back; "
            f"type `keep-gpu shell {hold.seen.name}`"
        )
    variables = workspace.enter(hold, style, size)
    if form == "dotenv":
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
        if advice := shell.multiplexer_advice(f"keep-gpu shell {name}"):
            output.say(advice)
    output.show(shell.assignments(variables, form))


def _leave(name: str | None) -> Variables:
    undo = Undo.find()
    if name and not (undo and name_in(undo.hold_id) == name):  # the room was made elsewhere
        workspace.give_room_back(directory.find(name, own=True))
        return {}
    if not undo:
        output.say("There is no `keep-gpu env` to undo here. Leave a `keep-gpu shell` with `exit`.")
        return {}
    if now := name and next((each for each in directory.find_all(name) if each.is_own), None):
        undo = replace(undo, hold_id=str(now.id), made_room=True)  # whatever room it has now
    _give_room_back(undo)
    return undo.restored()


def _give_room_back(undo: Undo) -> None:
    with best_effort(
        f"giving the room back to {name_in(undo.hold_id)}"
    ):  # the variables must go regardless
        undo.give_room_back()
