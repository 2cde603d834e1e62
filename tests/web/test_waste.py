"""Who wastes, and whether there are enough GPUs: sleepers, waits, days and the summary."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from keep_gpu.errors import SettingsError
from keep_gpu.gpus.detect import find_backend
from keep_gpu.ledger import accounts, locations, metrics, queries
from keep_gpu.ledger.locations import default_ledger
from keep_gpu.ledger.recorder import LedgerRecorder, Sample, add_by_user
from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.status import Phase
from keep_gpu.units import format_time, parse_time
from tests.inside import inside
from tests.support import until
from tests.web.history import DAY, devices, gpu, waiter, write_busy_past
from tests.web.served import Served
from tests.web.test_ledger import IDLE, START, write

pytestmark = pytest.mark.box(gpus=0)

FREE = Snapshot((gpu(),), ())
TOKYO = {"TZ": "JST-9"}


@pytest.fixture
def path(box):
    return box.folder / "ledger.db"


def figures(path, name, by="user"):
    rows = queries.report(by=by, ledger=path).usage
    return {getattr(row, by): getattr(row, name) for row in rows}


def card(work=None, process=None, **changes):
    """Alice's notebook, and whoever else `work` names."""
    made = gpu(0, (), {"alice": 0} | (work or {}), **changes)
    return replace(made, processes=[replace(each, **process or {}) for each in made.processes])


UNSPLIT = card({"bob": 50}, {"real_utilization": None})


@pytest.mark.parametrize(
    ("then", "still_asleep"),
    [
        ([card()], True),
        ([card({"alice": 1}), card()], False),
        ([card({"alice": 1}, utilization=31), card()], True),  # the rounding of a hold's batches
        ([card({"alice": 9}, utilization=39), card()], False),
        ([card(real_utilization=None, utilization=None)], False),
        ([UNSPLIT], False),
        ([UNSPLIT, card({"bob": 50})], True),
        ([UNSPLIT, card({"bob": 0})], False),  # the burst may have been hers
        ([*[UNSPLIT] * 20, card({"bob": 50})], False),
        ([card(process={"pid": 3})], False),
        ([card(process={"since": format_time(START + 200)})], False),  # her pid, used again
        ([gpu(), card()], False),
    ],
)
def test_only_five_minutes_known_to_be_quiet_are_sleep(then, still_asleep):
    spells, seen = {}, []
    for second, each in enumerate([card()] * 301 + then):
        spells = accounts.follow_spells(spells, [each], START + second)
        seen.append(accounts.asleep_in(spells).get(("GPU-0", "alice")))
    assert seen[299:301] == [None, format_time(START)]
    assert seen[-1] == (format_time(START) if still_asleep else None)


@pytest.mark.box(gpus=2)
@inside
def test_a_sleeper_is_told_to_status_while_it_is_recorded_and_after_a_restart(box):
    ahead = 0

    def recording():
        backend = find_backend()
        return closing(LedgerRecorder(backend, default_ledger(), lambda: time.time() + ahead))

    assert locations.recorded_asleep() == {}
    box.hold("--gpus", "0")  # whose batches are not the notebook's work
    notebook = box.job(0, gib=70)
    box.job(1, duty=1)
    with recording() as recorder:
        while not (machine := recorder.sample().machine).asleep:
            ahead += 5
            assert ahead < DAY
        shown = [(row.kind, row.word) for row in machine.rows]
        assert shown == [("hold", "asleep"), ("process", "asleep"), ("process", "in use")]
        assert locations.recorded_asleep() == machine.asleep
        assert "asleep" in box.run("status").out
        (totals,) = recorder.latest.totals.values()
        assert 0 < totals.asleep <= 10 < totals.used
        (since,) = machine.asleep.values()
        assert 300 <= recorder.latest.taken_at - parse_time(since) < 315
    assert locations.recorded_asleep() == {}
    with recording() as recorder:
        assert recorder.latest.machine.asleep == machine.asleep
        notebook.kill()
        until(lambda: not recorder.sample().machine.asleep)
        assert locations.recorded_asleep() == {}
    default_ledger().write_text("not a database, but long enough to have had a header" * 9)
    assert locations.recorded_asleep() == {}


