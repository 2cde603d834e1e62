"""The ledger and `usage`, on a clock that the tests set."""

import csv
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from keep_gpu.errors import KeepGPUError, SettingsError, UnavailableError
from keep_gpu.gpus.detect import find_backend
from keep_gpu.ledger import accounts, period, queries, recorder
from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Sampler, Snapshot
from keep_gpu.units import format_time
from tests.inside import inside
from tests.release.names import FIGURES
from tests.support import ALICE, BOB, until
from tests.web.history import DAY, devices, gpu, record, waiter
from tests.web.served import Served

pytestmark = pytest.mark.box(gpus=0)

START = 1_700_000_040 // DAY * DAY
IDLE = Snapshot((gpu(0, ["alice/exp"]),), ())


@pytest.fixture
def path(box):
    return box.folder / "ledger.db"


def write(path, *stretches, start=START):
    with closing(Ledger(path, devices(3))) as ledger:
        for machine, seconds in stretches:
            record(ledger, machine, start, seconds)
            start += seconds


def rows(path, by="user", **when):
    """Each row's figures by its names: held, idle, used, busy, waited, energy, unknown."""
    return {
        "/".join(str(row[key]) for key in queries.KEYS[by]): [row[name] for name in FIGURES.split()]
        for row in queries.report(by=by, ledger=path, **when).to_json()["usage"]
    }


def test_each_grouping_counts_the_same_time_its_own_way(path):
    gpus = gpu(0, ["alice/exp"], {"alice": 50}), gpu(1, ["alice/exp"], {"bob": 20}), gpu(2)
    write(path, (Snapshot(gpus, (waiter("carol", "next", 0, 1),)), 100))
    alice, bob = [200, 100, 100, 50, 0, 35_000, 0], [0, 0, 100, 20, 0, 20_000, 0]
    carol = [0, 0, 0, 0, 100, 0, 0]
    assert list(rows(path).items()) == [("alice", alice), ("bob", bob), ("carol", carol)]
    assert rows(path, "hold") == {"exp/alice": alice, "None/bob": bob, "next/carol": carol}
    assert rows(path, "gpu") == {
        "0/GPU-0": [100, 0, 100, 50, 100, 35_000, 0],
        "1/GPU-1": [100, 100, 100, 20, 100, 20_000, 0],
        "2/GPU-2": [0, 0, 0, 0, 0, 10_000, 0],
    }


def test_a_jobs_second_claim_does_not_double_its_lenders_time(path):
    card = gpu(0, ["alice/exp", "alice/job"], {"alice": 100})
    card = replace(card, claims=(card.claims[0], replace(card.claims[1], borrowed=True)))
    write(path, (Snapshot((card,), ()), 10))
    assert rows(path, "hold") == {"exp/alice": rows(path)["alice"]}
    assert rows(path)["alice"][:3] == [10, 0, 10]


def test_what_could_not_be_read_is_unknown_and_not_zero(box, path):
    card = gpu(0, ["alice/exp"], activity="unknown", error="lost", watts=None)
    card = replace(card, claims=(replace(card.claims[0], idle=None),))
    write(path, (Snapshot((card,), (waiter("alice", "next", 0),)), 30))
    assert rows(path) == {"alice": [30, None, None, None, 30, None, 30]}
    shown = box.run("usage", "--ledger", path, "--until", format_time(START + 630))
    assert " ".join(shown.out.split()).endswith("UNKNOWN alice 30 s ? ? ? ? 30 s ? 30 s")
    assert "Observed 30 s" in shown.err
    assert "The other 10 min is unknown" in shown.err


def test_a_gap_between_samples_is_not_counted():
    assert accounts.step(IDLE, 0, IDLE, 60) is None
    assert accounts.step(IDLE, 60, IDLE, 59) is None


