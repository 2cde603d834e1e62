"""`keep-gpu status`"""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json
from keep_gpu.machine import holds
from keep_gpu.machine.ipc.records import HeldGPU, HoldRecord, timestamp
from keep_gpu.machine.snapshot import numbered
from keep_gpu.units import format_duration


def command(
    name: Annotated[str | None, typer.Argument(help="Only this hold: NAME or USER/NAME.")] = None,
    as_json: Json = False,
) -> None:
    """List everybody's holds on this machine."""
    entries = holds.holds()
    if name is not None:
        entries = holds.named(entries, name)
    records = numbered([entry.record for entry in entries])
    if as_json:
        output.print_json({"holds": [asdict(hold) for hold in records]})
    elif records:
        header = ["NAME", "USER", "PID", "AGE", "LEFT", "GPU", "STATE", "HELD", "ENGINE", "WHY"]
        print(output.table(header, [row for hold in records for row in _rows(hold)]))
    else:
        output.say("No holds on this machine.")


def _rows(hold: HoldRecord) -> list[list[str]]:
    now = time.time()
    who = [
        hold.name,
        hold.user or output.UNKNOWN,
        str(hold.pid or output.UNKNOWN),
        format_duration(now - timestamp(hold.started_at)) if hold.started_at else output.UNKNOWN,
        format_duration(timestamp(hold.expires_at) - now) if hold.expires_at else "-",
    ]
    if hold.state == "waiting" and hold.gpus:
        details = [_gpu_cells(hold, hold.gpus[0], ",".join(map(_number, hold.gpus)))]
    else:
        details = [_gpu_cells(hold, gpu, _number(gpu)) for gpu in hold.gpus]
    details = details or [["-", hold.state, "", "", ""]]
    for label, words in [("command", hold.command), ("note", hold.note)]:
        if words:
            details.append(["", "", "", "", f"{label}: {words}"])
    return [who + details[0], *([""] * len(who) + cells for cells in details[1:])]


def _gpu_cells(hold: HoldRecord, gpu: HeldGPU, number: str) -> list[str]:
    label = number + " (simulated)" * hold.simulated
    return [label, gpu.state, output.size(gpu.held_bytes), gpu.engine or "-", gpu.reason or ""]


def _number(gpu: HeldGPU) -> str:
    return gpu.uuid[:12] if gpu.index is None else str(gpu.index)
