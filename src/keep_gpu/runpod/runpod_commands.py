"""`keep-gpu runpod`: when the box is full, rent a GPU."""

import contextlib
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keep_gpu.cli import output, table
from keep_gpu.cli.flags import Json
from keep_gpu.cli.table import Column
from keep_gpu.errors import KeepGPUError, NotObtainedError, SettingsError, UnavailableError
from keep_gpu.options import checked, one_of, parse_name, whole_number
from keep_gpu.runpod.offers import (
    CLOUDS,
    Offer,
    OfferFilter,
    changes,
    format_price,
    parse_cuda_version,
    parse_price,
)
from keep_gpu.runpod.payloads import Pod, PodRequest, RefusedError, total_price, unique_name
from keep_gpu.runpod.renting import Launch, Stock, Survey, accounted_for
from keep_gpu.system import notify
from keep_gpu.system.notify import Listener
from keep_gpu.system.text import plural, printable
from keep_gpu.units import format_duration, parse_bytes, parse_seconds

if TYPE_CHECKING:
    from keep_gpu.runpod.rest import Client


_GPUTypes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="'RTX 4090', or a family like a100. Repeat it for more."),
]
_MinVram = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Least memory of each GPU, like 16GiB.")
]
_MinCuda = Annotated[
    str | None,
    typer.Option(metavar="VERSION", help="Least CUDA version that the driver supports, like 12.8."),
]
_MAX_PRICE = typer.Option(metavar="USD", help="Most dollars an hour, for all the GPUs together.")
_Cloud = Annotated[str, typer.Option(metavar="secure|community|any", help="Where to look.")]
_Count = Annotated[str, typer.Option(metavar="N", help="GPUs in one pod.")]
_Interval = Annotated[str, typer.Option(metavar="SECONDS", help="Time between looks at the stock.")]
_EnvFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Read RUNPOD_API_KEY from this dotenv file.")
]
_Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def _parse_wanted(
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


def _connect(env_file: str | None) -> "Client":
    try:
        from keep_gpu.runpod.rest import Account, Client
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"the runpod commands need {error.name}, which is not installed; "
            'in a checkout of keep-gpu, run: pip install ".[runpod]"'
        ) from None
    account = Account.load(None if env_file is None else Path(env_file))
    account.redact_log(notify.log)  # it quotes a failed command, which inherited the key
    return Client(account)


def _require_terminal(action: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise SettingsError(f"there is no terminal to confirm on; add --yes to {action} unasked")


def _confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except KeyboardInterrupt:
        output.say("")
        raise
    return answer.strip().lower() in ("y", "yes")


def _price(dollars: float | None) -> str:
    return output.UNKNOWN if dollars is None else format_price(dollars)


def _offer_table(offers: Sequence[Offer], count: int) -> str:
    titles = ["MEMORY", "STOCK", "CLOUD", "PRICE" if count == 1 else f"PRICE OF {count}"]
    rows = [
        [
            offer.gpu_type.name,
            output.size(offer.vram_bytes),
            offer.availability,
            offer.cloud,
            _price(offer.price_per_hour),
        ]
        for offer in offers
    ]
    return table.render([Column("GPU", least=18), *map(Column, titles)], rows)


def _offers_json(offers: Sequence[Offer]) -> dict[str, object]:
    return {"offers": [offer.as_json() for offer in offers]}


def _gpus(pod: Pod) -> str:
    return f"{pod.gpu_count} x {pod.gpu_type}" if pod.gpu_type else "no GPU"


_NOTHING = "no matching GPU is in stock"


def watch(
    gpu_type: _GPUTypes = None,
    min_vram: _MinVram = None,
    min_cuda: _MinCuda = None,
    max_price: Annotated[str | None, _MAX_PRICE] = None,
    cloud: _Cloud = "any",
    count: _Count = "1",
    interval: _Interval = "30",
    once: Annotated[
        bool, typer.Option("--once", help="Look once; exit with 75 if nothing matches.")
    ] = False,
    notify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Shell command for new offers; gets JSON on stdin."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: one object, or a line for each change.")
    ] = False,
    env_file: _EnvFile = None,
) -> None:
    """List the GPUs in stock, cheapest first, until Ctrl-C."""
    wanted = _parse_wanted(gpu_type, min_vram, min_cuda, max_price, cloud, count)
    seconds = checked("--interval", parse_seconds, interval)
    stock = Stock(_connect(env_file), wanted)
    surveys = _announced([stock.look()] if once else stock.watch(seconds), Listener(notify or ""))
    if once:
        _print_once(next(surveys).offers, wanted.count, as_json)
        return
    with contextlib.suppress(KeyboardInterrupt):
        if output.on_terminal() and not as_json:
            with output.live() as show:
                for survey in surveys:
                    show(_screen(survey, wanted.count, seconds))
        else:
            _print_changes(surveys, as_json)


