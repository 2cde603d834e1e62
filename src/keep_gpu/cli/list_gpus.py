"""`keep-gpu list-gpus`"""

from collections.abc import Sequence
from dataclasses import asdict

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, Simulate, simulated_count
from keep_gpu.devices.detect import find_backend
from keep_gpu.machine import snapshot
from keep_gpu.machine.snapshot import ListedGPU, ListedProcess


def command(as_json: Json = False, simulate: Simulate = None) -> None:
    """List the GPUs, who is on them, and which are free."""
    gpus = snapshot.take(find_backend(simulated_count(simulate))).gpus
    if as_json:
        output.print_json({"gpus": [asdict(gpu) for gpu in gpus]})
    else:
        output.show(table(gpus))


def table(gpus: Sequence[ListedGPU]) -> str:
    rows = [
        [
            str(gpu.index),
            gpu.uuid[:12],
            gpu.name,
            output.size(gpu.free_bytes),
            output.size(gpu.total_bytes),
            output.percent(gpu.utilization),
            _use(gpu),
        ]
        for gpu in gpus
    ]
    return output.table(["GPU", "UUID", "NAME", "FREE", "TOTAL", "BUSY", "USE"], rows)


def _use(gpu: ListedGPU) -> str:
    if gpu.error:
        return f"error: {gpu.error}"
    if gpu.processes:
        return ", ".join(map(_process, gpu.processes))
    return "free" if gpu.free else gpu.reason


def _process(process: ListedProcess) -> str:
    hold = f" hold {process.hold}" if process.hold else ""
    return f"{process.user or '?'}{hold} (pid {process.pid}, {output.size(process.used_bytes)})"
