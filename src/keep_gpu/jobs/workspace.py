"""Work in a hold by hand: the variables that lead programs to its GPUs, and a shell with them."""

import math
import os
import pwd
import shutil
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NoReturn

from keep_gpu.devices.base import MaskStyle
from keep_gpu.errors import NotObtainedError, SettingsError
from keep_gpu.jobs.job import HOLD_VARIABLE
from keep_gpu.machine import borrowing
from keep_gpu.machine.holds import HoldClient
from keep_gpu.machine.ipc import protocol
from keep_gpu.status import State
from keep_gpu.system import marks, processes

Variables = dict[str, str | None]  # None: unset it


def variables(hold: HoldClient, style: MaskStyle = "numbers") -> Variables:
    """Under these, a program sees the hold's GPUs alone, and `keep-gpu run` borrows from it."""
    status = hold.answering().status
    if not status.has_gpus:
        raise NotObtainedError(
            f"{status.label} has no GPUs yet; `keep-gpu wait {status.name}` waits"
        )
    backend = borrowing.backend_of(status)
    uuids = [gpu.uuid for gpu in status.gpus if gpu.state not in (State.FAILED, State.RELEASED)]
    mask = backend.mask(borrowing.as_seen_here(backend, uuids), style)
    return mask | {HOLD_VARIABLE: status.name}


def enter(hold: HoldClient, style: MaskStyle = "numbers") -> Variables:
    """The variables. From now on, the hold frees a GPU whenever its owner's programs come to it."""
    found = variables(hold, style)
    try:
        hold.ask(protocol.YieldToOwner(), protocol.Done)
    except SettingsError as error:
        name = hold.status.name
        raise SettingsError(
            f"{name} cannot make room by itself: {error}\n"
            f"Use `keep-gpu shell {name}` or `keep-gpu run --hold {name} -- COMMAND`."
        ) from None
    return found


def users_shell() -> str:
    shell = os.environ.get("SHELL")
    with suppress(KeyError):  # no entry, as in some containers
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    if found := shutil.which(shell or "/bin/sh"):
        return found
    raise SettingsError(f"your shell, {shell}, cannot be run; set SHELL to one that can")


def become_shell(
    shell: str, hold: HoldClient, style: MaskStyle, say: Callable[[str], None]
) -> NoReturn:
    """Replace this process with the shell, so that it has the real terminal and job control."""
    found, name, mark = variables(hold, style), hold.status.label, marks.new_mark()
    try:
        hold.ask(protocol.YieldToOwner(), protocol.Done)
    except SettingsError as error:
        say(f"{name} cannot make room for each program: {error}.")
        request = protocol.Lend(shell, mark, target=0, for_shell=True)
        borrowing.borrow(hold, request, math.inf, lambda reason: say(f"waiting: {reason}"))
        say("So its GPUs are lent to this shell for its whole life.")
        found[marks.VARIABLE] = mark
    else:
        say(f"You are in {name}. Each GPU makes room when a program of yours comes to it.")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the shell would too
        signal.signal(number, signal.SIG_DFL)
    with marks.passed_on(mark) if marks.VARIABLE in found else nullcontext():
        os.execve(shell, [shell], processes.environment_with(found))
