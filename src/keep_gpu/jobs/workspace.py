"""Work in a hold by hand: the variables that lead programs to its GPUs, and the way back."""

import functools
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.devices.detect import ENDED_VARIABLE, MASK_VARIABLES, drop_masks
from keep_gpu.errors import NotObtainedError, SettingsError, UnavailableError
from keep_gpu.jobs import own_masks
from keep_gpu.machine import borrowing
from keep_gpu.machine.holds import Handle
from keep_gpu.machine.ipc import protocol
from keep_gpu.settings import MaskStyle
from keep_gpu.status import HoldStatus, LoanKind
from keep_gpu.system import detach, processes
from keep_gpu.system.records import read_record

Variables = dict[str, str | None]  # None: unset it

UNDO_VARIABLE = "_KEEP_GPU_UNDO"
HOOKS_VARIABLE = "_KEEP_GPU_HOOKS"

_ROOM = protocol.Lend(
    LoanKind.SHELL, "its owner's programs", protocol.STANDING_ROOM, open_ended=True
)
_OURS = (*MASK_VARIABLES, HOLD_VARIABLE)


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
        found = detach.call(functools.partial(_mask_from_scratch, status, style))
        mask = {name: None for name in MASK_VARIABLES if name in os.environ} | found
    ended = {ENDED_VARIABLE: None} if ENDED_VARIABLE in os.environ else {}
    return mask | {HOLD_VARIABLE: status.name} | ended


def _mask(status: HoldStatus, style: MaskStyle) -> Variables:
    backend, uuids = borrowing.backend_of(status), [gpu.uuid for gpu in status.usable_gpus]
    return backend.mask(borrowing.as_seen_here(backend, uuids), style)


def _mask_from_scratch(status: HoldStatus, style: MaskStyle) -> Variables:
    drop_masks()
    return _mask(status, style)


def enter(hold: Handle, style: MaskStyle = "numbers", need_bytes: int | None = None) -> Variables:
    """The variables. The hold frees `need_bytes` now, or else a GPU whenever its owner comes."""
    status = hold.answering().seen
    found = variables(status, style)
    if need_bytes:
        borrowing.Loan(hold, replace(_ROOM, need_bytes=need_bytes)).take(wait_seconds=0)
        return found
    try:
        hold.ask(protocol.YieldToOwner(), protocol.Done)
    except SettingsError as error:
        raise SettingsError(
            f"{status.name} cannot see your programs arrive: {error}\n"
            f"Add --need SIZE, or use `keep-gpu shell {status.name}` or `keep-gpu run`."
        ) from None
    return found


def give_room_back(hold: Handle) -> None:
    borrowing.Loan(hold, _ROOM).give_back()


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
        return {UNDO_VARIABLE: json.dumps(asdict(self))} | own_masks.to_keep(os.environ)

    def restored(self) -> Variables:
        return {name: self.before.get(name) for name in _OURS} | {
            UNDO_VARIABLE: None,
            own_masks.VARIABLE: None,
        }

    def give_room_back(self) -> None:
        if self.made_room:
            give_room_back(Handle.of(self.hold_id))
