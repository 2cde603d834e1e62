"""History records, ledgers and limits files of the second release open whole."""

import csv
import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.release.names import FIGURES, USAGE, missing
from tests.support import GIB, until
from tests.web.served import Served

DAY = 86400
LEDGERS_LAST_DAY = 1770681600 // DAY
OUT_OF_MEMORY = (
    "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB. GPU 0 has a "
    "total capacity of 80.00 GiB of which 2.00 GiB is free.' >&2; exit 3"
)
# The names of each row of ledger.sql, and its FIGURES, as the second release reports them.
LEDGER = {
    "user": (
        "user",
        [
            ["bob", 7260, 7260, 1800, 900, 0, 1356000, 0],
            ["alice", 9060, 1800, 7260, 5808, 0, 3810000, 0],
            ["dave", 45, None, None, None, 0, None, 45],
            ["carol", 0, 0, 0, 0, 7260, 0, 0],
        ],
    ),
    "gpu": (
        "gpu uuid",
        [
            [1, "GPU-1", 7305, 7260, 1800, 900, 0, 1356000, 45],
            [0, "GPU-0", 9060, 1800, 7260, 5808, 7260, 3814500, 0],
        ],
    ),
    "hold": (
        "hold user",
        [
            ["nb", "bob", 7260, 7260, 0, 0, 0, 726000, 0],
            ["exp", "alice", 9060, 1800, 7260, 5808, 0, 3810000, 0],
            ["odd", "dave", 45, None, None, None, 0, None, 45],
            [None, "bob", 0, 0, 1800, 900, 0, 630000, 0],
            ["next", "carol", 0, 0, 0, 0, 7260, 0, 0],
        ],
    ),
}


def as_far_as(then, now):
    """`now`, without the keys that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], now[key]) for key in then if key in now}
    return now


def restore_ledger(box, days_later=0):
    """Put ledger.sql where a user's own ledger is kept."""
    (path := box.folder / "keep-gpu" / "ledger.db").parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as ledger:
        ledger.executescript(Path(__file__).with_name("ledger.sql").read_text())
        with ledger:
            shift = (
                "UPDATE tallies SET bucket = bucket + :by, first = first + :by, last = last + :by"
            )
            ledger.execute(shift, {"by": days_later * DAY})
    return path


def test_history_records_and_logs(box, installed):
    def history(env=None):
        listed = box.run("history", "--json", env=env).json["history"]
        return {record["name"]: record for record in listed}

    box.run("start", "--gpus", "1", "--name", "exp", "--note", "naïve", env=installed)
    submit = ["run", "--hold", "exp", "--detach", "--name", "oom", "sh", "-c", OUT_OF_MEMORY]
    box.run(*submit, env=installed)
    box.run("wait", "oom", env=installed, expect=3)
    box.run("stop", "exp", "--reason", "enough", env=installed)
    killed = box.start("--name", "killed", "--gpus", "0", env=installed)
    until(lambda: list(box.folder.glob("keep-gpu/history/*-killed.json")))
    assert killed.send(signal.SIGKILL).code == -signal.SIGKILL

    then = history(installed)
    box.run("run", "--gpus", "1", "--name", "new", "true")  # its end prunes the history
    now = history()
    assert as_far_as(then, now) == then
    outcomes = [(name, record["outcome"]) for name, record in now.items()]
    assert outcomes == [
        ("new", "completed"),
        ("killed", "lost"),
        ("oom", "oom"),
        ("exp", "stopped"),
    ]
    assert (now["exp"]["note"], "enough" in now["exp"]["reason"]) == ("naïve", True)
    assert now["oom"]["report"]["gpus"]["1"]["shortfall_bytes"] == 4 * GIB
    box.run("wait", "exp", "oom", expect=3)
    assert "Tried to allocate" in box.run("logs", "oom").out
    assert "enough" in box.run("logs", "exp").out


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("by", LEDGER)
def test_a_ledger_is_read(box, by):
    report = box.run("usage", "--ledger", restore_ledger(box), "--by", by, "--json").json
    assert not missing(USAGE, report)
    assert (report["since"], report["observed_seconds"]) == ("2026-01-01T00:00:00Z", 9105)
    columns, rows = LEDGER[by]
    columns = f"{columns} {FIGURES}".split()
    assert [[row[name] for name in columns] for row in report["usage"]] == rows


def test_a_ledger_is_carried_on(box):
    """By the command that an installed unit runs."""
    yesterday = int(time.time()) // DAY - 1  # the timeline reaches back only a week
    path = restore_ledger(box, days_later=yesterday - LEDGERS_LAST_DAY)
    flags = ["--host", "127.0.0.1", "--allow-host", "gpu1", "--read-only"]
    served = Served(box, "--ledger", path, *flags)
    track = served.get("/api/timeline?span=week").json["gpus"]["GPU-0"]
    assert [sum(track[f"{each}_seconds"]) for each in ("used", "idle", "free")] == [60, 1800, 45]
    before = served.get("/health").json["taken_at"]
    served.sees(lambda now: now["taken_at"] > before)
    served.stop()

    table = box.run("usage", "--ledger", path, "--by", "gpu", "--csv").out.splitlines()
    rows = {row["uuid"]: row for row in csv.DictReader(table)}
    assert box.gpu(0)["uuid"] in rows
    for _, uuid, *figures in LEDGER["gpu"][1]:
        cells = [rows[uuid][name] for name in FIGURES.split()]
        assert [float(cell) if cell else None for cell in cells] == figures


def test_a_limits_file(box):
    text = Path(__file__).with_name("limits.toml").read_text()
    (box.folder / "limits.toml").write_text(text.replace("4242", str(os.getuid())))
    env = {"KEEP_GPU_LIMITS": str(box.folder / "limits.toml")}
    for too_much in (["--for", "13h"], ["--count", "2"], ["--idle-timeout", "2h"]):
        box.run("start", *too_much, env=env, expect=77)
    hold = box.hold("--for", "12h", "--idle-timeout", "1h", env=env)
    assert len(hold.status["gpus"]) == 1
