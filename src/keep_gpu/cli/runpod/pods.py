"""`keep-gpu runpod pods` and `keep-gpu runpod terminate`"""

from typing import Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.options import Json
from keep_gpu.cli.runpod import shared
from keep_gpu.cli.table import Column
from keep_gpu.remote.runpod.pods import Pod, total_price
from keep_gpu.remote.runpod.termination import Termination
from keep_gpu.system.text import plural

_POD_COLUMNS = [
    Column("ID", least=18),
    Column("NAME", least=14),
    Column("STATUS"),
    Column("GPU", least=14),
    Column("CLOUD", importance=1),
    Column("PRICE"),
]


def pods(as_json: Json = False, env_file: shared.EnvFile = None) -> None:
    """List the account's pods, and what they cost an hour."""
    client = shared.connect(env_file)
    found = client.persist(client.pods)
    total = total_price(found)
    if as_json:
        output.print_json({"pods": [pod.as_json() for pod in found], "price_per_hour": total})
    elif found:
        output.show(table.render(_POD_COLUMNS, [_row(pod) for pod in found]))
        output.show(f"{plural(len(found), 'pod')}, {shared.price(total)} in all")
    else:
        output.show("The account has no pods.")


def _row(pod: Pod) -> list[str]:
    cells = [pod.id, pod.name, pod.status, shared.gpus(pod), pod.cloud]
    return [*(cell or output.UNKNOWN for cell in cells), shared.price(pod.price_per_hour)]


def terminate(
    pod_id: Annotated[str, typer.Argument(metavar="ID", help="As `keep-gpu runpod pods` shows.")],
    yes: shared.Yes = False,
    env_file: shared.EnvFile = None,
) -> None:
    """End a pod and its billing, and delete its disk."""
    termination = Termination(shared.connect(env_file), pod_id)
    if not yes:
        shared.require_terminal("terminate")
    termination.run(
        approve=lambda pod: yes or shared.confirmed(f"Terminate pod {pod} and delete its disk?")
    )
    output.show(f"Pod {pod_id} is terminated.")
