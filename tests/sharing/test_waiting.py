"""Taking only what is free, in turn."""

import json
import random
import re
import signal
import time

import pytest

from keep_gpu.units import parse_time
from tests.support import ALICE, BOB, UNYIELDING, until

WAIT = ("--wait", "--settle", "0.2", "--target", "0")


def waiter(box, *arguments, **options):
    return box.start(*WAIT, *arguments, **options).reaches("queued")


@pytest.mark.box(gpus=4)
def test_count_takes_only_free_gpus(box):
    box.job(0)
    box.hold("--gpus", "2")
    assert "2 of 4 GPUs are taken" in box.run("--count", "3", expect=75).err
    assert "can never be had" in box.run("--count", "3", "--gpus", "0,1", "--wait", expect=75).err
    assert [gpu["index"] for gpu in box.hold("--count", "2").status["gpus"]] == [1, 3]


def test_a_waiter_says_why_opens_no_context_and_takes_all_or_nothing(box):
    job = box.job(0, gib=61)
    started = box.run("start", *WAIT, "--count", "2", "--name", "big")
    assert "big is queued, in 1st place: 1 of 2 GPUs is taken by you." in started.err
    gpus = box.holds()["big"]["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["waiting", "waiting"]
    assert f"pid {job.pid} has used 61.49 GiB for" in gpus[0]["reason"]
    assert box.used() == [box.use_of(job.pid)["bytes"], 0]
    assert "kept for an earlier request" in box.run("--count", "1", expect=75).err
    job.kill()
    until(lambda: box.holds()["big"]["state"] == "holding")


def test_a_named_gpu_waits_for_memory_but_not_for_its_owners_job(box):
    job = box.job(0, gib=70)
    box.run(*WAIT, "--gpus", "0", "--for", "0.1s")
    short = waiter(box, "--gpus", "0", "--vram", "20GiB", *UNYIELDING)
    assert short.reason() == "11.43 GiB short"
    job.kill()
    short.reaches("holding")


def test_a_wait_times_out_or_is_stopped(box):
    box.hold()
    assert "gave up after" in box.run("--count", "1", "--wait-timeout", "0.3s", expect=75).err
    waiting = waiter(box, "--count", "1", "--name", "queued")
    box.run("stop", "queued")
    assert waiting.code == 0


@pytest.mark.box(gpus=1)
def test_an_emptied_card_must_settle(box):
    job = box.job()
    waiting = box.start("--count", "1", "--wait", "--settle", "1h").reaches("queued")
    job.kill()
    until(lambda: str(job.pid) not in waiting.reason())
    second = box.job()
    until(lambda: str(second.pid) in waiting.reason())
    assert box.use_of(waiting.pid) is None


@pytest.mark.box(gpus=1)
def test_waiters_are_served_in_order_and_the_dead_and_hung_block_nobody(box):
    holder = box.hold()
    first, dead, hung, second, third = (waiter(box, "--count", "1") for _ in range(5))
    positions = {hold["pid"]: hold["queue_position"] for hold in box.holds().values()}
    assert [positions[each.pid] for each in (holder, first, hung, third)] == [None, 1, 3, 5]
    dead.kill()
    hung.send(signal.SIGSTOP)
    for winner in (first, second, third):
        holder.send(signal.SIGTERM)
        holder = winner.reaches("holding")
        assert [each["pid"] for each in box.gpu(0)["processes"]] == [winner.pid]


@pytest.mark.box(gpus=4)
def test_twenty_waiters_race_for_four_gpus_under_kill_9(box, two_users):
    dice = random.Random(20)
    gate = box.hold()
    waiters = [
        box.start(
            *WAIT,
            "--count",
            dice.choice([1, 1, 2, 3]),
            "--for",
            "0.3s",
            user=dice.choice([ALICE, BOB]),
        )
        for _ in range(20)
    ]
    for each in waiters:
        each.reaches("queued")
    gate.kill()
    killed = set()

    def all_done():
        for gpu in box.machine.report()["gpus"]:
            pids = {each["pid"] for each in gpu["processes"]} - {gate.pid, *(k.pid for k in killed)}
            assert len(pids) <= 1, "a card was won twice"
        living = [each for each in waiters if each.alive]
        if living and len(killed) < 6 and dice.random() < 0.03:
            on_a_card = [w for w in living if any(box.use_of(w.pid, gpu) for gpu in range(4))]
            victim = dice.choice(on_a_card if on_a_card and len(killed) % 2 else living)
            killed.add(victim)
            victim.kill()
        return not living

    until(all_done, timeout=150)
    assert killed
    assert all(each.code == 0 for each in set(waiters) - killed)  # by expiry, so each has held


def test_simultaneous_requests_each_get_a_gpu_of_their_own(make_box):
    box = make_box(6)
    for hold in [box.start("--count", "1") for _ in range(6)]:
        hold.reaches("holding")
    assert [len(gpu["processes"]) for gpu in box.machine.report()["gpus"]] == [1] * 6


def test_notify_hears_of_each_event_and_cannot_harm_the_hold(box):
    command = "cat >> events; exit 3"
    hold = box.run("--gpus", "1", "--name", "n", "--for", "2s", "--notify", command)
    events = box.folder / "events"
    until(lambda: events.read_text().count("\n") == 3)
    heard = [json.loads(line) for line in events.read_text().splitlines()]
    assert sorted((each["event"], each["name"], each["gpus"][0]["index"]) for each in heard) == [
        ("ended", "n", 1),
        ("expiring", "n", 1),
        ("obtained", "n", 1),
    ]
    assert "the notify command exited with 3" in hold.err
    box.run("--for", "0.1s", "--notify", "until [ -e go ]; do sleep 0.02; done; touch done")
    (box.folder / "go").touch()  # the hold has come and gone, and the command still runs
    until((box.folder / "done").exists)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("expiry", ("ended", "expired")),
        ("stop", ("ended", "stopped")),
        ("signal", ("ended", "signal")),
        ("timeout", ("gave_up", "not_obtained")),
        ("loss", ("ended", "failed")),
    ],
)
def test_notify_hears_how_a_hold_or_a_wait_ends(box, ending, expected):
    options = ["--gpus", "0", "--name", "n", "--notify", "cat >> events"]
    if ending == "timeout":
        box.hold("--gpus", "0")
        box.run(*options, "--wait-timeout", "0.3s", expect=75)
    else:
        hold = box.hold(*options)
        {
            "expiry": lambda: box.run("extend", "n", "1ms"),
            "stop": lambda: box.run("stop", "n"),
            "signal": lambda: hold.send(signal.SIGTERM),
            "loss": lambda: box.machine.fault("lost", 0),
        }[ending]()
    events = box.folder / "events"
    events.touch()
    (last,) = until(
        lambda: [each for each in map(json.loads, events.read_text().splitlines()) if each["cause"]]
    )
    assert (last["event"], last["cause"], last["name"]) == (*expected, "n")
    assert last["reason"]


@pytest.mark.box(gpus=1)
def test_time_in_the_queue_is_not_told_as_use(box, two_users):
    first = box.hold(user=BOB)
    second = waiter(box, "--count", "1", "--name", "late", user=ALICE)
    until(lambda: time.time() - parse_time(second.status["started_at"]) > 4)
    first.kill()
    held_since = parse_time(second.reaches("holding").status["held_since"])
    reason = box.run("list-gpus", "--json", user=BOB).json["gpus"][0]["reason"]
    told = float(re.search(r"hold late .* for ([\d.]+) s", reason)[1])
    assert told <= time.time() - held_since + 0.5


def test_a_waiter_logs_only_news(box):
    box.job(0, duty=0.5)
    waiting = waiter(box, "--count", "2")
    first = waiting.reason()
    until(lambda: waiting.reason() != first)  # the job's age
    newcomer = box.job(0, gib=2)
    until(lambda: str(newcomer.pid) in waiting.reason())
    assert waiting.send(signal.SIGTERM).code == 0
    assert len(waiting.err.splitlines()) == 1
