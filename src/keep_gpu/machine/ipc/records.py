"""A hold as others see it. Replies are untrusted, so each field is checked as it is read."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from keep_gpu.machine.ipc.client import Answer
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import printable

UNRESPONSIVE = "unresponsive"

_MOST_GPUS = 256
_LONGEST_TEXT = 1000


@dataclass(frozen=True, kw_only=True)
class HeldGPU:
    index: int | None = None  # as the viewer counts; None if it is not visible to them
    uuid: str
    state: str
    reason: str | None = None
    held_bytes: int | None = None
    engine: str | None = None


@dataclass(frozen=True, kw_only=True)
class HoldRecord:
    name: str
    pid: int | None
    uid: int | None
    user: str | None
    state: str  # waiting, allocating, holding, running or unresponsive
    note: str | None = None
    command: str | None = None
    started_at: str | None = None
    expires_at: str | None = None
    for_job: bool = False  # made by `run`, and ends with its job
    simulated: bool = False
    gpus: tuple[HeldGPU, ...] = ()

    @property
    def label(self) -> str:
        return printable(self.name) + " (simulated)" * self.simulated


def read_record(answer: Answer, fallback_name: str) -> HoldRecord:
    """The owner and pid are the kernel's word; all the rest is the holder's."""
    message, peer = answer.message or {}, answer.peer
    listed = message.get("gpus")
    gpus = listed[:_MOST_GPUS] if isinstance(listed, list) else []
    return HoldRecord(
        name=text(message.get("name")) or fallback_name,
        pid=peer.pid if peer else None,
        uid=peer.uid if peer else None,
        user=user_name(peer.uid) if peer else None,
        state=text(message.get("state")) or UNRESPONSIVE,
        note=text(message.get("note")),
        command=text(message.get("command")),
        started_at=time_text(message.get("started_at")),
        expires_at=time_text(message.get("expires_at")),
        for_job=message.get("for_job") is True,
        simulated=message.get("simulated") is True,
        gpus=tuple(_gpu(each) for each in gpus if isinstance(each, dict)),
    )


def _gpu(message: dict[str, Any]) -> HeldGPU:
    return HeldGPU(
        uuid=text(message.get("uuid")) or "unknown",
        state=text(message.get("state")) or "unknown",
        reason=text(message.get("reason")),
        held_bytes=count(message.get("held_bytes")),
        engine=text(message.get("engine")),
    )


def text(value: object) -> str | None:
    return value[:_LONGEST_TEXT] if isinstance(value, str) and value else None


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def timestamp(time: str) -> float:
    fields: list[Any] = [int(part) for part in re.findall(r"\d+", time)]
    return datetime(*fields).replace(tzinfo=timezone.utc).timestamp()


def time_text(value: object) -> str | None:
    if not isinstance(value, str) or not re.fullmatch(r"\d{4}(-\d\d){2}T(\d\d:){2}\d\dZ", value):
        return None
    try:
        timestamp(value)
    except ValueError:
        return None
    return value
