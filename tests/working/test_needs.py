"""The card stays its owner's while they work in it, and they hear when it does not."""

import json
import re

import pytest

from tests.jobs.test_handover import gated, go
from tests.support import ALICE, BOB, GIB, UNYIELDING, holds_about, steadily, until
from tests.working.trials import OUT_OF_MEMORY, history

pytestmark = pytest.mark.box(gpus=1)

HOLD = ("--vram", "70GiB", "--name", "dbg", "--notify", "cat >> events")
ENGINES = pytest.mark.parametrize(
    "engine",
    [
        pytest.param("driver"),
        pytest.param("torch", marks=pytest.mark.box(torch=True)),
        pytest.param("auto", id="amd", marks=pytest.mark.box(amd=True, amdsmi="vram")),
    ],
)


def keeps(box, hold, gib):
    until(lambda: holds_about(box.use_of(hold.pid)["bytes"], gib * GIB), what=lambda: box.gpu(0))


def run(box, name, gib, *options, **how):
    argv = box.job_argv(gib=gib)
    return box.start("run", "--hold", "dbg", "--name", name, *options, "--", *argv, **how)


def events(box, name):
    path = box.folder / "events"
    lines = path.read_text().splitlines() if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == name]


@ENGINES
def test_two_jobs_share_a_held_card_on_which_another_users_cannot_start(box, two_users, engine):
    hold = box.hold(*HOLD, "--engine", engine, user=ALICE)
    first = run(box, "a", 20, "--need", "20GiB", user=ALICE).says("started")
    keeps(box, hold, 49)
    second = run(box, "b", 20, "--need", "20GiB", user=ALICE).says("started")
    keeps(box, hold, 28)
    assert [loan["need_bytes"] for loan in hold.status["loans"]] == [20 * GIB] * 2

    intruder = box.spawn(*box.job_argv(gib=30), user=BOB)
    assert (intruder.code, "out of memory" in intruder.err) == (1, True)
    assert "already lent" in box.run("run", "--hold", "dbg", "true", expect=75, user=ALICE).err

    box.run("stop", "a", user=ALICE)
    keeps(box, hold, 49)
    assert (first.code, second.alive) == (143, True)
    box.run("stop", "b", user=ALICE)
    keeps(box, hold, 70)


@pytest.mark.parametrize("size", ["1GiB", "all"])
def test_needs_must_fit_the_card_whatever_the_hold_reserves(box, size):
    hold = box.hold("--vram", size, "--name", "dbg")
    whole = hold.status["gpus"][0]["held_bytes"]
    for name in "ab":
        run(box, name, 35, "--need", "35GiB").says("started")
    third = run(box, "c", 10, "--need", "10GiB", "--wait").reaches("queued")
    box.run("stop", "a")
    third.says("started")
    box.run("stop", "b", "c")
    hold.until(lambda status: status["gpus"][0]["held_bytes"] == whole)


@pytest.mark.box(gpus=2)
def test_small_jobs_spread_over_the_cards_before_they_share_one(box):
    hold = box.hold(*HOLD)
    for name in "abc":
        run(box, name, 1, "--need", "4GiB", "--count", "1").says("started")
    first, second, third = (loan["uuids"] for loan in hold.status["loans"])
    assert first == third != second


def test_a_hold_that_yields_to_its_owner_does_not_yield_to_a_borrower(box):
    hold = box.hold(*HOLD, "--yield-to", "me")
    run(box, "a", 4, "--need", "4GiB").says("started")
    steadily(lambda: holds_about(box.use_of(hold.pid)["bytes"], 65 * GIB))
    box.job(gib=1)
    keeps(box, hold, 0)


@pytest.mark.parametrize("size", ["70GiB", "all"])
def test_other_memory_on_the_card_comes_out_of_the_holds_part(box, size):
    hold = box.hold("--vram", size, "--name", "dbg", "--interval", "0.1", *UNYIELDING)
    whole = box.start("run", "--hold", "dbg", "--need", "all", *gated("true")).says(
        "waiting for go"
    )
    program = box.job(gib=20)
    argv = ["sh", "-c", 'until [ -e now ]; do sleep 0.02; done; exec "$@"', "sh"]
    job = box.start(
        "run", "--hold", "dbg", "--need", "20GiB", "--wait", *argv, *box.job_argv(gib=20)
    )
    job.reaches("queued")
    go(box)
    assert whole.code == 0
    hold.until(lambda status: status["gpus"][0]["held_bytes"] > 30 * GIB)
    box.run("resize", "dbg", "--vram", "75GiB")
    (box.folder / "now").touch()
    job.says("started")
    program.kill()
    keeps(box, hold, 54)