@pytest.mark.parametrize(("before", "after", "joules"), [(500, 730, 230), (500, 20, 200)])
def test_energy_comes_from_the_counter_unless_it_was_reset(before, after, joules):
    first, second = (Snapshot((gpu(joules=each),), ()) for each in (before, after))
    account = accounts.TallyKey(accounts.Grouping.GPU, "GPU-0")
    assert accounts.step(first, 0, second, 2).tallies[account].energy == joules


def test_energy_goes_to_those_who_were_there_before_a_change(path):
    first = Snapshot((gpu(0, ["alice/exp"], {"alice": 90}, joules=500),), ())
    second = Snapshot((gpu(0, ["bob/next"], joules=4500),), ())
    with closing(Ledger(path, devices(1))) as ledger:
        ledger.record(accounts.step(first, START, second, START + 2))
    report = queries.report(by="hold", ledger=path)
    assert {row.hold: row.energy_joules for row in report.usage} == {"exp": 4000, "next": 0}


@pytest.mark.box(gpus=1)
@inside
def test_a_job_between_two_routine_readings_pays_for_its_energy(box):
    path = box.folder / "ledger.db"
    with closing(recorder.LedgerRecorder(find_backend(), path)) as recording:
        job = box.job(0, duty=1)
        until(lambda: recording.sample().machine.gpus[0].activity == "used")
        began = box.gpu(0)["joules"]
        until(lambda: recording.sample() and box.gpu(0)["joules"] > began + 1500)
        job.kill()
        until(lambda: recording.sample().machine.gpus[0].activity == "free")
        spent = box.gpu(0)["joules"] - began
    # A job that comes between a reading's processes and its memory is nobody's for one sample.
    row = max(queries.report(ledger=path).usage, key=lambda each: each.energy_joules or 0)
    assert row.energy_joules == pytest.approx(spent, rel=0.1)


@pytest.mark.parametrize(
    "remove",
    [Path.unlink, lambda path: shutil.rmtree(path.parent), lambda path: path.write_text("")],
    ids=["file", "folder", "content"],
)
def test_a_deleted_ledger_is_started_anew_and_keeps_its_one_writer(box, remove):
    path = box.folder / "state/ledger.db"
    with closing(Ledger(path, devices(1))) as ledger:
        record(ledger, IDLE, START, 11)
        remove(path)
        record(ledger, IDLE, START + 11, 20)
        assert (ledger.error, rows(path)["alice"][0]) == (None, 20)
        with pytest.raises(UnavailableError, match="is writing"):
            Ledger(path, devices(1))


def test_figures_wait_while_another_file_is_in_the_ledgers_place(path):
    with closing(Ledger(path, devices(1))) as ledger:
        path.unlink()
        path.write_text("not a database, but long enough to have had a header" * 9)
        record(ledger, IDLE, START, 11)
        assert "not a keep-gpu ledger" in ledger.error
        path.unlink()
    assert rows(path)["alice"][0] == 11


def test_a_readers_open_cursor_neither_stops_the_writer_nor_costs_figures(path):
    def read_for_ever():
        reader = readers.enter_context(closing(sqlite3.connect(path)))
        reader.execute("BEGIN").execute("SELECT * FROM tallies")

    with ExitStack() as readers:
        with closing(Ledger(path, devices(1))) as ledger:
            record(ledger, IDLE, START, 11)
            read_for_ever()
            record(ledger, IDLE, START + 11, 25)
            assert (ledger.error, rows(path)["alice"][0]) == (None, 31)
            read_for_ever()
        assert rows(path)["alice"][0] == 36
    assert path.stat().st_mode & 0o777 == 0o644


def test_figures_that_are_lost_at_the_end_are_an_error(path):
    ledger = Ledger(path, devices(1))
    record(ledger, IDLE, START, 5)
    with closing(sqlite3.connect(path)) as other_writer:
        other_writer.execute("UPDATE tallies SET held = 7000")
        with pytest.raises(KeepGPUError, match="locked; the figures of the last 4 s are lost"):
            ledger.close()
        other_writer.commit()
    assert rows(path)["alice"][0] == 7


