"""The options, the connection and the question that the RunPod commands share."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError, UnavailableError
from keep_gpu.parsers import checked, one_of, whole_number
from keep_gpu.remote.runpod.money import format_price, parse_price
from keep_gpu.remote.runpod.offers import CLOUDS, Offer, OfferFilter, parse_cuda_version
from keep_gpu.remote.runpod.pods import Pod
from keep_gpu.system import notify
from keep_gpu.units import parse_bytes

if TYPE_CHECKING:
    from keep_gpu.remote.runpod.client import Client

GPUTypes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="'RTX 4090', or a family like a100. Repeat it for more."),
]
MinVram = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Least memory of each GPU, like 16GiB.")
]
MinCuda = Annotated[
    str | None,
    typer.Option(metavar="VERSION", help="Least CUDA version that the driver supports, like 12.8."),
]
MAX_PRICE = typer.Option(metavar="USD", help="Most dollars an hour, for all the GPUs together.")
Cloud = Annotated[str, typer.Option(metavar="secure|community|any", help="Where to look.")]
Count = Annotated[str, typer.Option(metavar="N", help="GPUs in one pod.")]
Interval = Annotated[str, typer.Option(metavar="SECONDS", help="Time between looks at the stock.")]
EnvFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Read RUNPOD_API_KEY from this dotenv file.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def parse_wanted(
    gpu_types: list[str] | None,
    min_vram: str | None,
    min_cuda: str | None,
    max_price: str | None,
    cloud: str,
    count: str,
) -> OfferFilter:
    cloud = checked("--cloud", one_of(*CLOUDS, "any"), cloud)
    return OfferFilter(
        count=checked("--count", whole_number(1, 1024), count),
        gpu_types=tuple(gpu_types or ()),
        min_vram_bytes=0 if min_vram is None else checked("--min-vram", parse_bytes, min_vram),
        max_price=math.inf if max_price is None else checked("--max-price", parse_price, max_price),
        clouds=CLOUDS if cloud == "any" else (cloud,),
        min_cuda=None if min_cuda is None else checked("--min-cuda", parse_cuda_version, min_cuda),
    )


def connect(env_file: str | None) -> "Client":
    try:
        from keep_gpu.remote.runpod.account import Account
        from keep_gpu.remote.runpod.client import Client
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"the runpod commands need {error.name}, which is not installed; "
            'in a checkout of keep-gpu, run: pip install ".[runpod]"'
        ) from None
    account = Account.load(None if env_file is None else Path(env_file))
    account.redact_log(notify.log)  # it quotes a failed command, which inherited the key
    return Client(account)


def require_terminal(action: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise SettingsError(f"there is no terminal to confirm on; add --yes to {action} unasked")


def confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except KeyboardInterrupt:
        output.say("")
        raise
    return answer.strip().lower() in ("y", "yes")


def price(dollars: float | None) -> str:
    return output.UNKNOWN if dollars is None else format_price(dollars)


def offer_table(offers: Sequence[Offer], count: int) -> str:
    titles = ["MEMORY", "STOCK", "CLOUD", "PRICE" if count == 1 else f"PRICE OF {count}"]
    rows = [
        [
            offer.gpu_type.name,
            output.size(offer.vram_bytes),
            offer.availability,
            offer.cloud,
            price(offer.price_per_hour),
        ]
        for offer in offers
    ]
    return table.render([Column("GPU", least=18), *map(Column, titles)], rows)


def offers_json(offers: Sequence[Offer]) -> dict[str, object]:
    return {"offers": [offer.as_json() for offer in offers]}


def gpus(pod: Pod) -> str:
    return f"{pod.gpu_count} x {pod.gpu_type}" if pod.gpu_type else "no GPU"
