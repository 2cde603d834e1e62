"""`keep-gpu status`"""

import time
from dataclasses import asdict, replace
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json
from keep_gpu.machine import snapshot
from keep_gpu.status import HeldGPU, HoldStatus, Phase
from keep_gpu.units import format_duration, parse_time


def command(
    name: Annotated[str | None, typer.Argument(help="Only this hold: NAME or USER/NAME.")] = None,
    as_json: Json = False,
) -> None:
    """List everybody's holds on this machine."""
    machine = snapshot.take()
    records = (machine if name is None else machine.named(name)).holds
    if as_json:
        output.print_json({"holds": [asdict(hold) for hold in records]})
    elif records:
        header = ["NAME", "USER", "PID", "AGE", "LEFT", "GPU", "STATE", "HELD", "ENGINE", "WHY"]
        output.show(output.table(header, [row for hold in records for row in _rows(hold)]))
    else:
        output.say("No holds on this machine.")


def _rows(hold: HoldStatus) -> list[list[str]]:
    now = time.time()
    who = [
        hold.name,
        hold.user or output.UNKNOWN,
        str(hold.pid or output.UNKNOWN),
        format_duration(now - parse_time(hold.started_at)) if hold.started_at else output.UNKNOWN,
        format_duration(parse_time(hold.expires_at) - now) if hold.expires_at else "-",
    ]
    if hold.phase is Phase.QUEUED and hold.gpus:
        together = replace(hold.gpus[0], reason=hold.reason or hold.gpus[0].reason)
        details = [_gpu_cells(hold, together, ",".join(map(_number, hold.gpus)))]
    else:
        details = [_gpu_cells(hold, gpu, _number(gpu)) for gpu in hold.gpus]
    details = details or [["-", hold.state, "", "", ""]]
    if hold.phase is Phase.DRAINING:
        details.append(["", hold.phase, "", "", f"ends with its job: {hold.reason}"])
    for label, words in [("command", hold.command), ("note", hold.note)]:
        if words:
            details.append(["", "", "", "", f"{label}: {words}"])
    return [who + details[0], *([""] * len(who) + cells for cells in details[1:])]


def _gpu_cells(hold: HoldStatus, gpu: HeldGPU, number: str) -> list[str]:
    label = f"{number} (simulated)" if hold.simulated else number
    return [label, gpu.state, output.size(gpu.held_bytes), gpu.engine or "-", gpu.reason or ""]


def _number(gpu: HeldGPU) -> str:
    return gpu.uuid[:12] if gpu.index is None else str(gpu.index)
