"""`keep-gpu list-gpus`"""

from collections.abc import Sequence
from dataclasses import asdict

from keep_gpu.cli import output, table, words
from keep_gpu.cli.options import Json, Simulate, simulated_count
from keep_gpu.cli.table import Cell, Column
from keep_gpu.devices.detect import find_backend
from keep_gpu.machine import snapshot
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.occupancy import ListedProcess

_COLUMNS = [
    Column("GPU"),
    Column("UUID", importance=2),
    Column("NAME", least=9, importance=4),
    Column("MEMORY", importance=3),
    Column("GiB", right=True),
    Column("WORK", right=True),
    Column("POWER", importance=1, right=True),
    Column("USE", least=36, wraps=True),
]


def command(as_json: Json = False, simulate: Simulate = None) -> None:
    """List the GPUs, their processes, and which are free."""
    gpus = snapshot.take(find_backend(simulated_count(simulate))).gpus
    if as_json:
        output.print_json({"gpus": [asdict(gpu) for gpu in gpus]})
    else:
        output.show(gpu_table(gpus))


def gpu_table(gpus: Sequence[ListedGPU]) -> str:
    rows: list[table.Cells] = [
        [
            str(gpu.index),
            gpu.uuid[:12],
            gpu.name.removeprefix("NVIDIA "),
            words.memory_bar(gpu),
            words.memory_figure(gpu),
            output.percent(gpu.real_utilization),
            output.watts(gpu.watts),
            Cell(_use(gpu), words.activity_style(gpu)),
        ]
        for gpu in gpus
    ]
    return table.render(_COLUMNS, rows)


def _use(gpu: ListedGPU) -> str:
    if gpu.error:
        return f"error: {gpu.error}"
    if gpu.processes:
        return ", ".join(_process(each, gpu) for each in gpu.processes)
    return "free" if gpu.free else gpu.reason


def _process(process: ListedProcess, gpu: ListedGPU) -> str:
    kind = "job" if any(each.is_job and each.pid == process.pid for each in gpu.claims) else "hold"
    what = f"{kind} {process.hold}" if process.hold else process.name or output.UNKNOWN
    size = "" if process.used_bytes == 0 else f", {output.size(process.used_bytes)}"
    whose = f"{process.user}'s " if process.user else ""
    return f"{whose}{what} (pid {process.pid}{size})"
