"""Taking only what is free, in turn."""

import json
import random
import signal

import pytest

from tests.support import ALICE, BOB, until

WAIT = ("--wait", "--settle", "0.2", "--target", "0")


def waiter(box, *arguments, **options):
    return box.start(*WAIT, *arguments, **options).says("waiting: ")


@pytest.mark.box(gpus=4)
def test_count_takes_only_free_gpus(box):
    box.job(0)
    box.hold("--gpus", "2")
    assert "need 3, 2 free" in box.run("--count", "3", expect=75).err
    assert "can never be had" in box.run("--count", "3", "--gpus", "0,1", "--wait", expect=75).err
    assert "holds GPU 1, GPU 3" in box.hold("--count", "2").err


def test_a_waiter_says_why_opens_no_context_and_takes_all_or_nothing(box):
    job = box.job(0, gib=61)
    started = box.run("start", *WAIT, "--count", "2", "--name", "big")
    assert "big is waiting: need 2, 1 free; GPU 0: " in started.err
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
    short = waiter(box, "--gpus", "0", "--vram", "20GiB").says("GPU 0: 11.43 GiB short")
    job.kill()
    short.says(" holds ")


def test_a_wait_times_out_or_is_stopped(box):
    box.hold()
    assert "gave up after" in box.run("--count", "1", "--wait-timeout", "0.3s", expect=75).err
    waiting = waiter(box, "--count", "1", "--name", "queued")
    box.run("stop", "queued")
    assert waiting.code == 0


@pytest.mark.box(gpus=1)
def test_an_emptied_card_must_settle(box):
    job = box.job()
    waiting = box.start("--count", "1", "--wait", "--settle", "1h").says("waiting: ")
    job.kill()
    waiting.says("just emptied")
    assert box.job().alive
    waiting.says("has used", times=2)
    assert box.use_of(waiting.pid) is None


@pytest.mark.box(gpus=1)
def test_waiters_are_served_in_order_and_the_dead_and_hung_block_nobody(box):
    holder = box.hold()
    first, dead, hung, second, third = (waiter(box, "--count", "1") for _ in range(5))
    third.says("4 requests ahead")
    dead.kill()
    hung.send(signal.SIGSTOP)
    for winner in (first, second, third):
        holder.send(signal.SIGTERM)
        holder = winner.says(" holds ")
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
        each.says("waiting: ")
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
    assert all(each.code == 0 and " holds " in each.err for each in set(waiters) - killed)


def test_simultaneous_requests_each_get_a_gpu_of_their_own(make_box):
    box = make_box(6)
    for hold in [box.start("--count", "1") for _ in range(6)]:
        hold.says(" holds ")
    assert [len(gpu["processes"]) for gpu in box.machine.report()["gpus"]] == [1] * 6


def test_notify_hears_of_each_event_and_cannot_harm_the_hold(box):
    command = "cat >> events; exit 3"
    hold = box.run("--gpus", "1", "--name", "n", "--for", "2s", "--notify", command)
    events = box.folder / "events"
    until(lambda: events.read_text().count("\n") == 2)
    heard = [json.loads(line) for line in events.read_text().splitlines()]
    assert sorted((each["event"], each["name"], each["gpus"][0]["index"]) for each in heard) == [
        ("expiring", "n", 1),
        ("obtained", "n", 1),
    ]
    assert "the notify command exited with 3" in hold.err
    box.run("--for", "0.1s", "--notify", "until [ -e go ]; do sleep 0.02; done; touch done")
    (box.folder / "go").touch()  # the hold has come and gone, and the command still runs
    until((box.folder / "done").exists)
