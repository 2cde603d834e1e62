"""What `status` and `start` do with `--hosts`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from keep_gpu import config
from keep_gpu.cli import output, screens, table
from keep_gpu.cli.table import Cell, Column, Style
from keep_gpu.errors import CancelledError, KeepGPUError, UnavailableError
from keep_gpu.machine.listing import ListedGPU, end_of
from keep_gpu.machine.registration import new_name
from keep_gpu.ssh import asking, hosts
from keep_gpu.ssh.asking import HostAnswer
from keep_gpu.ssh.race import Race
from keep_gpu.status import HoldStatus
from keep_gpu.system import signals
from keep_gpu.system.console import complain
from keep_gpu.system.text import plural, printable
from keep_gpu.units import GIB

_COLUMNS = [
    Column("HOST", least=12),
    Column("GPUS", least=16),
    Column("FREE", right=True),
    Column("QUEUE", right=True),
    Column("YOURS", least=14),
    Column("TAKEN BY", least=20, wraps=True),
]
_PROBLEM_COLUMNS = [Column("HOST", least=12), Column("PROBLEM", least=20, wraps=True)]


def status(named: str, as_json: bool) -> None:
    answers = asking.ask_all(hosts.named(named), asking.STATUS)
    if as_json:
        output.print_json({"hosts": [_record(each) for each in answers]})
    else:
        output.show(screen(answers))
    if all(each.error for each in answers):
        raise SystemExit(UnavailableError.exit_code)


@contextmanager
def watched(named: str) -> Iterator[Callable[[], str]]:
    with asking.watching(hosts.named(named)) as latest:
        yield lambda: screen(list(latest.values()))


def _record(answer: HostAnswer) -> dict[str, object]:
    seen = {"gpus": None, "holds": None} if answer.error else asdict(answer.machine)
    return {"host": answer.host.name, "error": answer.error, **seen}


def screen(answers: Sequence[HostAnswer]) -> str:
    rows = [_row(each, each.hello.uid) for each in answers if each.hello]
    problems: list[table.Cells] = [
        [each.host.name, Cell(each.error, Style.RED)] for each in answers if each.error
    ]
    tables = [(_COLUMNS, rows), (_PROBLEM_COLUMNS, problems)]
    return "\n\n".join(table.render(columns, rows) for columns, rows in tables if rows)


def _row(answer: HostAnswer, uid: int) -> table.Cells:
    machine = answer.machine
    free = sum(gpu.free for gpu in machine.gpus)
    waiting = [hold for hold in machine.holds if hold.is_waiting and not hold.borrows_from]
    return [
        answer.host.name,
        _counted(map(_model, machine.gpus), "{count} x {name}"),
        Cell(str(free), Style.GREEN if free else Style.PLAIN),
        str(len(waiting) or "-"),
        _own([hold for hold in machine.holds if hold.uid == uid]),
        _counted((who for gpu in machine.gpus for who in _takers(gpu)), "{name} {count}"),
    ]


def _counted(names: Iterable[str], form: str) -> str:
    return ", ".join(form.format(name=name, count=n) for name, n in Counter(names).most_common())


def _model(gpu: ListedGPU) -> str:
    """Such as `H100 80G`, for an `NVIDIA H100 80GB HBM3`."""
    parts = gpu.name.removeprefix("NVIDIA ").split() or ["GPU"]
    name = next((word for word in parts if any(map(str.isdigit, word))), parts[0])
    return f"{name.partition('-')[0]} {math.ceil((gpu.total_bytes or 0) / GIB) or '?'}G"


def _takers(gpu: ListedGPU) -> list[str]:
    if gpu.word in ("free", "kept", "failed"):
        return [] if gpu.free else [f"({gpu.word})"]
    users = [claim.user for claim in gpu.claims] + [each.user for each in gpu.workers]
    return sorted({user or "(unknown)" for user in users or [None]})


def _own(holds: Sequence[HoldStatus]) -> str:
    def one(hold: HoldStatus) -> str:
        return f"{hold.name} {screens.time_left(*end_of(hold)) if hold.has_gpus else hold.phase}"

    jobs = sum(hold.for_job for hold in holds)
    parts = [one(hold) for hold in holds if not hold.for_job]
    return ", ".join(parts + [plural(jobs, "job")] * bool(jobs)) or "-"


def start(named: str, values: config.Values, as_json: bool) -> None:
    settings = config.settings_from(values)
    options = values | {"name": settings.name or new_name()}  # the same, wherever it lands
    race = Race(hosts.named(named), options, settings.wait_seconds, output.say)
    try:
        signals.interrupt()
        race.run()
        signals.defer()
    except signals.Interrupted as signal:
        if not race.won:
            left = race.doubt or "nothing is held"
            raise CancelledError(f"cancelled; {left}", signal.exit_code) from None
    won = race.won
    assert won
    output.say(printable(f"{won.host.name}: {won.summary}"))
    output.say(f"Open a shell in it with: {won.host.command('shell', str(options['name']))}")
    try:
        if as_json:
            output.print_json(asdict(won.hold) | {"host": won.host.name})
        else:
            output.show(won.host.name)
    except KeepGPUError as error:  # it has started all the same, and a failure would deny that
        complain(error)
