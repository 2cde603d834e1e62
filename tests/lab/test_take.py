"""`start --hosts`: exactly one machine keeps the hold, whatever fails and when."""

import os
import shlex
import signal
from collections import Counter

import pytest

from tests.lab.test_see import NOTE
from tests.support import BOB, GIB, KEEP_GPU, until

TAKE = ("start", "--hosts", "all", "--count", "2", "--name", "exp", "--settle", "0.01")
NOTIFY = ("--notify", 'echo "$KEEP_GPU_MESSAGE" >> ~/events')


def fill(*machines):
    return [machine.job(user=BOB) for machine in machines]


def traces(lab):
    """The hosts that have left a record, a log or a notification."""
    records = lab.laptop.run("history", "--json").json["history"]
    events = (lab.home / "events").read_text() if (lab.home / "events").exists() else ""
    logs = [path for path in lab.home.rglob("*.log") if path.stat().st_size]
    hosts = [line.partition(":")[0] for line in events.splitlines()]
    return [each["host"] for each in records], hosts, len(logs)


def test_without_waiting_the_first_with_room_keeps_it(lab):
    fill(lab.gpu1)
    done = lab.laptop.run(*TAKE, *NOTIFY, "--vram", "70GiB", "--note", NOTE, "--json")
    assert (done.json["host"], done.json["note"], lab.holders()) == ("gpu2", NOTE, ["gpu2"])
    assert (min(lab.gpu2.used()) > 70 * GIB, lab.gpu3.used()) == (True, [0, 0])
    until(lambda: traces(lab) == (["gpu2"], ["gpu2"], 1), what=lambda: traces(lab))

    command = shlex.split(done.err.partition("Open a shell in it with: ")[2])
    (lab.folder / "typed").write_text("echo in $KEEP_GPU_HOLD on $(hostname); exit\n")
    with (lab.folder / "typed").open() as typed:
        lab.laptop.spawn(*command, stdin=typed).says("in exp on gpu2")


def test_a_refusal_names_each_machines_cause(lab):
    fill(lab.gpu1, lab.gpu2)
    lab.name("down", "10.0.1.2", "Port 23")
    lab.list_hosts("gpu1", "gpu2", "down")
    lines = lab.laptop.run(*TAKE, expect=75).err.splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["gpu1:", "gpu2:", "down:", "Add"]
    assert "never fit" in lab.laptop.run(*TAKE, "--vram", "90GiB", "--wait", expect=75).err
    assert "gave up" in lab.laptop.run(*TAKE, "--wait-timeout", "2s", expect=75).err
    lab.laptop.run("start", "--hosts", "down", "--wait", expect=69)
    lab.until_held_only_on()
    assert traces(lab) == ([], [], 0)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_machines_that_come_free_together_leave_exactly_one_hold(make_lab):
    lab, winners = make_lab("gpu1", "gpu2"), Counter()
    for _ in range(int(os.environ.get("RACES", 5))):
        jobs = fill(lab.gpu1, lab.gpu2)
        taking = (
            lab.laptop.start(*TAKE, "--wait")
            .says("gpu1: exp is queued")
            .says("gpu2: exp is queued")
        )
        for job in jobs:
            job.send(signal.SIGKILL)
        assert taking.code == 0, taking.err
        winner = taking.out.strip()
        winners[winner] += 1
        lab.until_held_only_on(winner)
        lab.machines[winner].run("stop", "exp")
    assert Counter(traces(lab)[0]) == winners
    print(winners)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGSTOP])
def test_a_client_that_ends_or_sleeps_leaves_nothing_queued_or_held(make_lab, number):
    lab = make_lab("gpu1", "gpu2")
    _, job = fill(lab.gpu1, lab.gpu2)
    taking = (
        lab.laptop.start(*TAKE, *NOTIFY, "--wait")
        .says("gpu1: exp is queued")
        .says("gpu2: exp is queued")
    )
    taking.send(number)
    if number == signal.SIGINT:
        assert (taking.code, "nothing is held" in taking.err) == (130, True)
    job.kill()
    lab.until_held_only_on()
    until(lambda: lab.gpu2.used() == [0, 0])
    assert traces(lab) == ([], [], 0)
    if number == signal.SIGSTOP:  # the laptop wakes, and does not believe the grant that it finds
        assert (taking.send(signal.SIGCONT).code, taking.out) == (0, "gpu2\n"), taking.err
        lab.until_held_only_on("gpu2")


def stall(lab, word, inbound):
    """On gpu1, the first line that has this word gets no further, and nor does any after it."""
    gate = f"sed -u '/{word}/e touch ~/stalled; exec sleep 170'"
    program = f'{shlex.join(KEEP_GPU)} "$@"'
    lab.install("stalls", f"{gate} | {program}" if inbound else f"{program} | {gate}")
    lab.list_hosts("gpu1 ~/stalls", "gpu2")


