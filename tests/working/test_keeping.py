"""With no option, the card is its owner's from the first second to the last."""

import os
import shlex
import signal
import sys

import pytest

from keep_gpu.system import processes
from tests.jobs.test_handover import gated, go
from tests.support import ALICE, BOB, GIB, KEEP_GPU, ROOT, holds_about, steadily, until
from tests.working.shells import AMD, Shell

pytestmark = pytest.mark.box(gpus=1)

VENDORS = pytest.mark.parametrize(
    "vendor", [pytest.param("nvidia", marks=pytest.mark.box(torch=True)), AMD]
)
HOLD = ("--vram", "70GiB", "--name", "exp")
QUICKEST = (sys.executable, ROOT / "benchmarks/quickest_job.py", 70 * GIB)
# It loads its data, and then sizes itself by what is free, as JAX and vLLM do.
TRAIN = """
import os, time, torch
torch.cuda.is_available()
print("waiting for go", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
free, _ = torch.cuda.mem_get_info()
x = torch.empty(70 * 2**30, dtype=torch.uint8, device="cuda")
print(f"trained with {free // 2**30} GiB", flush=True)
"""
RIVAL = """
import sys, time
from pathlib import Path
import gpusim
machine = gpusim.Machine(Path("gpusim.state"), {})
print("polling", flush=True)
while machine.report()["gpus"][0]["used_bytes"] > 2**30:
    time.sleep(0.01)
gpusim.job(0, 60, 0, 170)
"""


def keeps(box, gib):
    until(lambda: holds_about(box.used()[0], gib * GIB), what=lambda: box.gpu(0))


def rival(box):
    """Another user's script, which takes the card as soon as it looks empty."""
    return box.spawn(sys.executable, "-c", RIVAL, user=BOB).says("polling")


def outlasts(box, script):
    """The script has had its chance, and has not come."""
    began = box.machine.report()["clock"]
    until(lambda: box.machine.report()["clock"] > began + 0.5)
    assert "started" not in script.out
    script.kill()


@VENDORS
@pytest.mark.parametrize("way", ["run --hold", "run --vram", "plain", "use"])
def test_the_memory_is_held_until_the_work_comes_and_is_free_by_then(box, two_users, vendor, way):
    box.machine.fault("slow-arrival", on=not way.startswith("run"))  # only a job can be paused
    if way != "run --vram":
        box.hold(*HOLD, user=ALICE)
    python = [sys.executable, "-c", TRAIN]
    argv = {
        "run --hold": [*KEEP_GPU, "run", "--hold", "exp", *python],
        "run --vram": [*KEEP_GPU, "run", "--vram", "70GiB", *python],
        "plain": python,
        "use": [*python[:2], f"import keep_gpu; keep_gpu.use('exp'){TRAIN}"],
    }[way]
    work = box.spawn(*argv, user=ALICE).says("waiting for go")
    assert box.used()[0] > 70 * GIB
    outlasts(box, rival(box))
    go(box)
    assert work.code == 0, work.err
    assert int(work.out.split()[-2]) >= 78
    if way != "run --vram":
        keeps(box, 70)


@pytest.mark.parametrize("size", ["70GiB", "all"])
def test_each_of_a_jobs_programs_finds_the_card_held_and_gets_it(box, size):
    box.hold("--vram", size, "--name", "exp")
    quickest = shlex.join(map(str, QUICKEST))
    then = "; echo between; until [ -e go ]; do sleep 0.02; done; "
    run = box.start("run", "--hold", "exp", "sh", "-ec", quickest + then + quickest)
    run.says("between")
    until(lambda: box.used()[0] > 70 * GIB)
    go(box)
    assert run.code == 0, run.err


def test_a_job_waits_for_a_lender_that_is_slow_to_free(box):
    hold = box.hold(*HOLD)
    run = box.start("run", "--hold", "exp", *gated(*box.job_argv(gib=70))).says("waiting for go")
    hold.send(signal.SIGSTOP)
    go(box)
    (job,) = until(lambda: [each for each in box.gpu(0)["processes"] if each["pid"] != hold.pid])
    steadily(lambda: processes.find(job["pid"]).stopped, 0.3)
    hold.send(signal.SIGCONT)
    run.says("started")