def test_a_hold_that_is_stopped_keeps_nothing_beside_its_last_job(box):
    hold = box.hold(*HOLD)
    job = box.start("run", "--hold", "dbg", "--need", "4GiB", *gated("true")).says("waiting for go")
    box.run("stop", "dbg")
    keeps(box, hold, 0)
    go(box)
    assert (job.code, hold.code) == (0, 0)


def test_the_owner_hears_once_that_another_user_has_come(box, two_users):
    hold = box.hold(*HOLD, user=ALICE)
    run(box, "debug", 4, user=ALICE).says("started")
    for gib in (50, 10):
        box.job(gib=gib, user=BOB)
    hold.until(lambda status: status["gpus"][0]["other_users"])
    assert re.search(r"debug on dbg +shared", box.run("status").out)

    box.run("stop", "debug", user=ALICE)
    hold.until(lambda status: status["gpus"][0]["taken"])
    assert re.search(r"dbg +taken", box.run("status").out)
    bob = re.escape(hold.status["gpus"][0]["other_users"][0]["user"])
    assert re.search(rf"GPU 0 is taken by {bob} \(6[01]", box.run("wait", "dbg", user=ALICE).err)
    until(lambda: events(box, "taken"))
    box.run("stop", "dbg", user=ALICE)
    until(lambda: events(box, "ended"))
    (taken,) = events(box, "taken")
    told = rf"dbg: GPU 0 is (shared with|taken by) {bob} \([56]\d"
    assert re.search(told, taken["message"])
    assert len(re.findall(told, hold.err)) == 1


def test_a_program_beside_the_reservation_reads_as_shared_and_hides_no_later_one(box, two_users):
    hold = box.hold(*HOLD, user=ALICE)
    intruder = box.job(gib=5, user=BOB)
    hold.says("dbg: GPU 0 is shared with")
    assert re.search(r"dbg +shared", box.run("status").out)
    intruder.kill()
    hold.until(lambda status: not status["gpus"][0]["other_users"])

    run(box, "debug", 4, user=ALICE).says("started")
    box.job(gib=70, user=BOB)
    hold.says("(70.49 GiB)")


def test_jobs_are_told_which_need_to_try(box):
    box.hold(*HOLD)
    on_dbg = ("run", "--hold", "dbg", "--name", "a")
    short = box.run(*on_dbg, "--need", "20GiB", "sh", "-c", OUT_OF_MEMORY, expect=1)
    assert "dbg kept 49 GiB beside its need of 20 GiB; try --need 24GiB" in short.err
    box.run("rerun", "a", "--need", "24GiB")
    box.run("wait", "a", expect=1)
    assert "dbg kept 45 GiB" in box.run("logs", "a").out

    small = box.run(*on_dbg, "--", *box.job_argv(gib=4, seconds=1))
    assert "with --need 6GiB, dbg would keep the rest" in small.err
    assert history(box, "-n", "1")["a"]["reason"] is None
    assert "--need" not in box.run(*on_dbg, "--", *box.job_argv(gib=50, seconds=1)).err


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        (["--need", "20GiB", "--vram", "30GiB"], 2, "leave --vram out"),
        (["--hold", "dbg", "--need", "20"], 2, "--need: '20' is ambiguous"),
        (["--hold", "dbg", "--need", "90GiB", "--wait"], 75, "90 GiB can never fit"),
    ],
)
def test_a_bad_need_is_refused_and_costs_the_hold_nothing(box, options, code, cause):
    hold = box.hold(*HOLD)
    assert cause in box.run("run", *options, "true", expect=code).err
    assert (hold.status["loans"], hold.status["gpus"][0]["held_bytes"]) == ([], 70 * GIB)
