"""`keep-gpu runpod pods` and `keep-gpu runpod terminate`"""

import re
from typing import Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.options import Json
from keep_gpu.cli.runpod import shared
from keep_gpu.cli.table import Column
from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.remote.runpod.errors import RefusedError
from keep_gpu.remote.runpod.pods import Pod, total_price
from keep_gpu.system.text import plural

_WHERE_TO_LOOK = "`keep-gpu runpod pods` lists the ids"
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
    client = shared.connect(env_file)
    quoted = repr(client.account.redact(pod_id))  # the key may be pasted by mistake
    if not re.fullmatch(r"[\w-]+", pod_id, re.ASCII):
        raise SettingsError(f"{quoted} is not a pod's id; {_WHERE_TO_LOOK}")
    if not yes:
        shared.require_terminal("terminate")
    try:
        pod = client.persist(lambda: client.pod(pod_id))
        if not (yes or shared.confirmed(f"Terminate pod {pod} and delete its disk?")):
            raise KeepGPUError("not confirmed, so the pod was left as it is")
        client.terminate(pod_id)
    except RefusedError as error:
        if error.status == 404:
            raise KeepGPUError(f"the account has no pod {quoted}; {_WHERE_TO_LOOK}") from None
        raise
    output.show(f"Pod {pod_id} is terminated.")