@pytest.mark.box(gpus=1)
def test_serve_fails_if_it_stops_with_figures_unwritten(box):
    server = Served(box)
    server.ledger.write_text("not a database, but long enough to have had a header" * 9)
    server.sees(lambda now: now["ledger_error"])
    assert server.process.send(signal.SIGTERM).code == 1
    assert "are lost" in server.process.err


def test_a_period_takes_its_part_of_a_row(path):
    write(path, (IDLE, 150))
    part = {"since": format_time(START + 45), "until": format_time(START + 140)}
    assert rows(path, **part)["alice"][0] == 95
    assert rows(path, since=format_time(START + 150)) == {}


def test_old_minutes_become_hours_and_days_with_the_same_sums(path):
    def count():
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT count(*) FROM tallies WHERE view = 2").fetchone()[0]

    nobody = Snapshot((gpu(),), ())
    with closing(Ledger(path, devices(1))) as ledger:
        record(ledger, IDLE, START, 3 * 3600, pace=60)
    before, counts = rows(path), [count()]
    for age in (3 * DAY, 40 * DAY):
        write(path, (nobody, 1), start=START + age)
        counts.append(count())
        assert rows(path) == before
    assert counts == [180, 3, 1]


def test_the_timeline_leaves_unobserved_time_empty(path):
    start = int(time.time() // 600 * 600) - 3600
    used, free = Snapshot((gpu(0, (), {"bob": 9}),), ()), Snapshot((gpu(),), ())
    write(path, (IDLE, 60), (used, 120), (free, 30), start=start)
    for span in ("day", "week"):
        track = queries.timeline(path, span).gpus["GPU-0"]
        slices = zip(track.idle_seconds, track.used_seconds, track.free_seconds, strict=True)
        assert [each for each in slices if any(each)] == [(60, 120, 30)]


def test_names_stay_text_in_csv(box, path):
    write(path, (Snapshot((gpu(0, ['=1+1/@SUM(A1),"x"\n']),), ()), 5))
    _, row = csv.reader(
        box.run("usage", "--ledger", path, "--by", "hold", "--csv").out.splitlines()
    )
    assert row[:3] == ['\'@SUM(A1),"x"\\n', "'=1+1", "5.0"]


def test_users_beyond_the_limit_share_a_label():
    totals = {}
    for number in range(recorder.MOST_USERS + 50):
        machine = Snapshot((gpu(0, [f"u{number}/exp"]),), ())
        totals = recorder.add_by_user(totals, accounts.step(machine, 0, machine, 1))
    assert (len(totals), totals[recorder.OTHER_USERS].held) == (recorder.MOST_USERS + 1, 50)


def test_there_is_one_writer_and_one_kind_of_gpu(path):
    with closing(Ledger(path, devices(1))) as ledger:
        record(ledger, IDLE, START, 1)
        with pytest.raises(UnavailableError, match="is writing"):
            Ledger(path, devices(1))
    with pytest.raises(SettingsError, match="ledger of real GPUs"):
        Ledger(path, devices(1, simulated=True))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [("user_version = 3", "schema version 3"), ("application_id = 7", "not a keep-gpu ledger")],
)
def test_a_file_that_we_do_not_understand_is_left_alone(box, path, change, complaint):
    write(path, (IDLE, 1))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA {change}")
    content = path.read_bytes()
    for command in (["usage"], ["serve", "--simulate", "1", "--port", "0"]):
        assert complaint in box.run(*command, "--ledger", path, expect=2).err
    assert path.read_bytes() == content


