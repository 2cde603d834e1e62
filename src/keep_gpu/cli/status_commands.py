"""`status` and `list-gpus`"""

import json
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Annotated

import typer

from keep_gpu.cli import output, screens, table
from keep_gpu.cli.flags import (
    Hosts,
    JobId,
    Json,
    Simulate,
    complete_name,
    name_or_job_id,
    simulated_count,
)
from keep_gpu.cli.table import Column
from keep_gpu.errors import SettingsError, UnavailableError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import HOLD_VARIABLE, Backend
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.masks import ENDED_VARIABLE, drop_masks
from keep_gpu.ledger import locations
from keep_gpu.machine import snapshot
from keep_gpu.machine.listing import end_of
from keep_gpu.status import UNRESPONSIVE, HoldStatus, Phase
from keep_gpu.system import spawn
from keep_gpu.system.text import plural
from keep_gpu.system.threads import in_thread

_WATCH_SECONDS = 1
_NOTHING = "No holds on this machine."

_GPU_COLUMNS = [
    Column("GPU"),
    Column("STATE"),
    Column("HELD", right=True),
    Column("ENGINE", importance=1),
    Column("WHY", least=24, wraps=True),
]


def status_command(
    name: Annotated[
        str | None,
        typer.Argument(
            help="Show this one in detail: NAME or USER/NAME.", autocompletion=complete_name
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it live until Ctrl-C.")
    ] = False,
    hosts: Hosts = None,
    as_json: Json = False,
    simulate: Simulate = None,
    job_id: JobId = None,
) -> None:
    """Show who has which GPU, and who is waiting."""
    name, pretend_gpus = name_or_job_id(name, job_id), simulated_count(simulate)
    if as_json and watch:
        raise SettingsError("--json prints one object, so it does not go with --watch")
    if hosts is not None:
        from keep_gpu.cli import ssh_commands

        if name or pretend_gpus:
            raise SettingsError("--hosts shows whole machines, so it takes no name or --simulate")
        if watch:
            with ssh_commands.watched(hosts) as of_all:
                _watch(of_all)
        else:
            ssh_commands.status(hosts, as_json)
        return
    if as_json:
        machine = snapshot.take()
        listed = (machine.named(name) if name else machine).holds
        output.show(json.dumps({"holds": listed}, indent=2, default=vars))
        return
    backend, numbers = (None, {}) if name else _whole_machine(pretend_gpus)
    with closing(snapshot.Sampler(backend)) as sampler:

        def screen() -> str:
            if name:
                return "\n\n".join(map(_detail, sampler.take().named(name).holds))
            machine = replace(sampler.take(), asleep=locations.recorded_asleep(bool(pretend_gpus)))
            return screens.screen(machine, numbers)

        if watch:
            _watch(screen)
        elif name and (record := _record_if_ended(name)):
            output.show(record)
        elif text := screen():
            output.show(text)
        else:
            output.say(_NOTHING)


def _record_if_ended(name: str) -> str | None:
    from keep_gpu.cli.history_commands import detail
    from keep_gpu.machine import directory

    hold = directory.find(name, past=True)  # a job on another machine has only its record
    record = None if hold.socket or hold.seen.phase else hold.record()
    return detail(record) if record and record.kind == "job" else None


def _whole_machine(pretend_gpus: int | None) -> tuple[Backend | None, dict[str, str]]:
    """In a hold's shell, this looks past the mask, and says what programs call the GPUs."""
    if pretend_gpus or not {HOLD_VARIABLE, ENDED_VARIABLE} & os.environ.keys():
        return _backend(pretend_gpus), {}
    masks = drop_masks()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as a hold's mask counts
    visible = in_thread(lambda: spawn.call(detect.visible_uuids, masks))  # on ROCm, both are slow
    backend = _backend(None)
    numbers = {gpu.uuid: gpu.index for gpu in backend.gpus()} if backend else {}
    return backend, {
        uuid: f"{numbers[uuid]} cuda:{index}"
        for index, uuid in enumerate(visible.result())
        if uuid in numbers
    }


def _backend(pretend_gpus: int | None) -> Backend | None:
    with suppress(UnavailableError):  # there may still be pretend holds, or some behind the mask
        return detect.find_backend(pretend_gpus)
    return None


def _watch(screen: Callable[[], str]) -> None:
    with suppress(KeyboardInterrupt), output.live() as show:
        show(screen() or _NOTHING)
        try:
            while True:
                time.sleep(_WATCH_SECONDS)
                show(screen() or _NOTHING)
        except SettingsError:  # the name that it has been showing is gone
            show("It has ended.")


def _state(hold: HoldStatus) -> str:
    if hold.phase is Phase.DRAINING:
        return hold.draining_words
    if hold.is_of_other_version:
        return str(hold.reason)
    word = "running" if hold.for_job and hold.is_lent else hold.phase or UNRESPONSIVE
    return f"{word}: {hold.reason}" if hold.reason else word


def _detail(hold: HoldStatus) -> str:
    end = end_of(hold) if hold.has_gpus or hold.due_stop else None
    facts = {
        "user": f"{hold.user or output.UNKNOWN}, pid {hold.pid or output.UNKNOWN}",
        "state": _state(hold),
        "place": hold.queue_position and str(hold.queue_position),
        "on hold": hold.borrows_from,
        "started": hold.started_at and f"{screens.time_since(hold.started_at)} ago",
        "held for": hold.held_since and screens.time_since(hold.held_since),
        "wants": hold.asked and hold.asked.words(),
        "left": end and screens.time_left(*end) + (f", until {end[0]}" if end[0] else ""),
        "stop": hold.due_stop,
        "waiting": not hold.is_ending and hold.waiting_jobs and plural(hold.waiting_jobs, "job"),
        "ends": hold.ends_when_done and "once its jobs are done",
        "command": hold.command,
        "note": hold.note,
        "version": hold.version,
    }
    columns = [Column("job" if hold.for_job else "hold"), Column(hold.label, least=20, wraps=True)]
    text = table.render(columns, [[label, fact] for label, fact in facts.items() if fact])
    rows: list[table.Cells] = [
        [
            screens.gpu_number(gpu, hold.simulated),
            screens.gpu_state(hold, gpu),
            output.size(gpu.held_bytes) if gpu.held_bytes != 0 else "-",
            gpu.engine or "-",
            gpu.reason or "",
        ]
        for gpu in hold.gpus
    ]
    return f"{text}\n\n{table.render(_GPU_COLUMNS, rows)}" if rows else text


def list_gpus_command(as_json: Json = False, simulate: Simulate = None) -> None:
    """List the GPUs, their processes, and which are free."""
    gpus = snapshot.take(find_backend(simulated_count(simulate))).gpus
    if as_json:
        output.print_json({"gpus": [asdict(gpu) for gpu in gpus]})
    else:
        output.show(screens.gpu_table(gpus))
