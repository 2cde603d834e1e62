"""No card idles while somebody waits."""

import json

import pytest

import keep_gpu
from keep_gpu.system import processes
from tests.inside import inside
from tests.support import ALICE, BOB, GIB, steadily, until
from tests.working.shells import BOTH_VENDORS, Shell
from tests.working.trials import finish, started, submit

QUICK = ("--settle", "0.1")
SOON_DORMANT = """
import sys
if "keep_gpu" in " ".join(sys.orig_argv):
    from keep_gpu.system import leftovers
    leftovers.DORMANT_SECONDS = 2
"""


def cards(box, name):
    gpus = box.holds()[name]["gpus"]
    return [gpu["index"] for gpu in gpus if gpu["state"] != "waiting"]


def test_everybody_sees_since_when_a_gpu_is_idle_and_its_owner_hears_who_waits(box, two_users):
    hold = box.hold("--name", "exp", "--notify", "cat >> events")
    job = box.job(0)
    hold.until(lambda status: [bool(gpu["idle_since"]) for gpu in status["gpus"]] == [False, True])
    shell = Shell(box, "bash", "exp")
    box.start("--count", "1", "--wait", user=BOB).reaches("queued")
    words = "for a GPU that exp keeps idle; give one back with `keep-gpu resize exp --count 1`"
    hold.says(words)
    shell.says(f"{BOB} waits for a GPU")
    job.kill()
    steadily(lambda: hold.err.count(words) == 1, 2)
    events = map(json.loads, (box.folder / "events").read_text().splitlines())
    assert [each["event"] for each in events].count("wanted") == 1


@BOTH_VENDORS
def test_a_hold_gives_way_and_has_its_card_back_before_the_next_waiter(box, two_users, vendor):
    hold = box.hold(
        "--gpus", "0", "--vram", "70GiB", "--give-way", "1s", "--name", "exp", *QUICK, user=ALICE
    )
    on_0 = ("--gpus", "0", "--wait", *QUICK)
    first = box.start("run", *on_0, *box.job_argv(gib=75), user=BOB).says("started")
    assert (hold.status["phase"], hold.status["state"]) == ("queued", "waiting")
    second = box.start("run", *on_0, *box.job_argv(gib=75), user=BOB).reaches("queued")
    submit(box, "mine", "--hold", "exp", user=ALICE)
    first.kill()
    until(lambda: started(box) == ["mine"])
    assert (second.out, box.used()[0] > 70 * GIB) == ("", True)
    finish(box, "mine")
    second.says("started")
    second.kill()
    hold.reaches("holding")


def test_two_holds_give_way_to_one_waiter_together_and_not_to_each_other(box, two_users):
    for name, gpu in zip("ab", "01", strict=True):
        box.hold("--gpus", gpu, "--give-way", "1s", "--name", name, *QUICK, user=ALICE)
    waiter = box.hold("--count", "2", "--wait", "--give-way", "1s", "--name", "c", *QUICK, user=BOB)
    steadily(lambda: waiter.status["phase"] == "holding", 4)
    box.run("wait", "a", user=ALICE)
    assert (cards(box, "a"), cards(box, "b"), cards(box, "c")) == ([0], [], [1])


def test_the_admin_can_set_it_and_a_shell_says_why_it_has_no_gpu(box, two_users):
    (limits := box.folder / "limits.toml").write_text('give-way = "1s"')
    box.env["KEEP_GPU_LIMITS"] = str(limits)
    box.run("start", "--give-way", "1h", expect=77)
    box.hold("--gpus", "0", "--name", "exp", *QUICK)
    shell = Shell(box, "bash", "exp")
    waiter = box.start("run", "--gpus", "0", "--wait", *QUICK, "sleep", "170", user=BOB).reaches(
        "lent"
    )
    shell.says("has given way")
    assert shell.card() is None
    waiter.kill()
    shell.says("has 1 GPU now")
    assert shell.card() == 0


@inside
def test_start_takes_one_gpu_unless_told(box):
    for options, count in [([], 1), (["--gpus", "all"], 2)]:
        assert len(box.run("start", *options, "--json").json["gpus"]) == count
        box.run("stop", "--all")
    assert len(keep_gpu.start().status().gpus) == 1


