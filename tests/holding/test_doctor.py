from dataclasses import replace

import pytest

from keep_gpu import doctor
from tests.support import CONTEXT, MIB, until


@pytest.mark.box(torch=True, sample_ms=1000)
def test_doctor_tries_each_engine_on_a_free_gpu(box):
    box.job(0)
    running, boosts = box.start("doctor", "--json", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}), {}

    def has_ended():
        boosts.update({each["pid"]: each["boost"] for each in box.gpu(1)["processes"]})
        return not running.alive

    until(has_ended, 120)
    assert (running.code, list(boosts.values())[-2:]) == (0, [False, True]), running.err
    report = running.json
    assert report["handover"] == "won"
    assert box.run("history", "--json").json == {"history": []}
    assert (report["ok"], report["versions"]["cuda_driver"]) == (True, "13.0")
    assert report["masks"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    seen = [(e["engine"], e["gpu"], e["taken_bytes"], e["left_bytes"]) for e in report["engines"]]
    assert seen == [("driver", 1, 256 * MIB, 0), ("torch", 1, 256 * MIB, CONTEXT)]
    extra_watts = [each["working_watts"] - each["idle_watts"] for each in report["engines"]]
    assert (extra_watts[0], extra_watts[1] > 50, report["advice"]) == (0, True, [])


@pytest.mark.box(faults=["old-driver"])
def test_doctor_says_when_a_newer_driver_would_save_power(box):
    (box.folder / "torch.py").write_text("raise ImportError('left out, as it is slow')")
    assert "From 580.105.08 on" in box.run("doctor").out


@pytest.mark.box(amd=True)
def test_doctor_fails_when_utilization_is_off(box):
    running = box.start("doctor").says("Holding")
    until(lambda: any(hold["phase"] == "holding" for hold in box.holds().values()))
    box.job(0, duty=1, gib=0)
    assert running.code == 1
    assert "instead of 30%" in running.out
    assert "so the memory is freed first" in running.out


def test_doctor_reports_what_it_can_without_a_gpu_to_try(box):
    none = box.run("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""}, expect=69).json
    assert (none["ok"], none["masks"]["CUDA_VISIBLE_DEVICES"], none["gpus"]) == (False, "", [])
    box.job(0)
    assert "no free GPU" in box.run("doctor", "--gpus", "0", expect=75).err


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        ({"taken_bytes": 0}, "0 B was taken"),
        ({"returned_bytes": MIB}, "only 1 MiB came back"),
        ({"left_bytes": CONTEXT}, "500 MiB was left"),
        ({"taken_bytes": None}, "memory cannot be checked"),
        ({"mean_utilization": None}, "utilization cannot be checked"),
    ],
)
def test_each_figure_can_fail_the_check(seen, words):
    figures = {"taken_bytes": 256 * MIB, "returned_bytes": 756 * MIB, "left_bytes": 0}
    good = doctor.Trial(engine="driver", gpu=0, mean_utilization=31, **figures)
    assert doctor.problems(good) == []
    assert words in doctor.problems(replace(good, **seen))[0]


@pytest.mark.gpu
@pytest.mark.box(gpus=0)
def test_doctor_passes_on_this_hardware(box):
    assert box.run("doctor", "--json").json["ok"]
