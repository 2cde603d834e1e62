"""`keep-gpu runpod watch`"""

import contextlib
import json
import shutil
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.runpod import shared
from keep_gpu.errors import NotObtainedError
from keep_gpu.parsers import checked
from keep_gpu.remote.runpod.offers import Offer, changes
from keep_gpu.remote.runpod.stock import Stock, Survey
from keep_gpu.system.notify import Notifier
from keep_gpu.units import format_duration, parse_seconds

_NOTHING = "no matching GPU is in stock"


def watch(
    gpu_type: shared.GPUTypes = None,
    min_vram: shared.MinVram = None,
    min_cuda: shared.MinCuda = None,
    max_price: Annotated[str | None, shared.MAX_PRICE] = None,
    cloud: shared.Cloud = "any",
    count: shared.Count = "1",
    interval: shared.Interval = "30",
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
    env_file: shared.EnvFile = None,
) -> None:
    """List the GPUs in stock, cheapest first, until Ctrl-C."""
    wanted = shared.parse_wanted(gpu_type, min_vram, min_cuda, max_price, cloud, count)
    seconds = checked("--interval", parse_seconds, interval)
    stock = Stock(shared.connect(env_file), wanted)
    surveys = _announced([stock.look()] if once else stock.watch(seconds), Notifier(notify))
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


def _announced(surveys: Iterable[Survey], notifier: Notifier) -> Iterator[Survey]:
    """Pass the surveys on, and announce the offers that the survey before did not have."""
    before: list[Offer] = []
    for survey in surveys:
        if new := [offer for what, offer in changes(before, survey.offers) if what == "available"]:
            message = f"RunPod has {', '.join(map(str, new))}"
            notifier.send("available", shared.offers_json(new) | {"message": message})
        before = survey.offers
        yield survey


def _print_once(offers: list[Offer], count: int, as_json: bool) -> None:
    if as_json:
        output.print_json(shared.offers_json(offers))
    elif offers:
        output.show(shared.offer_table(offers, count))
    if not offers:
        raise NotObtainedError(_NOTHING)


def _print_changes(surveys: Iterable[Survey], as_json: bool) -> None:
    before: list[Offer] | None = None
    for survey in surveys:
        if survey.offers == before or (before is None and survey.silent and not survey.offers):
            continue  # nothing new, or nothing known yet
        if as_json:
            output.show(json.dumps(shared.offers_json(survey.offers)))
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
    lines = [shared.offer_table(survey.offers[:room], count)]
    if len(survey.offers) > room:
        lines.append(f"and {len(survey.offers) - room} more")
    if survey.silent:
        lines.append(f"no answer for the {' or '.join(survey.silent)} cloud: this may be outdated")
    elif not survey.offers:
        lines.append(_NOTHING)
    clock = time.strftime("%H:%M:%S")
    return "\n".join([*lines, "", f"{clock}, every {format_duration(interval)}; Ctrl-C stops"])