def test_bad_requests_name_their_cause(box, path):
    assert "keep-gpu serve" in box.run("usage", "--ledger", path, expect=69).err
    path.write_text("not a database, but long enough to have had a header" * 9)
    for arguments, complaint in [
        ({}, "not a keep-gpu ledger"),
        ({"since": "7"}, "since: '7' is ambiguous"),
        ({"until": "2026-13-01"}, "until: '2026-13-01' is not a time"),
        ({"since": "1d", "until": "2d"}, "is not before until"),
        ({"by": "usr"}, "did you mean 'user'"),
    ]:
        with pytest.raises(SettingsError, match=complaint):
            queries.report(ledger=path, **arguments)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2026-03-01T00:00z", 0),
        ("2026-03-01T01:00+01:00", 0),
        ("2026-03-01 05:30:00 +0530", 0),
        ("2026-02-28T20:30-03:30", 0),
        ("2026-03-01Z", 0),
        ("2026-03-01-01:00", 3600),
        ("2026-03-01T00:00:01.5Z", 1.5),
        ("2026-03-01T00:00:01.250Z", 1.25),
    ],
)
def test_iso_times_mean_the_same_on_every_python(text, seconds):
    assert period.parse_moment(text, 0) == 1772323200 + seconds


@pytest.mark.parametrize("clock", ["24:00", "24:01", "12:60", "1", "12:00+25", "12:00Z1"])
def test_impossible_times_are_refused(clock):
    with pytest.raises(SettingsError, match="is not a time"):
        period.parse_moment(f"2026-03-01T{clock}", 0)


def test_anybody_can_read_after_a_writer_was_killed_in_a_commit(two_users, box, path):
    write(path, (IDLE, 90))
    program = """import os, sqlite3, sys
file = sqlite3.connect(sys.argv[1])
file.execute("PRAGMA cache_size = 1")  # so that changes reach the file before the commit
file.execute("UPDATE tallies SET held = 0")
file.executemany("INSERT INTO gpus VALUES (NULL, ?, 0, 0)", [[f"{n:999}"] for n in range(999)])
os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", program, path])
    assert path.with_name("ledger.db-journal").exists()
    (row,) = box.run("usage", "--json", "--ledger", path, user=BOB).json["usage"]
    assert row["held_seconds"] == 90
    write(path, (IDLE, 10), start=START + 90)
    assert rows(path)["alice"][0] == 100


def test_a_full_disk_loses_nothing_once_there_is_room(two_users, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path]).returncode:
        pytest.skip("this machine allows no mounts")
    path, filler = tmp_path / "ledger.db", tmp_path / "filler"
    try:
        with closing(Ledger(path, devices(1))) as ledger:
            record(ledger, IDLE, START, 61)
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(2**20))
            record(ledger, IDLE, START + 61, 600)
            assert "full" in ledger.error
            assert rows(path)["alice"][0] == 61
            filler.unlink()
            record(ledger, IDLE, START + 661, 20)
            assert ledger.error is None
        assert rows(path)["alice"][0] == 681
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.box(gpus=3)
@pytest.mark.usefixtures("two_users")
@inside
def test_a_scripted_minute_of_two_users(box):
    """Real processes and real snapshots, each of which stands for a stretch of the minute."""
    sampler, clock = Sampler(find_backend()), START
    ledger = Ledger(box.folder / "minute.db", find_backend().gpus())

    def lasts(seconds, *activities):
        nonlocal clock

        def look():
            machine = sampler.take()
            return tuple(each.activity for each in machine.gpus) == activities and machine

        record(ledger, until(look, what=sampler.take), clock, seconds)
        clock += seconds

    box.hold("--gpus", "0,1", user=ALICE)
    lasts(10, "idle", "idle", "free")
    box.start("--gpus", "1", "--wait", user=BOB).reaches("queued")
    box.job(2, user=BOB)
    lasts(15, "idle", "idle", "used")
    job = box.job(0, duty=0.9, user=ALICE)
    lasts(30, "used", "idle", "used")
    job.kill()
    lasts(5, "idle", "idle", "used")
    ledger.close()

    report = box.run("usage", "--json", "--ledger", ledger.path, user=BOB).json
    keys = "user", "held_seconds", "idle_seconds", "used_seconds", "waited_seconds"
    assert [[row[key] for key in keys] for row in report["usage"]] == [
        [str(ALICE), 120, 90, 30, 0],
        [str(BOB), 0, 0, 50, 50],
    ]
    assert report["observed_seconds"] == 60
