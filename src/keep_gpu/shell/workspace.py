"""Work in a hold by hand: the variables that lead programs to its GPUs, and the way back."""

import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass

from keep_gpu.errors import NotObtainedError, SettingsError, UnavailableError
from keep_gpu.gpus import containers, masks
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.gpus.masks import ENDED_VARIABLE, MASK_VARIABLES, drop_masks
from keep_gpu.machine import loan_client, protocol, requests
from keep_gpu.machine.handle import Handle
from keep_gpu.options import MaskStyle, Need
from keep_gpu.status import HoldStatus, LoanKind
from keep_gpu.system import processes, spawn
from keep_gpu.system.records import read_record

Variables = dict[str, str | None]  # None: unset it

UNDO_VARIABLE = "_KEEP_GPU_UNDO"
HOOKS_VARIABLE = "_KEEP_GPU_HOOKS"

_ROOM = requests.Lend(
    LoanKind.SHELL, "its owner's programs", requests.STANDING_ROOM, open_ended=True
)
_OURS = (*MASK_VARIABLES, HOLD_VARIABLE, containers.GPUS_VARIABLE)

FORMATS = ("sh", "fish", "dotenv")

_SERVERS: dict[str | None, str] = {"tmux: server": "tmux", "screen": "screen"}


def present() -> Variables:
    """All the variables that entering a hold may change, as they are now."""
    return {name: os.environ.get(name) for name in _OURS}


def follows_a_hold(pid: int) -> bool | None:
    """The hooks unset their variable, so only their shell and its subshells started with it."""
    with suppress(OSError):
        if environment := processes.read(pid, "environ"):
            return f"\0{HOOKS_VARIABLE}=".encode() in b"\0" + environment
    return None


def variables(status: HoldStatus, style: MaskStyle = "numbers") -> Variables:
    """Under these, a program sees the hold's GPUs alone, and `keep-gpu run` borrows from it."""
    if not status.has_gpus:
        raise NotObtainedError(
            f"{status.label} has no GPUs yet; `keep-gpu wait {status.name}` waits"
        )
    try:
        mask = _mask(status, style)
    except (SettingsError, UnavailableError):  # the present mask hides some, as another hold's does
        found = spawn.call(functools.partial(_mask_from_scratch, status, style))
        mask = {name: None for name in MASK_VARIABLES if name in os.environ} | found
    ended = {ENDED_VARIABLE: None} if ENDED_VARIABLE in os.environ else {}
    for_docker = containers.variables([gpu.uuid for gpu in status.usable_gpus])
    return mask | for_docker | {HOLD_VARIABLE: status.name} | ended


def _mask(status: HoldStatus, style: MaskStyle) -> Variables:
    backend, uuids = loan_client.backend_of(status), [gpu.uuid for gpu in status.usable_gpus]
    return backend.mask(loan_client.as_seen_here(backend, uuids), style)


def _mask_from_scratch(status: HoldStatus, style: MaskStyle) -> Variables:
    drop_masks()
    return _mask(status, style)


def enter(hold: Handle, style: MaskStyle = "numbers", need: Need | None = None) -> Variables:
    """The variables. The hold frees `need` now, or else a GPU whenever its owner comes."""
    status = hold.answering().seen
    found = variables(status, style)
    if need:
        loan_client.LoanClient(hold, _ROOM.needing(need)).take(wait_seconds=0)
        return found
    try:
        hold.ask(requests.YieldToOwner(), protocol.Done)
    except SettingsError as error:
        raise SettingsError(
            f"{status.name} cannot see your programs arrive: {error}\n"
            f"Add --need SIZE, or use `keep-gpu shell {status.name}` or `keep-gpu run`."
        ) from None
    return found


def give_room_back(hold: Handle) -> None:
    loan_client.LoanClient(hold, _ROOM).give_back()


@dataclass(frozen=True)
class Undo:
    """What `env` leaves in a shell for `env --unset`."""

    before: Variables  # as they were before the first `env`
    hold_id: str
    made_room: bool

    @staticmethod
    def find() -> "Undo | None":
        with suppress(KeyError, ValueError):
            return read_record(Undo, json.loads(os.environ[UNDO_VARIABLE]))
        return None

    def to_variable(self) -> Variables:
        return {UNDO_VARIABLE: json.dumps(asdict(self))} | masks.remembered(os.environ)

    def restored(self) -> Variables:
        return {name: self.before.get(name) for name in _OURS} | {
            UNDO_VARIABLE: None,
            masks.OWN_MASKS_VARIABLE: None,
        }

    def give_room_back(self) -> None:
        if self.made_room:
            give_room_back(Handle.of(self.hold_id))


def assignments(variables: Mapping[str, str | None], form: str) -> str:
    """`None` unsets a variable, which a dotenv file cannot do."""
    lines = (_assignment(name, value, form) for name, value in variables.items())
    return "\n".join(filter(None, lines))


def multiplexer_advice(command: str) -> str | None:
    """Their windows get a server's variables. Changing those would mislead every other window."""
    if not (os.isatty(0) and sys.stderr.isatty()):
        return None
    running = {
        server
        for pid in processes.all_pids()
        if (server := _SERVERS.get(processes.name(pid))) and processes.owner(pid) == os.getuid()
    }
    kinds = " or ".join(sorted(running))
    return f"In a new {kinds} window, first type: {command}" if running else None


def _assignment(name: str, value: str | None, form: str) -> str | None:
    # The semicolons are for an unquoted `eval $(...)`, which joins the lines.
    match form, value:
        case "sh", None:
            return f"unset {name};"
        case "sh", str(text):
            return f"export {name}={shlex.quote(text)};"
        case "fish", None:
            # A universal variable is saved for all the user's shells, and one shell cannot hide it.
            warning = f"keep-gpu: the universal {name} may lead programs to other GPUs"
            return f"set -eg {name}; if set -qUx {name}; echo '{warning}' >&2; end;"
        case "fish", str(text):
            quoted = re.sub(r"['\\]", r"\\\g<0>", text)
            return f"set -gx {name} '{quoted}';"
        case _, str(text):
            plain = re.fullmatch(r"[\w,.:@+-]*", text)
            return f"{name}={text if plain else json.dumps(text, ensure_ascii=False)}"
    return None