@inside
def test_a_writer_that_has_gone_silent_is_not_believed(box):
    now = time.time()
    with closing(Ledger(default_ledger(), devices(1))) as ledger:
        for ago, expected in [(0, 1), (30, 0)]:
            ledger.spells = {
                ("GPU-0", "alice"): accounts.Spell(now - DAY, now - ago, frozenset([2]))
            }
            ledger.write()
            assert len(locations.recorded_asleep()) == expected


def test_a_sleeper_ranks_with_the_idle_and_the_summary_adds_up(box, path):
    sleeping = {("GPU-0", "carol"): format_time(START)}
    gpus = gpu(0, (), {"carol": 0}), gpu(1, ["alice/exp"], {"alice": 80}), gpu(2, ["bob/nb"])
    queue = waiter("dave", "a", 0, pid=1), waiter("dave", "b", 0, pid=2), waiter("erin", "c", 0)
    write(
        path,
        (Snapshot(gpus, queue, sleeping), 20),
        (Snapshot(gpus, queue[1:], sleeping), 10),
        (Snapshot(gpus, queue[2:], sleeping), 30),
        (Snapshot((*gpus[:2], gpu(2)), (), sleeping), 40),
    )
    period = "--ledger", path, "--until", format_time(START + 100)
    shown = box.run("usage", *period, env={"COLUMNS": "80", "TZ": "UTC"})
    assert shown.out.splitlines() == [
        "USER   HELD        IDLE   ASLEEP      USED        BUSY        WAITED  ENERGY",
        "carol  0 s         0 s    1 min 40 s  1 min 40 s  0 s         0 s     2.8 Wh",
        "bob    1 min       1 min  0 s         0 s         0 s         0 s     1.7 Wh",
        "alice  1 min 40 s  0 s    0 s         1 min 40 s  1 min 20 s  0 s     13.9 Wh",
        "dave   0 s         0 s    0 s         0 s         0 s         50 s    0.0 Wh",
        "erin   0 s         0 s    0 s         0 s         0 s         1 min   0.0 Wh",
        "",
        "Of 5 min of GPU time: 27% busy, 20% idle, 33% asleep, 13% free.",
        "The other 7% was in use, below full load.",
        "Every GPU was taken for 1 min.",
        "3 requests waited for GPUs: median 30 s, longest 1 min.",
    ]
    assert shown.err == "Observed 1 min 40 s from 2023-11-14 00:00 to 2023-11-14 00:01 UTC.\n"
    total = box.run("usage", *period, "--json").json["total"]
    seconds = [total[f"{each}_seconds"] for each in ("capacity", "busy", "idle", "asleep", "free")]
    assert seconds == [300, 80, 60, 100, 40]


def test_a_job_on_a_card_without_utilization_is_not_known_to_be_unbusy(path):
    blind = gpu(0, ["alice/exp"], {"alice": 0}, utilization=None, real_utilization=None)
    unused = gpu(1, ["bob/nb"], utilization=None, real_utilization=None)
    write(path, (IDLE, 5), (Snapshot((blind, unused), ()), 100))
    for name in ("busy_seconds", "asleep_seconds"):
        assert figures(path, name) == {"alice": None, "bob": 0}
    total = queries.report(ledger=path).total
    assert (total.busy_share, total.asleep_share, total.free_share) == (None, None, 0)