@pytest.mark.box(gpus=1)
@pytest.mark.parametrize("hold", [[], ["--hold", "exp"]], ids=["own", "borrowed"])
@pytest.mark.parametrize("uses_gpu", [False, True])
def test_a_leftover_keeps_its_card_from_a_waiter_only_while_it_uses_it(box, hold, uses_gpu):
    (box.folder / "sitecustomize.py").write_text(SOON_DORMANT)
    box.env["PYTHONPATH"] = f"{box.folder}:{box.env['PYTHONPATH']}"
    if hold:
        box.hold("--name", "exp")
    left = box.job_argv() if uses_gpu else ["sleep", "170"]
    run = box.run("run", *hold, "--name", "j", "sh", "-c", '"$@" >/dev/null & echo $!', "sh", *left)
    leftover = processes.find(int(run.out))
    waiter = box.start("run", *hold, "--wait", *([] if hold else QUICK), "true")
    if uses_gpu:
        steadily(lambda: waiter.alive, 3)
    else:
        assert (waiter.code, leftover.has_ended()) == (0, False)
        until(lambda: "j" not in box.holds())
    box.run("stop", "j")
    assert (leftover.has_ended(), waiter.code) == (True, 0)


@pytest.mark.box(gpus=1)
def test_next_goes_before_its_owners_jobs_on_a_hold(box):
    box.hold("--name", "exp")
    for name, *options in [["first"], ["a"], ["b"], ["quick", "--next"]]:
        submit(box, name, "--hold", "exp", *options)
    assert box.holds()["exp"]["waiting_jobs"] == 3
    for name in ("a", "b", "quick", "first"):
        finish(box, name)
    box.run("wait", "b")
    assert started(box) == ["first", "quick", "a", "b"]


@pytest.mark.box(gpus=1)
def test_next_goes_before_nobody_elses(box, two_users):
    (box.folder / "order").touch()
    (box.folder / "order").chmod(0o666)
    hold = box.hold()
    for name, user, *options in [
        ("b1", BOB),
        ("a1", ALICE),
        ("b2", BOB, "--gpus", "0"),
        ("quick", ALICE, "--next"),
    ]:
        submit(box, name, *QUICK, *options, script="echo $0 >> order", user=user)
    hold.kill()
    until(lambda: len(started(box)) == 4)
    assert started(box) == ["b1", "quick", "b2", "a1"]


def test_a_sweep_of_jobs_on_all_gpus_hears_once_of_count(box):
    box.hold("--name", "exp")
    said = ["--count 1" in submit(box, name, "--hold", "exp").err for name in "abcd"]
    assert said == [False, False, True, False]


def test_of_two_holds_that_each_need_the_others_gpu_the_first_to_give_way_is_served(box, two_users):
    options = ("--count", "2", "--give-way", "1s", "--wait", *QUICK)
    (order := box.folder / "order").touch()
    order.chmod(0o666)
    box.hold("--name", "a", *options, user=ALICE)
    box.hold("--name", "b", *options, user=BOB)
    submit(box, "b1", "--hold", "b", "--count", "1", user=BOB)
    until(lambda: started(box) == ["b1"])
    submit(box, "a1", "--hold", "a", user=ALICE)
    until(lambda: len(cards(box, "a")) == 1)
    submit(box, "b2", "--hold", "b", user=BOB)
    finish(box, "b1")
    until(lambda: started(box) == ["b1", "a1"])
    finish(box, "a1")
    until(lambda: started(box) == ["b1", "a1", "b2"])


def test_a_gpu_that_has_been_free_for_long_still_counts_towards_serving_a_waiter(box, two_users):
    patch = SOON_DORMANT.replace("system import leftovers", "machine import choice")
    patch = patch.replace("leftovers.DORMANT_SECONDS = 2", "choice.LONGEST_KEEP_SECONDS = 0")
    (box.folder / "sitecustomize.py").write_text(patch)
    box.env["PYTHONPATH"] = f"{box.folder}:{box.env['PYTHONPATH']}"
    box.hold("--gpus", "0", "--give-way", "2s", *QUICK, user=ALICE)
    box.start("--count", "2", "--wait", "--name", "b", *QUICK, user=BOB)
    until(lambda: box.holds().get("b", {}).get("phase") == "holding")
