"""Open the user's shell on a hold's GPUs."""

import math
import os
import pwd
import re
import shutil
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.gpus import masks
from keep_gpu.machine import loan_client, protocol, requests
from keep_gpu.machine.handle import Handle
from keep_gpu.options import MaskStyle, Need
from keep_gpu.shell import watcher, workspace
from keep_gpu.shell.workspace import Variables, assignments, multiplexer_advice
from keep_gpu.status import LoanKind
from keep_gpu.system import processes
from keep_gpu.units import format_bytes

Say = Callable[[str], None]

_HOOKS = str(Path(__file__).with_name("hooks"))


def users_shell() -> str:
    shell = os.environ.get("SHELL")
    with suppress(KeyError):  # no entry, as in some containers
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    if found := shutil.which(shell or "/bin/sh"):
        return found
    raise SettingsError(f"your shell, {shell}, cannot be run; set SHELL to one that can")


def become_shell(
    shell: str,
    hold: Handle,
    style: MaskStyle,
    need: Need | None,
    prompt: bool,
    say: Say,
    mark: str | None,
) -> NoReturn:
    """Replace this process with the shell, so that it has the real terminal and job control.

    `mark` is for the shell's programs, if the hold is to end with them.
    """
    hold = hold.answering()
    # All of them, since a start-up file may set one that the hold's mask has no use for.
    found = workspace.present() | workspace.variables(hold.seen, style)
    request = requests.Lend(LoanKind.SHELL, shell, mark or processes.new_mark())
    if _make_room(request, hold, need, say):
        mark = request.mark
    kind = re.sub(r"-?[\d.]+$", "", os.path.basename(shell))  # as in zsh-5.9
    try:
        arguments, for_hook = _hook(kind)
        for_hook |= watcher.start(hold, style, found, prompt, kind)
    except KeepGPUError as error:
        # Fish reads its config even for a script.
        arguments = ["--init-command", assignments(found, "fish")] if kind == "fish" else []
        for_hook = {}
        say(
            f"keep-gpu: warning: {error}.\n"
            f"So its start-up files may replace {masks.as_typed(found) or 'the mask'},\n"
            f"and the mask stays when {hold.seen.name} changes or ends."
        )
    if advice := multiplexer_advice(f"keep-gpu shell {hold.seen.name}"):
        say(advice)
    found |= masks.remembered(os.environ) | for_hook | {workspace.UNDO_VARIABLE: None}
    if mark:
        found[processes.MARK_VARIABLE] = mark
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the shell would too
        signal.signal(number, signal.SIG_DFL)
    with processes.mark_passed_on(mark) if mark else nullcontext():
        os.execve(shell, [shell, *arguments], processes.environment_with(found))


def _make_room(request: requests.Lend, hold: Handle, need: Need | None, say: Say) -> bool:
    """True if that takes a loan."""
    name = hold.seen.label
    if need == "all":
        done = f"You are in {name}, with all of each GPU."
    elif need:
        done = f"You are in {name}, with {format_bytes(need)} of each GPU. It keeps the rest."
    else:
        try:
            hold.ask(requests.YieldToOwner(), protocol.Done)
        except SettingsError as error:
            say(f"{name} cannot see your programs arrive: {error}.")
            done = "So its GPUs are lent to this shell for its whole life."
        else:
            say(f"You are in {name}. It lends each GPU to your programs when they come to it.")
            return False
    request = replace(request.needing(need or "all"), open_ended=bool(need))
    loan_client.LoanClient(hold, request).take(math.inf, lambda reason: say(f"waiting: {reason}"))
    say(done)
    return True


def _hook(kind: str) -> tuple[list[str], Variables]:
    """The arguments and variables that make this shell read its hook."""
    if not (os.isatty(0) and os.isatty(2)):
        raise SettingsError("a shell can follow a hold only on a terminal")
    where: Variables = {workspace.HOOKS_VARIABLE: _HOOKS}
    match kind:
        case "bash":
            return ["--rcfile", f"{_HOOKS}/hook.bash"], where
        case "zsh":
            return [], where | {"ZDOTDIR": _HOOKS, "_KEEP_GPU_ZDOTDIR": os.environ.get("ZDOTDIR")}
        case "fish":
            return ["--init-command", "source $_KEEP_GPU_HOOKS/hook.fish"], where
    raise SettingsError(f"only bash, zsh and fish can follow a hold, and this is {kind}")
