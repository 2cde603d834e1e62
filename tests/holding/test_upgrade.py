"""A job may wait for days, and an upgrade in place meanwhile replaces the files beneath it."""

import os
import re
import shutil
import signal

import pytest

import keep_gpu

TORCH, AMD = pytest.mark.box(torch=True), pytest.mark.box(amd=True)


@pytest.mark.parametrize(
    "options",
    [
        "--gpus 0",
        "--hold exp",
        pytest.param("--gpus 0 --engine torch", marks=TORCH),
        pytest.param("--gpus 0", marks=AMD, id="--gpus 0 on AMD"),
        pytest.param("--hold exp", marks=AMD, id="--hold exp on AMD"),
    ],
)
def test_a_waiting_job_needs_no_file_of_the_install_at_its_turn(box, options):
    site, report = box.folder / "site", box.folder / "report.json"
    shutil.copytree(keep_gpu.__path__[0], site / "keep_gpu")
    path = os.pathsep.join(filter(None, [str(site), box.env.get("PYTHONPATH")]))
    if "--hold" in options:
        box.hold("--gpus", "0", "--name", "exp")
        ahead = box.start("run", "--hold", "exp", "sleep", "170").reaches("lent")
    else:
        ahead = box.hold("--gpus", "0")
    arguments = ["run", "--wait", *options.split(), "--report", report, "echo", "ran"]
    job = box.start(*arguments, env={"PYTHONPATH": path}).reaches("queued")

    shutil.rmtree(site)
    ahead.send(signal.SIGTERM)

    assert (job.code, job.out) == (0, "ran\n"), job.err
    assert "keep_gpu" not in job.err  # as in the name of a module or a file that it missed


def test_status_loads_no_engine_and_nothing_of_the_other_vendor(box):
    done = box.run("status", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\w+$", done.err, re.MULTILINE))
    assert "nvml" in imported
    assert not imported & {"driver_engine", "torch_engine", "smi", "sqlite3"}
