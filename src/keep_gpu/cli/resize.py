"""`keep-gpu resize`"""

from dataclasses import asdict
from typing import Annotated

import typer

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Json, complete_name, flag
from keep_gpu.jobs.resizing import resize
from keep_gpu.machine import directory


def command(
    name: Annotated[
        str, typer.Argument(help="NAME, or for root USER/NAME.", autocompletion=complete_name)
    ],
    count: Annotated[str | None, flag("count", "Hold this many GPUs.")] = None,
    gpus: Annotated[str | None, flag("gpu_ids", "Hold these, or --count of these.")] = None,
    vram: Annotated[str | None, flag("vram_to_keep", "Memory per GPU.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Queue for more GPUs instead of failing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Give a hold more GPUs or fewer, or change its memory.

    Idle GPUs are given back first, and a lent one when its job has ended.
    """
    config.check_flags({"count": count, "gpus": gpus, "vram": vram})  # so that an error names it
    result = resize(directory.find(name), gpus, count, vram, wait)
    output.say(result.summary)
    for warning in result.warnings:
        output.say(f"keep-gpu: warning: {warning}")
    if as_json:
        output.print_json(asdict(result.hold))
