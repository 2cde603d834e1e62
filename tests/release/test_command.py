"""Scripts that were written for a release: its flags, variables, exit codes and JSON."""

import json
import re

import pytest

from tests.release import names
from tests.release.names import HOLD, LISTED_GPU, missing
from tests.support import ALICE, until

# A flag that ends in = takes a value.
EVERY_HOLD = """count= vram= name= job-id= note= wait-timeout= settle= share no-share target=
    busy-threshold= util-threshold= interval= max-retries= engine= config="""
LOCAL = f"{EVERY_HOLD} gpus= gpu-ids= notify= simulate="
LASTING = f"{LOCAL} for= idle-timeout= yield-to="
SERVER = "host= port= ledger= allow-host="
OFFERS = "gpu-type= min-vram= min-cuda= max-price= cloud= count= interval= notify= json env-file="
FLAGS = {
    "": f"{LASTING} wait no-wait version install-completion show-completion",
    "start": f"{LASTING} wait no-wait json hosts=",
    "run": f"""{LOCAL} wait no-wait hold= timeout= kill-after= report= detach mask= json need=
        requeue""",
    "shell": f"{LASTING} wait no-wait mask= need= prompt no-prompt",
    "env": "format= mask= need= unset",
    "wait": "timeout= json",
    "logs": "follow -f lines= -n=",
    "history": "since= json failed -n=",
    "status": "json watch -w simulate= job-id= hosts=",
    "stop": "all reason= json job-id= when-done in=",
    "extend": "json",
    "resize": "count= gpus= vram= wait json",
    "rerun": "failed unfinished since= hold= count= need= timeout= dry-run json",
    "limits": "user= json",
    "serve": f"{SERVER} read-only simulate=",
    "usage": "since= until= by= json csv ledger= simulate= hosts=",
    "mcp": "",
    "list-gpus": "json simulate=",
    "doctor": "gpus= json simulate=",
    "service install": f"{LASTING} system user run-as= serve {SERVER}",
    "service print": f"{LASTING} system user run-as= serve {SERVER}",
    "service uninstall": "name= system user serve",
    "service run": LASTING,
    "ray hold": f"""{EVERY_HOLD} for= yield-to= wait no-wait cpus-per-gpu= cpu-bundles= strategy=
        address=""",
    "ray status": "json address=",
    "ray stop": "address=",
    "runpod watch": f"{OFFERS} once",
    "runpod launch": f"{OFFERS} image= command= env= disk= name= wait wait-timeout= dry-run yes -y",
    "runpod pods": "json env-file=",
    "runpod terminate": "yes -y env-file=",
}
VARIABLES = """GPUS GPU_IDS COUNT VRAM FOR NAME JOB_ID NOTE WAIT WAIT_TIMEOUT SETTLE SHARE YIELD_TO
    TARGET BUSY_THRESHOLD UTIL_THRESHOLD INTERVAL MAX_RETRIES ENGINE SIMULATE IDLE_TIMEOUT"""

DEFAULTS = """vram=1GiB interval=1 util-threshold=25 target=30 max-retries=5
    engine=auto settle=5s"""


def notified(box, name):
    """That event, once `cat >> events` has written it."""
    text = "".join(path.read_text() for path in box.folder.glob("events"))
    events = map(json.loads, text.split("\n")[:-1])
    return next((event for event in events if event["event"] == name), None)


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("command", FLAGS)
def test_flags(box, command):
    """The whole line is parsed before help is shown, and then nothing runs."""
    flags = [each if each[0] == "-" else f"--{each}" for each in FLAGS[command].split()]
    words = [word for each in flags for word in each.replace("=", " ?").split()]
    box.run(*command.split(), "-h", "--help", "--debug", *words)


@pytest.mark.box(gpus=0)
def test_help_does_not_excuse_an_unknown_flag(box):
    """Or `test_flags` would prove nothing."""
    box.run("start", "-h", "--help", "--no-such-flag", expect=2)