def _announced(surveys: Iterable[Survey], notifier: Listener) -> Iterator[Survey]:
    """Pass the surveys on, and announce the offers that the survey before did not have."""
    before: list[Offer] = []
    for survey in surveys:
        if new := [offer for what, offer in changes(before, survey.offers) if what == "available"]:
            message = f"RunPod has {', '.join(map(str, new))}"
            notifier.send("available", _offers_json(new) | {"message": message})
        before = survey.offers
        yield survey


def _print_once(offers: list[Offer], count: int, as_json: bool) -> None:
    if as_json:
        output.print_json(_offers_json(offers))
    elif offers:
        output.show(_offer_table(offers, count))
    if not offers:
        raise NotObtainedError(_NOTHING)


def _print_changes(surveys: Iterable[Survey], as_json: bool) -> None:
    before: list[Offer] | None = None
    for survey in surveys:
        if survey.offers == before or (before is None and survey.silent and not survey.offers):
            continue  # nothing new, or nothing known yet
        if as_json:
            output.show(json.dumps(_offers_json(survey.offers)))
        else:
            lines = [_line(what, offer) for what, offer in changes(before or [], survey.offers)]
            for line in lines or [_NOTHING]:
                output.show(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}")
        before = survey.offers


def _line(what: str, offer: Offer) -> str:
    if what == "gone":
        return f"gone: {offer}"
    return f"{what}: {offer}, {output.size(offer.vram_bytes)}, stock {offer.availability}"


def _screen(survey: Survey, count: int, interval: float) -> str:
    room = max(1, shutil.get_terminal_size().lines - 6)  # the last lines must stay in sight
    lines = [_offer_table(survey.offers[:room], count)]
    if len(survey.offers) > room:
        lines.append(f"and {len(survey.offers) - room} more")
    if survey.silent:
        lines.append(f"no answer for the {' or '.join(survey.silent)} cloud: this may be outdated")
    elif not survey.offers:
        lines.append(_NOTHING)
    clock = time.strftime("%H:%M:%S")
    return "\n".join([*lines, "", f"{clock}, every {format_duration(interval)}; Ctrl-C stops"])


def launch(
    max_price: Annotated[str, _MAX_PRICE],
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
    gpu_type: _GPUTypes = None,
    min_vram: _MinVram = None,
    min_cuda: _MinCuda = None,
    cloud: _Cloud = "any",
    count: _Count = "1",
    wait: Annotated[bool, typer.Option("--wait", help="Keep watching until one succeeds.")] = False,
    wait_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wait, but give up after this long.")
    ] = None,
    interval: _Interval = "30",
    notify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Shell command for when it runs; gets JSON on stdin."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and create nothing.")
    ] = False,
    yes: _Yes = False,
    as_json: Json = False,
    env_file: _EnvFile = None,
) -> None:
    """Rent one pod within a price cap. This spends money."""
    wanted = _parse_wanted(gpu_type, min_vram, min_cuda, max_price, cloud, count)
    request = _parse_request(name, image, disk, command, env or [])
    seconds = checked("--interval", parse_seconds, interval)
    wait_seconds = math.inf if wait else None
    if wait_timeout is not None:
        wait_seconds = checked("--wait-timeout", parse_seconds, wait_timeout)
    client = _connect(env_file)
    if not (yes or dry_run):
        _require_terminal("spend money")

    def plan(offers: list[Offer]) -> str:
        return client.account.redact(_plan(request, wanted, offers, wait_seconds is not None))

    def show_plan(offers: list[Offer]) -> None:
        if as_json:
            output.print_json(_offers_json(offers))
        else:
            output.show(plan(offers))

    attempt = Launch(client, request, wanted, interval=seconds, wait_seconds=wait_seconds)
    with accounted_for(attempt, tell=output.say):
        if dry_run:
            attempt.dry_run(show_plan)
            return
        pod = attempt.run(approve=lambda offers: yes or _plan_confirmed(plan(offers), wanted))
        message = f"pod {pod.id} is running, with {_gpus(pod)}"
        Listener(notify or "").send("launched", {"pod": pod.as_json(), "message": message})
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
        f"Price cap:  {_price(wanted.max_price)} for {plural(wanted.count, 'GPU')}",
        "",
    ]
    if offers:
        lines += ["Offers to try, in order:", *_offer_table(offers, wanted.count).split("\n")]
    else:
        lines.append("There is no offer to try now.")
    if wait:
        lines.append("The launch waits for any matching offer, and takes it without asking again.")
    return "\n".join(map(printable, lines))


