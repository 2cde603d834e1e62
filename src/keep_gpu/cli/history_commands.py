"""`history` and `logs`"""

import gc
import itertools
import json
import re
import shutil
import socket
import sys
import time
from collections import defaultdict
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.flags import Json, Names, complete_past_name
from keep_gpu.cli.table import Cell, Cells, Column, Style, render, screen_width
from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import directory
from keep_gpu.options import checked, whole_number
from keep_gpu.storage import history, outcomes
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.system.console import complain
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes, format_duration, parse_duration, parse_time

_COLUMNS = [
    Column("NAME", least=18),
    Column("HOST", least=8),
    Column("KIND", importance=2),
    Column("QUEUED", importance=3),
    Column("RAN", right=True),
    Column("PEAK", importance=4, right=True),
    Column("OUTCOME", least=33),
    Column("COMMAND", least=14),
]
_STYLES = {
    "completed": Style.GREEN,
    history.RUNNING: Style.CYAN,
    **dict.fromkeys(["oom", "failed", "timeout", "not_obtained", history.LOST], Style.RED),
}
_OTHER_COLUMNS_WIDTH = 60
_SPARE_LINES = 5  # of a screen: the command, the header, the last two lines and the next prompt


def history_command(
    names: Names = None,
    failed: Annotated[
        bool,
        typer.Option("--failed", help="Only jobs that failed, ran out of memory or timed out."),
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only this far back, such as 2d or 12h.")
    ] = None,
    last: Annotated[
        str | None,
        typer.Option(
            "-n", metavar="N", help="Only the latest N. Default on a terminal: a screenful."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List your own holds and jobs, newest first, with how each went."""
    seconds = None if since is None else checked("--since", parse_duration, since)
    most = None if last is None else checked("-n", whole_number(1), last)
    gc.disable()  # it would search thousands of records for cycles, again and again
    if most is None and sys.stdout.isatty() and not as_json:
        most = max(1, shutil.get_terminal_size().lines - _SPARE_LINES)
    found = history.records(names or (), seconds)
    found = filter(outcomes.has_failed, found) if failed else found
    records = list(itertools.islice(found, most))
    if as_json:  # on one line, since indenting thousands of records takes a second
        output.show(json.dumps({"history": records}, default=vars))
    elif records:
        output.show(_table(records))
        if len(jobs := [record for record in records if record.kind == "job"]) > 1:
            output.say(f"Of these jobs: {outcomes.tally_of(jobs)}.")
        if next(found, None):
            output.say(f"There are more; -n {10 * len(records)} shows older ones.")
    elif names or since or failed:
        output.say("There is nothing in your history that matches.")
    else:
        output.say("Your history is empty.")


def detail(record: HistoryRecord) -> str:
    """One job's record, in full."""
    facts = {
        "outcome": _outcome(record),
        "host": record.host != socket.gethostname() and record.host,
        "exit code": None if record.exit_code is None else str(record.exit_code),
        "error": record.outcome != "failed" and record.error,
        "on hold": record.hold,
        "queued": record.queued_at,
        "ran": record.started_at and f"{_runtime(record)}, from {record.started_at}",
        "peak": record.started_at and _peak(record),
        "command": record.command,
        "changed": ", ".join(record.changed_files),
        "folder": record.folder,
        "note": record.note,
        "log": record.log,
    }
    columns = [Column("job"), Column(record.name, least=20, wraps=True)]
    return render(columns, [[label, fact] for label, fact in facts.items() if fact])


def _peak(record: HistoryRecord) -> str:
    peaks = [gpu.peak_bytes for gpu in record.gpus.values() if gpu.peak_bytes is not None]
    return format_bytes(max(peaks)) if peaks else "-"


def _table(records: list[HistoryRecord]) -> str:
    commands = [record.command or "" for record in records]
    if max(map(len, commands)) > screen_width() - _OTHER_COLUMNS_WIDTH:
        commands = _differences(commands)
    rows = [_row(*each) for each in zip(records, commands, strict=True)]
    if {record.host for record in records} != {socket.gethostname()}:
        return render(_COLUMNS, rows)
    return render([_COLUMNS[0], *_COLUMNS[2:]], [[row[0], *row[2:]] for row in rows])


def _differences(commands: list[str]) -> list[str]:
    """Of commands that look like trials of one sweep, the arguments that tell them apart."""
    shapes = defaultdict(set)
    for words in (tuple(command.split()) for command in commands if command):
        shapes[words[0], len(words)].add(words)
    brief = {}
    for trials in shapes.values():
        columns = list(zip(*trials, strict=True))
        varying = [at for at, each in enumerate(columns) if len({*each}) > 1]
        for words in trials:
            brief[words] = " ".join(_own_part(words[at], columns[at]) for at in varying)
    return [brief.get(tuple(command.split())) or command for command in commands]


def _own_part(word: str, alike: tuple[str, ...]) -> str:
    """Of a path or an `--option=value`, without the folders or the option that all have."""
    starts = [found.end() for found in re.finditer("[/=]", word)]
    shared = [at for at in starts if all(each.startswith(word[:at]) for each in alike)]
    return word[max(shared, default=0) :]


def _row(record: HistoryRecord, command: str) -> Cells:
    queued = time.strftime("%m-%d %H:%M", time.localtime(parse_time(record.queued_at)))
    kind = f"simulated {record.kind}" if record.simulated else record.kind
    outcome = Cell(_outcome(record), _STYLES.get(record.outcome, Style.PLAIN))
    return [
        record.name,
        record.host.partition(".")[0],
        kind,
        queued,
        _runtime(record),
        _peak(record),
        outcome,
        command,
    ]


def _runtime(record: HistoryRecord) -> str:
    if not record.started_at:
        return "-"
    if record.report:
        return format_duration(record.report.runtime_seconds)
    if record.is_over and not record.ended_at:
        return output.UNKNOWN
    end = parse_time(record.ended_at) if record.ended_at else time.time()
    return format_duration(end - parse_time(record.started_at))


def _outcome(record: HistoryRecord) -> str:
    if not record.is_over and record.host != socket.gethostname():
        return f"{record.outcome}, or lost"
    return outcomes.as_label(record)


def clean_command(
    older_than: Annotated[
        str, typer.Option(metavar="TIME", help="Those that ended this long ago, such as 90d.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    as_json: Json = False,
) -> None:
    """Remove old records and their logs from your history. Nothing else ever does."""
    try:
        old = history.clean(checked("--older-than", parse_duration, older_than), dry_run)
    except OSError as error:
        raise KeepGPUError(f"cannot remove {error.filename}: {error.strerror}") from None
    if as_json:
        output.show(json.dumps({"removed": old}, default=vars))
    elif old and dry_run:
        output.show(_table(old))
    done = "It would remove" if dry_run else "Removed"
    output.say(f"{done} {plural(len(old), 'record')}" + (", logs included." if old else "."))


def logs_command(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...",
            help="Holds and detached jobs, also past ones, or patterns such as 'lr*'.",
            autocompletion=complete_past_name,
        ),
    ],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until each has ended.")
    ] = False,
    lines: Annotated[
        str | None, typer.Option("--lines", "-n", metavar="N", help="Only the last N lines.")
    ] = None,
) -> None:
    """Print the log of a hold, or the output of a detached job. Several come one after another."""
    count = None if lines is None else checked("-n", whole_number(0), lines)
    (everybody, missing), code = directory.find_each(names, past=True), 0
    if missing:
        raise missing[0]
    for place, each in enumerate(everybody):
        if len(everybody) > 1:
            output.show(("\n" if place else "") + f"==> {each.name} <==")
        if each.other_host:
            output.say(f"{each.name} is on {each.other_host}.")
        try:
            for chunk in each.log(follow, count):
                output.show_bytes(chunk)
        except KeepGPUError as error:  # one without a log does not hide the others
            complain(error)
            code = code or error.exit_code
    raise SystemExit(code)