@pytest.mark.box(gpus=0)
def test_defaults(box):
    options = re.split(r"\n  (?=-)", box.run("start", "--help").out)
    for name, value in (each.split("=") for each in DEFAULTS.split()):
        (text,) = [
            " ".join(each.split()) for each in options if re.match(rf"(\S+, )?--{name} ", each)
        ]
        assert f"Default: {value}." in text


@pytest.mark.box(gpus=0)
def test_variables(box):
    """One that is no longer read would be ignored, and the hold would end well."""
    (box.folder / "brief.toml").write_text('simulate = 1\nfor = "0.01s"\n')
    box.env["KEEP_GPU_CONFIG"] = "brief.toml"
    box.run()
    for name in VARIABLES.split():
        box.env[f"KEEP_GPU_{name}"] = "?" * 100_000
        box.run(expect=2)
        del box.env[f"KEEP_GPU_{name}"]


def test_exit_codes(box):
    box.run("--for", "0.01s")
    box.run("stop", "absent", expect=2)
    box.run("--vram", "1TiB", expect=75)
    box.run("run", "--gpus", "0", "--", "sh", "-c", "exit 7", expect=7)
    box.run("run", "--gpus", "0", "--timeout", "0.1", "--", "sleep", "170", expect=124)
    box.run("run", "--gpus", "0", "--", "no-such-program", expect=127)
    box.run("run", "--gpus", "0", "--", "/dev/null", expect=126)
    box.run("--gpus", "0", env={"GPUSIM_STATE": "/absent"}, expect=69)
    hold = box.hold("--gpus", "0", "--name", "a")
    assert box.start("run", "--gpus", "0", "--wait", "true").reaches("queued").send(15).code == 143
    box.machine.fault("lost", 0)
    assert hold.code == 1


def test_json_keys(box):
    doctor = box.start("doctor", "--simulate", "1", "--json")  # takes seconds, so runs meanwhile
    box.run("run", "--gpus", "0", "--report", "report.json", "--", "true")
    box.run("start", "--gpu-ids", "1", "--job-id", "a", env={"KEEP_GPU_NOTIFY": "cat >> events"})
    report = json.loads((box.folder / "report.json").read_text())
    hold, event = box.holds()["a"], until(lambda: notified(box, "obtained"))
    gpu = box.run("list-gpus", "--json").json["gpus"][1]
    assert doctor.code in (0, 1)  # on a busy machine it may miss its target
    trial = """engine gpu skipped asked_bytes taken_bytes returned_bytes left_bytes
        target_utilization mean_utilization idle_watts working_watts problems"""
    masks = "ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER"
    for keys, found in [
        (HOLD, hold),
        (names.HELD_GPU, hold["gpus"][0]),
        (LISTED_GPU, gpu),
        (names.PROCESS, gpu["processes"][0]),
        (names.CLAIM, gpu["claims"][0]),
        (names.EVENT, event),
        (names.HELD_GPU, event["gpus"][0]),
        (names.JOB_REPORT, report),
        (names.GPU_REPORT, report["gpus"]["0"]),
        ("ok error advice simulated versions masks gpus engines", doctor.json),
        ("keep_gpu python system torch nvidia_ml_py pyrsmi", doctor.json["versions"]),
        (masks, doctor.json["masks"]),
        (LISTED_GPU, doctor.json["gpus"][0]),
        (trial, doctor.json["engines"][0]),
    ]:
        assert not missing(keys, found)
    assert (report["version"], report["outcome"], report["exit_code"]) == (1, "completed", 0)


