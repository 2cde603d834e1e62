"""What a release has stored opens whole. `restore.py` describes the files."""

import csv
import json
import os
import shlex
import socket
import sqlite3
import time
from contextlib import closing

import pytest

from tests.release.names import FIGURES, USAGE, missing
from tests.release.restore import (
    DAY,
    STORED,
    restore_config,
    restore_ledger,
    restore_state,
    stored_json,
)
from tests.support import BOB, GIB, KEEP_GPU, until
from tests.web.served import Served

RELEASES = ["a2f9983", "102a3d6", "51f8d42"]
LEDGERS_LAST_DAY = 1770681600 // DAY
OUT_OF_MEMORY = (
    "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB. GPU 0 has a "
    "total capacity of 80.00 GiB of which 2.00 GiB is free.' >&2; exit 3"
)
# The names of each row of 102a3d6's ledger, and its FIGURES, as that release reported them.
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
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(as_far_as, then, now))
    return now


def command_of_unit(box, name):
    unit = (box.folder / ".config/systemd/user" / name).read_text()
    argv = shlex.split(unit.partition("ExecStart=")[2].partition("\n")[0])
    assert argv[:3] == KEEP_GPU
    return argv[3:]


def start_as_systemd_would(box, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(box.folder / "systemd"))
        systemd.settimeout(60)
        service = box.start(*arguments, env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000000"})
        awaited = {b"READY=1", b"WATCHDOG=1"}  # the unit has Type=notify and WatchdogSec=
        while awaited:
            awaited -= set(systemd.recv(4096).split())
    return service


def put_on_path(box, name, script):
    """An environment in which this is the only program."""
    (program := box.folder / "bin" / name).parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": str(program.parent)}


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("release", RELEASES)
def test_an_installed_hold_still_starts_and_can_be_uninstalled(box, release):
    """Its config has every key of its release."""
    restore_config(box, release)
    service = start_as_systemd_would(box, command_of_unit(box, "keep-gpu-nightly.service"))
    events = box.folder / "events"
    until(lambda: events.exists() and '"obtained"' in events.read_text())
    service.until(lambda status: status["expires_at"])
    hold = box.holds()["nightly"]
    assert (hold["note"], hold["simulated"]) == ('a "quoted" note', True)
    assert [(gpu["index"], gpu["held_bytes"]) for gpu in hold["gpus"]] == [(1, 2 * GIB)]
    box.run("stop", "nightly")
    assert service.code == 0  # or systemd would restart it

    assert len(list(box.folder.glob(".config/**/*nightly*"))) == 2
    env = put_on_path(box, "systemctl", "exit 0")
    box.run("service", "uninstall", "--user", "--name", "nightly", env=env)
    assert list(box.folder.glob(".config/**/*nightly*")) == []


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("release", RELEASES[1:])
def test_an_installed_page_still_starts_and_can_be_uninstalled(box, release):
    restore_config(box, release)
    arguments = command_of_unit(box, "keep-gpu-serve.service")
    arguments[arguments.index("8765")] = "0"  # this machine may have a `serve` of its own
    service = start_as_systemd_would(box, arguments).says("http://127.0.0.1:")
    assert service.send(15).code == 0
    assert (box.folder / "keep-gpu/ledger-simulated.db").exists()
    box.run(
        "service", "uninstall", "--user", "--serve", env=put_on_path(box, "systemctl", "exit 0")
    )
    assert list(box.folder.glob(".config/**/keep-gpu-serve.service")) == []


def test_a_config_file(box):
    restore_config(box, "51f8d42")
    hold = box.run("start", "--json").json
    assert (hold["note"], bool(hold["expires_at"])) == ("from the file", True)
    assert [(gpu["index"], gpu["held_bytes"]) for gpu in hold["gpus"]] == [(1, 20 * GIB)]
    assert box.run("start", "--json").json["phase"] == "queued"


@pytest.mark.box(gpus=0)
def test_a_hosts_file(box):
    """This `ssh` only notes its arguments, of which the last two are the host and the command."""
    restore_config(box, "51f8d42")
    env = put_on_path(box, "ssh", 'shift $(($# - 2)); echo "$2" > "asked-$1"; exit 255')
    listed = box.run("status", "--hosts", "all", "--json", env=env, expect=69).json["hosts"]
    programs = {
        "gpu2.example.org": "keep-gpu",
        "alice@gpu3.example.org": "~/venv/bin/keep-gpu",
        "gpu4.example.org": "my venv/bin/keep-gpu",
    }
    assert [each["host"] for each in listed] == list(programs)
    for host, program in programs.items():
        assert program in (box.folder / f"asked-{host}").read_text()


@pytest.mark.parametrize("release", RELEASES)
def test_a_report_of_the_same_job_still_says_the_same(box, release):
    then = stored_json(box, f"{release}/report.json")
    job = ["--gpus", "0", "--name", "train", "--report", "report.json"]
    box.run("run", *job, "sh", "-c", OUT_OF_MEMORY, expect=3)
    now = as_far_as(then, json.loads((box.folder / "report.json").read_text()))
    assert (now.keys(), now["gpus"]["0"].keys()) == (then.keys(), then["gpus"]["0"].keys())
    for key in ("version", "outcome", "exit_code"):
        assert now[key] == then[key]
    for key in ("uuid", "shortfall_bytes", "method"):
        assert now["gpus"]["0"][key] == then["gpus"]["0"][key]


@pytest.mark.parametrize("same_boot", [True, False], ids=["same boot", "earlier boot"])
@pytest.mark.parametrize("release", RELEASES[1:])
def test_history_records_and_logs(box, release, same_boot):
    restore_state(box, f"{release}/state", same_boot)
    then = stored_json(box, f"{release}/history.json")["history"]
    box.run("run", "--gpus", "1", "--name", "new", "true")  # its end prunes the history
    new, *now = box.run("history", "--json").json["history"]
    assert (new["name"], as_far_as(then, now)) == ("new", then)
    outcomes = [(each["name"], each["outcome"]) for each in now]
    assert outcomes == [("killed", "lost"), ("oom", "oom"), ("exp", "stopped"), ("train", "oom")]
    box.run("wait", "exp", "oom", expect=3)
    assert "Tried to allocate" in box.run("logs", "oom").out
    assert "enough" in box.run("logs", "exp").out


def test_a_failed_job_is_run_again_in_its_stored_folder_and_environment(box):
    restore_state(box, "51f8d42/state")
    box.run("rerun", "oom")
    record = box.run("wait", "oom", "--json", expect=3).json
    assert record["queued_at"] > stored_json(box, "51f8d42/history.json")["history"][0]["queued_at"]
    assert f"seed 7 in {box.folder}/project" in box.run("logs", "oom").out


@pytest.mark.box(gpus=0)
def test_a_record_without_a_folder_is_not_run_again(box):
    restore_state(box, "102a3d6/state")
    assert "no folder" in box.run("rerun", "oom", expect=2).err


@pytest.mark.parametrize("migrated", [False, True])
def test_a_ledger_of_schema_1_is_read(box, migrated):
    path = restore_ledger(box)
    if migrated:
        with closing(sqlite3.connect(path)) as reader:  # who must not keep `serve` from that
            reader.execute("BEGIN").execute("SELECT * FROM tallies")
            Served(box, "--ledger", path).stop()
    with closing(sqlite3.connect(path)) as reader:
        assert (reader.execute("PRAGMA user_version").fetchone()[0] > 1) == migrated
    content = path.read_bytes()
    for by, (columns, rows) in LEDGER.items():
        report = box.run("usage", "--ledger", path, "--until=2026-03-01", "--by", by, "--json").json
        assert not missing(USAGE, report)
        assert (report["since"], report["observed_seconds"]) == ("2026-01-01T00:00:00Z", 9105)
        columns = f"{columns} {FIGURES}".split()
        assert [[row[name] for name in columns] for row in report["usage"]] == rows
        added = {(row["asleep_seconds"], row["waited_on_hold_seconds"]) for row in report["usage"]}
        assert added == {(None, None)}
        total = report["total"]
        assert (total["capacity_seconds"], total["idle_share"]) == (18165, round(9060 / 18165, 4))
        unknown = "asleep_share all_taken_seconds waits median_wait_seconds longest_wait_seconds"
        assert {total[name] for name in unknown.split()} == {None}
    assert path.read_bytes() == content


@pytest.mark.parametrize("carried_on", [False, True])
def test_a_ledger_of_schema_2_is_read(box, carried_on):
    path = restore_ledger(box, "51f8d42/ledger.sql")
    if carried_on:
        Served(box, "--ledger", path).stop()
    period = ["--since", "2026-02-01", "--until", "2026-03-01"]
    for by, then in json.loads((STORED / "51f8d42/usage.json").read_text()).items():
        now = box.run("usage", "--ledger", path, *period, "--by", by, "--json", env={"TZ": "UTC"})
        assert as_far_as(then, now.json) == then


@pytest.mark.box(gpus=0)
def test_a_ledger_is_read_by_one_who_may_not_migrate_it(two_users, box):
    path = restore_ledger(box)
    path.parent.chmod(0o755)
    path.chmod(0o644)
    shown = box.run("usage", "--ledger", path, "--by", "day", user=BOB).out
    assert "asleep unknown" in shown


@pytest.mark.box(gpus=0)
def test_a_migrated_ledger_shares_out_only_what_it_knows(box):
    shown = box.run("usage", "--ledger", restore_ledger(box, "51f8d42/migrated-ledger.sql")).out
    assert "50% asleep" in shown
    assert "recorded 5.0 h of it. Asleep time leaves that out.\nSince the upgrade:" in shown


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


@pytest.mark.parametrize(("release", "job_seconds"), [("102a3d6", None), ("51f8d42", 3 * 3600)])
def test_a_limits_file(box, release, job_seconds):
    text = (STORED / release / "limits.toml").read_text()
    (box.folder / "limits.toml").write_text(text.replace("4242", str(os.getuid())))
    env = {"KEEP_GPU_LIMITS": str(box.folder / "limits.toml")}
    for too_much in (["--for", "13h"], ["--count", "2"], ["--idle-timeout", "2h"]):
        box.run("start", *too_much, env=env, expect=77)
    hold = box.hold("--for", "12h", "--idle-timeout", "1h", env=env)
    assert len(hold.status["gpus"]) == 1
    report = box.run("limits", "--json", env=env).json
    assert not missing("user uid files warnings limits", report)
    found = report["limits"]
    assert not missing("seconds file table", found["max-duration"])
    assert (found["max-gpus-per-user"]["gpus"], found["idle-timeout"]["seconds"]) == (1, 3600)
    assert (found["max-job-duration"] and found["max-job-duration"]["seconds"]) == job_seconds
