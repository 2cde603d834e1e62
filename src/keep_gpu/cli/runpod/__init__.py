"""`keep-gpu runpod`: when the box is full, rent a GPU."""

import typer

from keep_gpu.cli.runpod.launch import launch
from keep_gpu.cli.runpod.pods import pods, terminate
from keep_gpu.cli.runpod.watch import watch

command = typer.Typer(
    help="Watch RunPod for a GPU, and launch a pod safely.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for each in (watch, launch, pods, terminate):
    command.command()(each)
