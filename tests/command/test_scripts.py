"""`--json` on the commands that act, errors as JSON, and what people from KeepGPU type."""

import os

import pytest

from keep_gpu import GlobalGPUController, NotObtainedError, UnavailableError
from tests.inside import inside
from tests.support import GIB, UNYIELDING


def test_each_command_gives_the_holds_record_as_status_does(box):
    started = box.run("start", "--gpus", "1", "--name", "exp", "--json").json
    assert started.keys() == box.holds()["exp"].keys()
    assert (started["phase"], started["gpus"][0]["index"]) == ("holding", 1)
    assert box.run("wait", "exp", "--json").json["pid"] == started["pid"]
    assert box.run("extend", "exp", "1h", "--json").json["expires_at"]
    job = box.run("run", "--hold", "exp", "--detach", "--json", "--name", "j", "sleep", "170").json
    assert (job["name"], job["phase"], job["borrows_from"]) == ("j", "lent", "exp")

    def names(*arguments):
        report = box.run("stop", *arguments, "--json").json
        return {
            key: [(each["name"], each["phase"]) for each in report[key]]
            for key in report
            if report[key]
        }

    assert names("--all") == {"draining": [("exp", "draining")], "left_running": [("j", "lent")]}
    assert names("j") == {"stopped": [("j", "ended")]}
    assert box.run("wait", "j", "--json", expect=143).json["outcome"] == "cancelled"


@pytest.mark.parametrize(
    ("line", "kind", "code"),
    [
        ("start --json --count 3", "NeverFitsError", 75),
        ("start --json --vram lots", "SettingsError", 2),
        ("start --no-such-flag --json", "SettingsError", 2),
        ("extend nothing --json", "SettingsError", 2),
        ("stop nothing --json", "SettingsError", 2),
        ("--json status", "SettingsError", 2),
        ("status nothing --json", "SettingsError", 2),
        ("run --detach --json no-such-program", "CannotRunError", 127),
    ],
)
def test_with_json_an_error_is_one_object_too(box, line, kind, code):
    error = box.run(*line.split(), expect=code).json["error"]
    assert (error["kind"], error["exit_code"], bool(error["message"])) == (kind, code, True)


@inside
def test_an_exception_advises_arguments_and_a_command_advises_flags(box):
    box.job(0)
    with pytest.raises(NotObtainedError, match="wait=True") as caught:
        GlobalGPUController(count=2).keep()
    assert "--" not in str(caught.value)
    assert "--wait" in box.run("start", "--count", "2", expect=75).err


@pytest.mark.box(gpus=0)
@inside
def test_so_does_the_one_for_a_machine_without_gpus(box):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    with pytest.raises(UnavailableError, match="simulate=2"):
        GlobalGPUController()


def test_help_is_grouped_by_purpose_and_has_examples(box):
    lines = box.run("--help").out.splitlines()
    assert lines[lines.index("Work in a hold:") + 1].split()[0] == "shell"
    assert {"What to hold:", "Example:"} <= {
        each.strip() for each in box.run("run", "-h").out.splitlines()
    }


def test_job_id_names_a_hold_everywhere(box):
    box.run("start", "--job-id", "exp")
    assert box.run("status", "--job-id", "exp", "--json").json["holds"][0]["name"] == "exp"
    box.run("stop", "--job-id", "exp")


def test_the_first_failure_says_how_long_the_retries_will_take(box):
    box.job(0, gib=70)
    starting = box.start(
        "start", "--gpus", "0", "--vram", "20GiB", "--interval", "300", *UNYIELDING
    )
    starting.says("up to 25 min").says("--max-retries")


@inside
def test_controllers_have_keepgpus_attributes_to_read(box):
    with GlobalGPUController([1, 0], vram_to_keep="2GiB", interval=60, busy_threshold=40) as held:
        assert (held.gpu_ids, held.vram_to_keep, held.interval, held.busy_threshold) == (
            [1, 0],
            2 * GIB,
            60,
            40,
        )
        each_gpu = [
            (each.rank, each.status().held_bytes, each.allocation_status())
            for each in held.controllers
        ]
        assert each_gpu == [(1, 2 * GIB, None), (0, 2 * GIB, None)]
        with pytest.raises(AttributeError):
            held.interval = 1


def test_a_stopped_holds_record_holds_nothing(box):
    box.hold("--gpus", "0", "--name", "exp")
    (gpu,) = box.run("stop", "exp", "--json").json["stopped"][0]["gpus"]
    assert (gpu["state"], gpu["held_bytes"], gpu["own_utilization"]) == ("released", 0, 0)
