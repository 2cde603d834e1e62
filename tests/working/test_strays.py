"""Work stays off other people's cards, although scripts, launchers and cells set the mask."""

import logging
import multiprocessing
import os
import shlex
import subprocess
import sys

import pytest

import keep_gpu
from tests.inside import inside
from tests.support import ALICE, BOB, GIB, until
from tests.working.shells import AMD, BOTH_VENDORS, Shell

pytestmark = pytest.mark.box(gpus=3)

# ROCr's mask cannot be left by way of HIP's, so there the script has to replace that one.
SCRIPT = "unset HIP_VISIBLE_DEVICES; export CUDA_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=0; {}"


def script(box, **shape):
    return ["sh", "-c", SCRIPT.format(shlex.join(map(str, box.job_argv(**shape))))]


@BOTH_VENDORS
@pytest.mark.parametrize("bob", ["holds", "works"])
def test_a_job_on_another_users_card_is_ended(box, two_users, vendor, bob):
    theirs = box.hold("--gpus", "0", user=BOB) if bob == "holds" else box.job(0, user=BOB)
    run = box.run("run", "--gpus", "1,2", "--name", "j", *script(box), expect=143, user=ALICE)
    cause = f"the job went to GPU 0, which it was not given and which is {BOB}'s"
    assert cause in run.err
    assert "VISIBLE_DEVICES=1,2" in run.err
    (record,) = box.run("history", "--json", user=ALICE).json["history"]
    assert (record["outcome"], record["error"].startswith(cause)) == ("failed", True)
    assert [each["pid"] for each in box.gpu(0)["processes"]] == [theirs.pid]


def test_such_a_job_fails_even_if_it_ends_in_good_order(box, two_users):
    box.job(0, user=BOB)
    argv = script(box)
    argv[-1] = f"trap 'exit 0' TERM; {argv[-1]} & wait"
    box.run("run", "--gpus", "1", *argv, expect=1, user=ALICE)


def test_on_a_free_card_it_goes_on_whoever_comes_later_and_the_history_says_so(box, two_users):
    run = box.start("run", "--gpus", "1", *script(box, seconds=3), user=ALICE)
    run.says("went to GPU 0")
    box.job(0, user=BOB)
    assert run.code == 0
    assert "completed, strayed to GPU 0" in box.run("history", user=ALICE).out


@BOTH_VENDORS
def test_a_shell_hears_at_once_and_status_has_both_numbers(box, two_users, vendor):
    box.job(0, user=BOB)
    box.hold("--gpus", "1", "--name", "exp")
    (box.folder / "train.sh").write_text(script(box)[-1])
    shell = Shell(box, "bash", "exp")
    shell.do(f"{sys.executable} -m keep_gpu status")
    assert "1 cuda:0" in shell.screen
    shell.type("sh train.sh\r").shows("went to GPU 0")
    assert len(box.gpu(0)["processes"]) == 2  # it is not ours to end


@inside
def test_a_notebook_hears_at_once_of_its_own_programs_alone(box):
    heard = []
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("keep_gpu").addHandler(handler)
    subprocess.run(
        ["sh", "-c", f"{shlex.join(map(str, box.job_argv(2)))} >/dev/null &"], check=True
    )
    until(lambda: box.used()[2])
    keep_gpu.use("nb", gpu_ids=[1])
    box.spawn(*script(box))
    until(lambda: heard)
    assert len(heard) == 1
    assert "went to GPU 0" in heard[0]


def allocate(index):
    import torch

    torch.empty(GIB, dtype=torch.uint8, device=f"cuda:{index}")
    return torch.cuda.device_count()


@pytest.mark.parametrize("vendor", [pytest.param("nvidia", marks=pytest.mark.box(torch=True)), AMD])
@inside
def test_workers_that_are_forked_after_use_find_the_gpus(box, vendor):
    keep_gpu.use("nb", gpu_ids=[1, 2])
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert workers.map(allocate, [0, 1], 1) == [2, 2]
        assert not box.gpu(0)["processes"]


@inside
def test_using_a_hold_again_puts_back_the_mask_that_a_cell_has_replaced(box):
    keep_gpu.use("nb", gpu_ids=[1])
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    keep_gpu.use("nb")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