@pytest.mark.long
@pytest.mark.parametrize("failure", ["cut", "killed"])
@pytest.mark.parametrize(
    ("word", "inbound", "held"),
    [
        ('"start"', True, []),
        ("granted", False, []),
        ("confirm", True, []),
        ("confirmed", False, ["gpu1"]),
    ],
    ids=["asking", "granting", "confirming", "answering"],
)
def test_a_failure_at_any_step_leaves_at_most_the_hold_that_is_named(
    make_lab, failure, word, inbound, held
):
    lab = make_lab("gpu1", "gpu2")
    fill(lab.gpu2)
    stall(lab, word, inbound)
    taking = lab.laptop.start(*TAKE)
    until((lab.home / "stalled").exists, what=lambda: taking.err)
    if failure == "killed":
        taking.kill()
    else:
        lab.link("gpu1", up=False)
        confirmed = word.startswith("confirm")
        assert taking.code == (1 if confirmed else 75), taking.err
        assert ("Check with: keep-gpu status --hosts gpu1" in taking.err) == confirmed
    lab.until_held_only_on(*held)
    assert traces(lab)[0] == held


@pytest.mark.long
def test_a_host_that_drops_out_of_a_wait_is_tried_again(make_lab):
    lab = make_lab("gpu1", "gpu2")
    job, _ = fill(lab.gpu1, lab.gpu2)
    taking = (
        lab.laptop.start(*TAKE, "--wait").says("gpu1: exp is queued").says("gpu2: exp is queued")
    )
    lab.link("gpu1", up=False)
    taking.says("gpu1: no answer for 10 s; it will be tried again")
    lab.until_held_only_on("gpu2")
    job.kill()
    lab.link("gpu1", up=True)
    assert (taking.code, taking.out) == (0, "gpu1\n")
    lab.until_held_only_on("gpu1")


def test_the_same_command_again_takes_no_second_hold(make_lab):
    lab = make_lab("gpu1", "gpu2")
    lab.name("alias", "10.0.1.2")
    lab.list_hosts("gpu1", "alias", "gpu2")
    lab.laptop.run(*TAKE)
    assert "you already have a hold or job named 'exp'" in lab.laptop.run(*TAKE, expect=2).err
    lab.until_held_only_on("gpu1")
    lab.gpu1.start("logs", "-f", "exp").says("exp holds")


def test_ctrl_c_after_the_confirmation_does_not_deny_the_hold(make_lab):
    lab = make_lab("gpu1")
    (job,) = fill(lab.gpu1)
    # The command hangs up once it has won, and then waits a moment for the other side to end.
    interrupt = "kill -INT $(cat ~/pid) && touch ~/interrupted"
    lab.install("interrupts", f'{{ cat; {interrupt}; }} | {shlex.join(KEEP_GPU)} "$@"')
    lab.list_hosts("gpu1 ~/interrupts")
    taking = lab.laptop.start(*TAKE, "--wait").says("gpu1: exp is queued")
    (lab.home / "pid").write_text(str(taking.pid))
    job.kill()
    assert (taking.code, taking.out) == (0, "gpu1\n"), taking.err
    until((lab.home / "interrupted").exists)
    assert lab.holders() == ["gpu1"]


def test_ctrl_c_before_the_confirmations_answer_names_the_machine(make_lab):
    lab = make_lab("gpu1", "gpu2")
    fill(lab.gpu2)
    stall(lab, "confirmed", inbound=False)
    taking = lab.laptop.start(*TAKE)
    until((lab.home / "stalled").exists, what=lambda: taking.err)
    assert (taking.send(signal.SIGINT).code, taking.out) == (130, "")
    assert "gpu1 may have kept" in taking.err
    lab.until_held_only_on("gpu1")


def test_a_grant_that_ends_before_its_confirmation_costs_no_other_place(make_lab):
    lab = make_lab("gpu1", "gpu2")
    first, second = fill(lab.gpu1, lab.gpu2)
    stop = f"{shlex.join(KEEP_GPU)} stop exp >&2"
    lab.install("stop-it", stop)
    lab.install("stops", f"sed -u '/confirm/e ~/stop-it' | {shlex.join(KEEP_GPU)} \"$@\"")
    lab.list_hosts("gpu1 ~/stops", "gpu2")
    taking = (
        lab.laptop.start(*TAKE, "--wait").says("gpu1: exp is queued").says("gpu2: exp is queued")
    )
    place = lab.gpu2.sockets("queue/")
    first.kill()
    taking.says("gpu1: exp was stopped by alice\n")
    assert lab.gpu2.sockets("queue/") == place
    second.kill()
    assert (taking.code, taking.out) == (0, "gpu2\n")


@pytest.mark.long
def test_a_request_that_a_shutdown_ends_is_made_again(make_lab):
    lab = make_lab("gpu1")
    (job,) = fill(lab.gpu1)
    taking = lab.laptop.start(*TAKE, "--wait").says("gpu1: exp is queued")
    os.kill(lab.gpu1.holds()["exp"]["pid"], signal.SIGTERM)
    taking.says("ended by SIGTERM; it will be tried again")
    job.kill()
    assert (taking.code, taking.out) == (0, "gpu1\n")


def test_it_does_not_become_the_master_of_the_users_later_sessions(make_lab):
    lab = make_lab("gpu1")
    lab.name("gpu1", "10.0.1.2", "ControlMaster auto", "ControlPath ~/master")
    fill(lab.gpu1)
    lab.laptop.start(*TAKE, "--wait").says("gpu1: exp is queued")
    assert not (lab.home / "master").exists()
