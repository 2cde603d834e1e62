"""`keep-gpu runpod launch`"""

import math
import os
import re
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.options import Json
from keep_gpu.cli.runpod import shared
from keep_gpu.errors import SettingsError
from keep_gpu.parsers import checked, parse_name
from keep_gpu.remote.runpod.launch import Launch, accounted_for
from keep_gpu.remote.runpod.offers import Offer, OfferFilter
from keep_gpu.remote.runpod.pods import Pod, PodRequest, unique_name
from keep_gpu.system.notify import Notifier
from keep_gpu.system.text import plural, printable
from keep_gpu.units import parse_bytes, parse_seconds


def launch(
    max_price: Annotated[str, shared.MAX_PRICE],
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="The container image.")],
    command: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Run this, not the image's own command.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="A variable for the pod. Repeat it for more."),
    ] = None,
    disk: Annotated[str, typer.Option(metavar="SIZE", help="The container's disk.")] = "20GB",
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The pod's name, before a random suffix.")
    ] = "keep-gpu",
    gpu_type: shared.GPUTypes = None,
    min_vram: shared.MinVram = None,
    min_cuda: shared.MinCuda = None,
    cloud: shared.Cloud = "any",
    count: shared.Count = "1",
    wait: Annotated[bool, typer.Option("--wait", help="Keep watching until one succeeds.")] = False,
    wait_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wait, but give up after this long.")
    ] = None,
    interval: shared.Interval = "30",
    notify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Shell command for when it runs; gets JSON on stdin."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and create nothing.")
    ] = False,
    yes: shared.Yes = False,
    as_json: Json = False,
    env_file: shared.EnvFile = None,
) -> None:
    """Rent one pod within a price cap. This spends money."""
    wanted = shared.parse_wanted(gpu_type, min_vram, min_cuda, max_price, cloud, count)
    request = _parse_request(name, image, disk, command, env or [])
    seconds = checked("--interval", parse_seconds, interval)
    wait_seconds = math.inf if wait else None
    if wait_timeout is not None:
        wait_seconds = checked("--wait-timeout", parse_seconds, wait_timeout)
    client = shared.connect(env_file)
    if not (yes or dry_run):
        shared.require_terminal("spend money")

    def plan(offers: list[Offer]) -> str:
        return client.account.redact(_plan(request, wanted, offers, wait_seconds is not None))

    def show_plan(offers: list[Offer]) -> None:
        if as_json:
            output.print_json(shared.offers_json(offers))
        else:
            output.show(plan(offers))

    attempt = Launch(client, request, wanted, interval=seconds, wait_seconds=wait_seconds)
    with accounted_for(attempt, tell=output.say):
        if dry_run:
            attempt.dry_run(show_plan)
            return
        pod = attempt.run(approve=lambda offers: yes or _confirmed(plan(offers), wanted))
        message = f"pod {pod.id} is running, with {shared.gpus(pod)}"
        Notifier(notify).send("launched", {"pod": pod.as_json(), "message": message})
        if as_json:
            output.print_json({"pod": pod.as_json()})
        else:
            output.show(_summary(pod))


def _parse_request(
    name: str, image: str, disk: str, command: str | None, env: list[str]
) -> PodRequest:
    if len(image.split()) != 1:
        raise SettingsError(f"--image: {image!r} is not an image; write it like ubuntu:24.04")
    variables = dict(map(_variable, env))
    if re.search("[\ud800-\udfff]", "".join([image, command or "", *variables.values()])):
        raise SettingsError("--image, --command or --env holds bytes that are not UTF-8")
    return PodRequest(
        name=unique_name(checked("--name", parse_name, name)),
        image=image.strip(),
        disk_gb=math.ceil(checked("--disk", parse_bytes, disk) / 10**9),
        command=command,
        env=variables,
    )


def _variable(text: str) -> tuple[str, str]:
    """The errors quote nothing, as what was typed may be a secret."""
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not (has_value or name in os.environ):
        raise SettingsError("--env takes NAME=VALUE, or the NAME of a variable that is set here")
    return name, value if has_value else os.environ[name]


def _plan(request: PodRequest, wanted: OfferFilter, offers: list[Offer], wait: bool) -> str:
    lines = [
        f"Pod:        {request.name}",
        f"Image:      {request.image}",
        *([f"Command:    {request.command}"] if request.command else []),
        *([f"Variables:  {', '.join(request.env)}"] if request.env else []),
        *([f"CUDA:       {wanted.min_cuda} or newer"] if wanted.min_cuda else []),
        f"Disk:       {request.disk_gb} GB",
        f"Price cap:  {shared.price(wanted.max_price)} for {plural(wanted.count, 'GPU')}",
        "",
    ]
    if offers:
        lines += ["Offers to try, in order:", *shared.offer_table(offers, wanted.count).split("\n")]
    else:
        lines.append("There is no offer to try now.")
    if wait:
        lines.append("The launch waits for any matching offer, and takes it without asking again.")
    return "\n".join(map(printable, lines))


def _confirmed(plan: str, wanted: OfferFilter) -> bool:
    output.say(f"{plan}\n\nBilling goes on until the pod is terminated, even after keep-gpu ends.")
    return shared.confirmed(f"Launch one pod at up to {shared.price(wanted.max_price)}?")


def _summary(pod: Pod) -> str:
    lines = [
        f"Pod:        {pod.id} ({pod.name})",
        f"GPU:        {shared.gpus(pod)} in the {pod.cloud or output.UNKNOWN} cloud",
        f"Price:      {shared.price(pod.price_per_hour)}, until it is terminated",
        f"Connect:    {pod.ssh_command or 'no SSH address yet; see `keep-gpu runpod pods --json`'}",
        f"Terminate:  {pod.how_to_end}",
    ]
    return "\n".join(map(printable, lines))
