"""`keep-gpu list-gpus`"""

from dataclasses import asdict

from keep_gpu.cli import output
from keep_gpu.cli.options import Json, Simulate, backend_for
from keep_gpu.machine.snapshot import ListedGPU, ListedProcess, list_gpus


def command(as_json: Json = False, simulate: Simulate = None) -> None:
    """List the GPUs, who is on them, and which are free."""
    gpus = list_gpus(backend_for(simulate))
    if as_json:
        output.print_json({"gpus": [asdict(gpu) for gpu in gpus]})
    else:
        print(table(gpus))


def table(gpus: list[ListedGPU]) -> str:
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
