"""Daemons that live on a card occupy nothing."""

import sys

import pytest

from tests.support import GIB

pytestmark = pytest.mark.box(gpus=1)


def mps_server(box):
    return box.spawn(sys.executable, "gpusim.py", "mps-server", "--gpu", "0").says("started")


def renderer(box, name, gib):
    argv = [*box.job_argv(gib=gib), "--graphics", "--compute", "--comm", name]
    return box.spawn(*argv).says("started")


def test_idle_daemons_block_nobody(box):
    mps_server(box)
    renderer(box, "gnome-remote-desktop-daemon", 0.15)
    assert box.run("list-gpus", "--json").json["gpus"][0]["free"]
    box.run("run", "true")


@pytest.mark.parametrize("occupant", ["client", "renderer"])
def test_an_mps_client_or_a_job_that_also_renders_is_an_occupant(box, occupant):
    mps_server(box)
    job = box.job() if occupant == "client" else renderer(box, "python", 4)
    assert "taken by you" in box.run("run", "true", expect=75).err
    assert f"pid {job.pid}" in box.run("list-gpus").out


def test_a_job_whose_name_only_begins_like_a_desktops_is_an_occupant(box):
    job = box.spawn(*box.job_argv(gib=1), "--comm", "sunshine_fcst").says("started")
    assert "taken by you" in box.run("run", "true", expect=75).err
    assert f"pid {job.pid}" in box.run("list-gpus").out


def test_a_hold_does_not_yield_for_ever_to_a_server_that_a_job_has_left_behind(box):
    hold = box.hold("--yield-to", "anyone", "--settle", "0.1")
    mps_server(box)
    job = box.job()
    hold.has_gpu("yielded")
    job.kill()
    assert hold.has_gpu("working").status["gpus"][0]["held_bytes"] == GIB
