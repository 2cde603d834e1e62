"""History records, ledgers and limits files of the second release open whole."""

import csv
import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Snapshot
from tests.release.names import FIGURES, USAGE, missing
from tests.support import BOB, GIB, until
from tests.web.history import devices, gpu, record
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
        return {each["name"]: each for each in listed}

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
    outcomes = [(name, each["outcome"]) for name, each in now.items()]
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
@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("by", LEDGER)
def test_a_ledger_is_read(box, by, migrated):
    path = restore_ledger(box)
    if migrated:
        with closing(sqlite3.connect(path)) as reader:  # who must not keep it from that
            reader.execute("BEGIN").execute("SELECT * FROM tallies")
            Ledger(path, devices(2)).close()
    content = path.read_bytes()
    report = box.run("usage", "--ledger", path, "--by", by, "--json").json
    assert path.read_bytes() == content
    assert not missing(USAGE, report)
    assert (report["since"], report["observed_seconds"]) == ("2026-01-01T00:00:00Z", 9105)
    columns, rows = LEDGER[by]
    columns = f"{columns} {FIGURES}".split()
    assert [[row[name] for name in columns] for row in report["usage"]] == rows
    added = {(row["asleep_seconds"], row["waited_on_hold_seconds"]) for row in report["usage"]}
    assert added == {(None, None)}
    total = report["total"]
    assert (total["capacity_seconds"], total["idle_share"]) == (18165, round(9060 / 18165, 4))
    unknown = "asleep_share all_taken_seconds waits median_wait_seconds longest_wait_seconds"
    assert {total[name] for name in unknown.split()} == {None}


@pytest.mark.box(gpus=0)
def test_a_ledger_is_read_by_one_who_may_not_migrate_it(two_users, box):
    path = restore_ledger(box)
    path.parent.chmod(0o755)
    path.chmod(0o644)
    shown = box.run("usage", "--ledger", path, "--by", "day", user=BOB).out
    assert "asleep unknown" in shown


@pytest.mark.box(gpus=0)
def test_a_migrated_ledger_shares_out_only_what_it_knows_and_is_safe_from_its_release(
    box, installed
):
    path, start = restore_ledger(box), (LEDGERS_LAST_DAY + 1) * DAY
    sleeper = Snapshot((gpu(0, (), {"bob": 0}), gpu(1)), (), {("GPU-0", "bob"): "since"})
    with closing(Ledger(path, devices(2))) as ledger:
        record(ledger, sleeper, start, 30)
    shown = box.run("usage", "--ledger", path).out
    assert "50% asleep" in shown
    assert "leave out 5.0 h that an older keep-gpu recorded" in shown
    content = path.read_bytes()
    for command in (["usage"], ["serve", "--simulate", "1", "--port", "0"]):
        assert "upgrade it" in box.run(*command, "--ledger", path, env=installed, expect=2).err
    assert path.read_bytes() == content


def test_a_ledger_is_carried_on(box):
    """By the command that an installed unit runs."""
    yesterday = int(time.time()) // DAY - 1  # the timeline reaches back only a week
    path = restore_ledger(box, days_later=yesterday - LEDGERS_LAST_DAY)
    flags = ["--host", "127.0.0.1", "--allow-host", "gpu1", "--read-only"]
    served = Served(box, "--ledger", path, *flags)
    track = served.get("/api/timeline?span=week").json["gpus"]["GPU-0"]
    assert [sum(track[f"{each}_seconds"]) for each in ("used", "idle", "free")] == [60, 1800, 45]
    assert set(track["asleep_seconds"]) == {None}
    assert served.get("/api/timeline?since=3d&until=today").json["slice_seconds"] == 3600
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