def test_a_sweep_is_one_request_and_a_holds_line_is_none(path):
    def sweep(user, first, **more):
        return [
            waiter(user, f"t{n}", id=f"{user}{n}", for_job=True, queue_position=n, **more)
            for n in range(1000, first - 1, -1)
        ]

    gpus = gpu(0, ["alice/exp"], {"alice": 90}), gpu(1, ["carol/more"])
    grower = waiter("carol", "more", 1, phase=Phase.HOLDING, growing_since=format_time(START - 5))
    on_exp = sweep("alice", 1, borrows_from="exp")
    machines = [Snapshot(gpus, (*on_exp, *sweep("bob", first), grower)) for first in (1, 2)]
    write(path, *((each, 10) for each in machines))
    assert figures(path, "waited_seconds") == {"alice": 0, "bob": 20, "carol": 20}
    assert figures(path, "waited_seconds", "hold") == {"exp": 0, "t1": 10, "t2": 10, "more": 20}
    assert figures(path, "waited_seconds", "gpu") == {0: 20, 1: 0}
    assert figures(path, "waited_on_hold_seconds") == {"alice": 20, "bob": 0, "carol": 0}
    assert figures(path, "waited_on_hold_seconds", "gpu") == {0: 20, 1: 0}
    assert sum(figures(path, "waited_on_hold_seconds", "day").values()) == 20
    total = queries.report(ledger=path).total
    assert (total.waits, total.median_wait_seconds, total.longest_wait_seconds) == (2, 22.5, 25)

    totals = add_by_user({}, accounts.step(machines[0], 0, machines[0], 2))
    assert {
        "keep_gpu_queue_length 2.0",
        "keep_gpu_hold_queue_length 1000.0",
        'keep_gpu_user_waited_seconds_total{user="alice"} 0.0',
        'keep_gpu_user_waited_on_hold_seconds_total{user="alice"} 2.0',
        'keep_gpu_user_busy_seconds_total{user="carol"} 0.0',
    } <= {*metrics.render(Sample(machines[0], 0, totals, None), "")[0].decode().splitlines()}


@pytest.mark.box(gpus=1)
def test_real_sweeps_count_where_they_wait(box):
    server = Served(box)
    box.hold("--name", "exp")
    for where in (["--hold", "exp"], ["--gpus", "0", "--wait"]):
        for _ in range(3):
            box.run("run", *where, "--detach", "sleep", "170")
    expected = {"keep_gpu_queue_length 1.0", "keep_gpu_hold_queue_length 2.0"}
    until(lambda: expected <= {*server.get("/metrics").text.splitlines()})
    server.stop()
    (row,) = queries.report(ledger=server.ledger).usage
    assert min(row.waited_seconds, row.waited_on_hold_seconds) > 0


def test_days_are_local_and_old_ones_say_that_they_are_estimates(box, path):
    def ask(*arguments, env=TOKYO):
        return box.run("usage", "--ledger", path, "--json", *arguments, env=env).json

    def days(**more):
        rows = ask("--by", "day", "--until", "2023-11-17", **more)["usage"]
        return [(row["day"], row["idle_seconds"], row["estimated"]) for row in rows]

    write(path, (IDLE, 600), start=START + 3600)
    write(path, (FREE, 600), start=START + 20 * 3600)
    assert days() == [("2023-11-15", 0, False), ("2023-11-14", 600, False)]
    day = ask("--since", "2023-11-14", "--until", "2023-11-14")
    assert (day["since"], day["until"]) == ("2023-11-13T15:00:00Z", "2023-11-14T15:00:00Z")
    assert (day["observed_seconds"], day["estimated"]) == (600, False)

    write(path, (FREE, 1), start=START + 40 * DAY)
    assert days() == [("2023-11-15", 161.7, True), ("2023-11-14", 438.3, True)]
    assert days(env={"TZ": "UTC"}) == [("2023-11-14", 600, False)]
    assert not ask()["estimated"]
    shown = box.run("usage", "--ledger", path, "--until", "2023-11-15", env=TOKYO)
    assert "are estimates" in shown.err


def test_yesterday_ends_where_today_begins(box, path):
    write(path, (IDLE, 1))
    asked = "usage", "--ledger", path, "--json", "--since", "yesterday", "--until", "yesterday"
    report = box.run(*asked, env=TOKYO).json
    since, end = parse_time(report["since"]), parse_time(report["until"])
    assert (end - since, end % DAY) == (DAY, 15 * 3600)
    assert 0 <= time.time() - end < DAY + 60


def test_the_first_and_the_last_year_stand_for_all_time(box, path):
    write(path, (IDLE, 60))
    asked = "--since", "0001-01-02", "--until", "9999-12-31", "--by", "day"
    assert "Observed 1 min" in box.run("usage", "--ledger", path, *asked, env={"TZ": "UTC"}).err