def _plan_confirmed(plan: str, wanted: OfferFilter) -> bool:
    output.say(f"{plan}\n\nBilling goes on until the pod is terminated, even after keep-gpu ends.")
    return _confirmed(f"Launch one pod at up to {_price(wanted.max_price)}?")


def _summary(pod: Pod) -> str:
    lines = [
        f"Pod:        {pod.id} ({pod.name})",
        f"GPU:        {_gpus(pod)} in the {pod.cloud or output.UNKNOWN} cloud",
        f"Price:      {_price(pod.price_per_hour)}, until it is terminated",
        f"Connect:    {pod.ssh_command or 'no SSH address yet; see `keep-gpu runpod pods --json`'}",
        f"Terminate:  {pod.how_to_end}",
    ]
    return "\n".join(map(printable, lines))


_WHERE_TO_LOOK = "`keep-gpu runpod pods` lists the ids"
_POD_COLUMNS = [
    Column("ID", least=18),
    Column("NAME", least=14),
    Column("STATUS"),
    Column("GPU", least=14),
    Column("CLOUD", importance=1),
    Column("PRICE"),
]


def pods(as_json: Json = False, env_file: _EnvFile = None) -> None:
    """List the account's pods, and what they cost an hour."""
    client = _connect(env_file)
    found = client.persist(client.pods)
    total = total_price(found)
    if as_json:
        output.print_json({"pods": [pod.as_json() for pod in found], "price_per_hour": total})
    elif found:
        output.show(table.render(_POD_COLUMNS, [_row(pod) for pod in found]))
        output.show(f"{plural(len(found), 'pod')}, {_price(total)} in all")
    else:
        output.show("The account has no pods.")


def _row(pod: Pod) -> list[str]:
    cells = [pod.id, pod.name, pod.status, _gpus(pod), pod.cloud]
    return [*(cell or output.UNKNOWN for cell in cells), _price(pod.price_per_hour)]


def terminate(
    pod_id: Annotated[str, typer.Argument(metavar="ID", help="As `keep-gpu runpod pods` shows.")],
    yes: _Yes = False,
    env_file: _EnvFile = None,
) -> None:
    """End a pod and its billing, and delete its disk."""
    client = _connect(env_file)
    quoted = repr(client.account.redact(pod_id))  # the key may be pasted by mistake
    if not re.fullmatch(r"[\w-]+", pod_id, re.ASCII):
        raise SettingsError(f"{quoted} is not a pod's id; {_WHERE_TO_LOOK}")
    if not yes:
        _require_terminal("terminate")
    try:
        pod = client.persist(lambda: client.pod(pod_id))
        if not (yes or _confirmed(f"Terminate pod {pod} and delete its disk?")):
            raise KeepGPUError("not confirmed, so the pod was left as it is")
        client.terminate(pod_id)
    except RefusedError as error:
        if error.status == 404:
            raise KeepGPUError(f"the account has no pod {quoted}; {_WHERE_TO_LOOK}") from None
        raise
    output.show(f"Pod {pod_id} is terminated.")


runpod_command = typer.Typer(
    help="Watch RunPod for a GPU, and launch a pod safely.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for each in (watch, launch, pods, terminate):
    runpod_command.command()(each)