def test_json_of_a_holds_life(box):
    def answer(*arguments, **options):
        return box.run(*arguments, "--json", **options).json

    started = answer("start", "--gpus", "0", "--name", "a", "--notify", "cat >> events")
    extended, held = answer("extend", "a", "1h"), answer("wait", "a")
    submit = ["run", "--detach", "--json", "--name", "j", "sleep", "170"]
    job = box.run(*submit, env={"KEEP_GPU_HOLD": "a"}).json
    assert (job["for_job"], job["borrows_from"]) == (True, "a")
    everything = answer("stop", "--all")
    (draining,), (left,) = everything["draining"], everything["left_running"]
    assert (draining["name"], left["name"], everything["stopped"]) == ("a", "j", [])
    (stopped,) = answer("stop", "j", "--reason", "why")["stopped"]
    for each in (started, extended, held, job, draining, left, stopped):
        assert not missing(HOLD, each) + missing(names.HELD_GPU, each["gpus"][0])

    event = until(lambda: notified(box, "ended"))
    assert (missing(names.EVENT, event), event["cause"]) == ([], "stopped")
    results = answer("wait", "a", "j", expect=143)["results"]
    listed = answer("history", "--since", "1d")["history"]
    for records in (results, listed[::-1]):
        assert [(each["name"], each["kind"]) for each in records] == [("a", "hold"), ("j", "job")]
        assert not missing(names.RECORD, records[0]) + missing(names.RECORD, records[1])
        assert not missing(names.JOB_RECORD, records[1])
        assert not missing(names.JOB_REPORT, records[1]["report"])
        assert not missing(names.GPU_REPORT, records[1]["gpus"]["0"])
    (again,) = answer("rerun", "j", "--dry-run")["jobs"]
    assert not missing("name hold command", again)
    error = answer("wait", "absent", expect=2)["error"]
    assert (error["kind"], error["exit_code"], bool(error["message"])) == ("SettingsError", 2, True)


def test_the_events_of_a_hold_and_its_jobs(box):
    notify = ["--notify", 'cat >> events; echo "$KEEP_GPU_MESSAGE" >> messages']
    box.run("start", "--gpus", "0", "--name", "a", *notify)
    assert not missing(HOLD, box.run("resize", "a", "--count", "2", "--json").json)
    box.run("run", "--hold", "a", "--detach", "--need", "1GiB", "--name", "j", "sleep", "170")
    assert not missing(names.LOAN, box.holds()["a"]["loans"][0])
    box.run("stop", "j")
    assert not missing(
        f"{names.ANY_EVENT} {names.JOB_RECORD}", until(lambda: notified(box, "job_ended"))
    )
    emptied = until(lambda: notified(box, "queue_empty"))
    assert not missing(f"{names.ANY_EVENT} hold jobs tally", emptied)

    waiter = box.start("--gpus", "0", "--name", "b", "--wait-timeout", "2", *notify)
    assert not missing(names.ASKED, waiter.reaches("queued").status["asked"])
    assert until(lambda: notified(box, "gave_up"))["cause"] == "not_obtained"
    box.machine.fault("lost", 1)
    until(lambda: notified(box, "lost"))
    assert not missing(HOLD, box.run("stop", "a", "--in", "1h", "--json").json["scheduled"][0])
    box.run("stop", "a")
    for name in ("obtained", "resized", "gave_up", "lost", "expiring", "ended"):
        event = until(lambda name=name: notified(box, name))
        assert not missing(names.EVENT, event)
        until(lambda event=event: event["message"] in (box.folder / "messages").read_text())


def test_the_events_of_an_unused_hold(box):
    box.run("start", "--gpus", "0", "--idle-timeout", "2s", "--notify", "cat >> events")
    assert not missing(names.EVENT, until(lambda: notified(box, "idle")))
    assert until(lambda: notified(box, "ended"))["cause"] == "idle"


def test_the_event_of_another_users_arrival(box, two_users):
    box.hold("--gpus", "0", "--name", "a", "--notify", "cat >> events")
    box.job(user=ALICE)
    event = until(lambda: notified(box, "taken"))
    assert not missing(names.EVENT, event)
    assert not missing(names.OTHER_USER, event["gpus"][0]["other_users"][0])
    box.run("stop", "a", user=ALICE, expect=77)