def test_an_empty_answer_says_why(box, path):
    def said(*arguments):
        return box.run("usage", "--ledger", path, *arguments).err

    missing = box.run("usage", expect=69).err
    assert "/var/lib/keep-gpu/ledger.db" in missing
    assert str(box.folder / "keep-gpu/ledger.db") in missing
    write(path)
    assert (said(), queries.report(ledger=path).recorded_since) == (
        "Nothing is recorded yet.\n",
        None,
    )
    write(path, (FREE, 60))
    assert "Nobody held, used or waited" in said()
    assert "Nothing was observed" in said("--since", "1d")
    assert queries.report("1d", ledger=path).recorded_since == format_time(START)


def test_a_busy_past_fits_the_screen_and_the_timeline_agrees(box, path):
    write_busy_past(path, devices(2), time.time(), 4, 3600)
    shown = box.run("usage", "--ledger", path, "--by", "hold", env={"COLUMNS": "80"})
    lines, more = shown.out.splitlines(), len(queries.report(by="hold", ledger=path).usage) - 20
    assert "WAITED" in lines[0]
    assert lines[21] == f"and {more} more, which --csv and --json list"
    assert max(map(len, lines + shown.err.splitlines())) <= 80

    odd = format_time(time.time() - 3 * DAY - 1234), format_time(time.time() - 4321)
    for period, size in [
        ((format_time(time.time() - DAY), "now"), 600),
        (odd, 3600),
        ((None, "today"), 3600),
    ]:
        history = queries.timeline(path, None, *period)
        assert history.slice_seconds == size
        for row in queries.report(*period, "gpu", path).usage:
            for name in ("used_seconds", "idle_seconds", "asleep_seconds"):
                drawn = sum(filter(None, getattr(history.gpus[row.uuid], name)))
                assert drawn == pytest.approx(getattr(row, name), abs=history.slices / 2)
    with pytest.raises(SettingsError, match="either span"):
        queries.timeline(path, "day", "1d")


def test_a_held_card_with_another_user_on_it_is_used_and_its_holder_is_idle(path):
    write(path, (Snapshot((gpu(0, ["alice/exp"], {"bob": 20}),), ()), 60))
    track = queries.timeline(path, until=format_time(START + 60)).gpus["GPU-0"]
    (row,) = queries.report(by="gpu", ledger=path).usage
    assert ([row.used_seconds], [row.unused_seconds]) == (track.used_seconds, track.idle_seconds)
    assert row.idle_seconds == 60  # as in every release
    assert (row.used_seconds, figures(path, "idle_seconds")["alice"]) == (60, 60)


def test_a_sweep_that_waits_through_a_restart_is_one_wait(path):
    def first_job(name, submitted):
        job = waiter("bob", name, id=name, for_job=True, started_at=format_time(submitted))
        return Snapshot((gpu(0, ["alice/exp"]),), (job,))

    write(path, (first_job("t1", START - 9), 20))
    write(path, (first_job("t2", START - 5), 20), start=START + 60)
    assert queries.report(ledger=path).total.waits == 1
    write(path, (first_job("later", START + 500), 20), start=START + 600)
    assert queries.report(ledger=path).total.waits == 2


@pytest.mark.parametrize(("owner", "shortage", "behind_own"), [("bob", 0, 10), ("eve", 10, 0)])
def test_a_wait_behind_ones_own_jobs_is_no_shortage(path, owner, shortage, behind_own):
    card = gpu(0, [f"{owner}/t1"], {owner: 90})
    card = replace(card, claims=tuple(replace(each, is_job=True) for each in card.claims))
    write(path, (Snapshot((card,), (waiter("bob", "t2", 0, for_job=True),)), 10))
    assert figures(path, "waited_seconds")["bob"] == shortage
    assert figures(path, "waited_on_hold_seconds")["bob"] == behind_own


def test_gpus_are_ranked_by_the_idle_time_that_is_shown(path):
    visited, unused = gpu(0, ["bob/a"], {"eve": 50}), gpu(1, ["bob/b"])
    write(path, (Snapshot((visited, unused), ()), 10), (Snapshot((visited, gpu(1)), ()), 10))
    assert list(figures(path, "unused_seconds", "gpu").items()) == [(1, 10), (0, 0)]