@pytest.mark.parametrize("why", ["--need=all", "host-pids", "no-processes", "exclusive"])
def test_the_memory_is_freed_first_if_asked_or_if_arrivals_cannot_be_seen(box, why):
    options = [why] if why.startswith("--") else box.machine.fault(why) or []
    box.hold(*HOLD)
    box.start("run", "--hold", "exp", *options, *gated("true")).says("waiting for go")
    assert box.used()[0] < GIB


def test_the_filler_goes_on_beside_a_light_program_and_the_memory_comes_back_at_once(box):
    hold = box.hold(*HOLD, "--settle", "1h")
    program = box.job(gib=1)
    hold.has_gpu("yielded")
    steadily(lambda: box.gpu(0)["utilization"] > 20, 0.5)
    program.kill()
    keeps(box, 70)


def test_two_holds_of_one_user_do_not_yield_to_each_other(box):
    first = box.hold("--vram", "20GiB")
    box.hold("--vram", "20GiB")
    steadily(lambda: box.use_of(first.pid)["bytes"] > 20 * GIB, 1.5)


@VENDORS
@pytest.mark.parametrize(("size", "training"), [("70GiB", 40), ("all", 77)])
def test_a_hold_starts_beside_a_training_and_takes_the_card_after_it(box, vendor, size, training):
    job = box.job(gib=training)
    free = box.gpu(0)["free_bytes"]
    box.run("start", "--gpus", "0", "--vram", size, "--wait", "--name", "exp")
    box.run("wait", "exp")
    assert box.holds()["exp"]["gpus"][0]["reason"].endswith(f"pid {job.pid}")
    assert free - box.gpu(0)["free_bytes"] <= (GIB if training == 40 else 0)
    job.kill()
    until(lambda: box.used()[0] > 70 * GIB and not box.use_of(job.pid))


def test_a_shells_hold_lasts_until_its_last_program_has_ended(box):
    box.machine.fault("slow-arrival")
    shell = Shell(box, "bash", *HOLD)
    job = shlex.join(map(str, gated(*box.job_argv(gib=70))[1:]))
    shell.do(f"nohup {job} >job.out 2>&1 & echo $! >job.pid")
    shell.type("exit\r")
    assert shell.process.code == 0
    steadily(lambda: box.used()[0] > 70 * GIB)
    go(box)
    until(lambda: "started" in (box.folder / "job.out").read_text())
    os.kill(int((box.folder / "job.pid").read_text()), signal.SIGKILL)
    until(lambda: box.used() == [0] and not box.holds())


def test_lending_a_part_frees_only_that_part(box):
    hold = box.hold(*HOLD)
    box.start("run", "--hold", "exp", "--need", "20GiB", *box.job_argv(gib=20)).says("started")
    second = box.start("run", "--hold", "exp", "--need", "20GiB", *gated("true"))
    kept = []
    while "waiting for go" not in second.out and second.alive:
        kept.append(box.use_of(hold.pid)["bytes"])
    assert min(kept) >= 28 * GIB
    assert holds_about(box.use_of(hold.pid)["bytes"], 28 * GIB)


@pytest.mark.parametrize("size", ["70GiB", "all"])
def test_a_hold_also_starts_beside_a_training_under_run(box, size):
    run = box.start("run", *box.job_argv(gib=40)).says("started")
    box.run("start", "--gpus", "0", "--vram", size)
    assert box.used()[0] < 42 * GIB
    run.kill()
    until(lambda: box.used()[0] > 70 * GIB)


def test_a_need_waits_while_a_plain_program_has_its_memory(box):
    box.hold(*HOLD)
    box.machine.fault("slow-arrival")
    program = box.job(gib=60)
    until(
        lambda: (
            "is on a GPU"
            in box.start("run", "--hold", "exp", "--need", "40GiB", "true").says("\n").err
        )
    )
    box.run("run", "--hold", "exp", "--need", "10GiB", "--count", "1", "true")
    job = box.start("run", "--hold", "exp", "--need", "40GiB", "--wait", *box.job_argv(gib=40))
    job.reaches("queued")
    program.kill()
    job.says("started")


def test_what_a_job_leaves_is_not_left_paused(box):
    box.hold(*HOLD)
    hang = f"{sys.executable} gpusim.py fault telemetry-hangs"
    run = box.run(
        "run", "--hold", "exp", "sh", "-c", f"(sleep 0.7; {hang}; exec sleep 170) & echo $!"
    )
    assert not processes.find(int(run.out)).stopped


def test_a_size_that_leaves_no_room_for_a_context_is_warned_of(box):
    box.hold("--vram", "79GiB").says("no room to start")
