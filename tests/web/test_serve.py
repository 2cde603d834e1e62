"""`keep-gpu serve` over HTTP."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keep_gpu.ledger import queries
from tests.support import ALICE, BOB, GIB, KEEP_GPU, until
from tests.web.served import Served


def test_it_shows_everybody_without_a_context_or_their_arguments(two_users, box):
    server = Served(box, "--read-only", user=ALICE)
    box.hold("--gpus", "0", "--vram", "20GiB", "--name", "exp", user=ALICE)
    job = box.spawn(*box.job_argv(1, 70), "--comm", "notebook", user=BOB).says("started")
    server.sees_gpus("idle", "used")
    held, taken = server.sees(lambda now: now["gpus"][0]["utilization"] > 10)["gpus"]
    assert held["real_utilization"] == 0
    assert [(each["hold"], each["uid"], each["held_bytes"]) for each in held["claims"]] == [
        ("exp", ALICE, 20 * GIB)
    ]
    assert [(each["pid"], each["uid"], each["name"]) for each in taken["processes"]] == [
        (job.pid, BOB, "notebook")
    ]
    assert taken["watts"] >= 75
    assert "--gib" not in server.get("/api/snapshot").text
    assert not any(box.use_of(server.process.pid, gpu) for gpu in (0, 1))
    assert server.get("/health").json["ok"]
    assert "read-only" in server.act("/exp/stop").json["error"]

    server.stop()
    rows = box.run("usage", "--json", "--ledger", server.ledger, user=BOB).json["usage"]
    by_user = {int(row["user"]): row for row in rows}
    assert by_user[ALICE]["idle_seconds"] == by_user[ALICE]["held_seconds"] > 0
    assert by_user[ALICE]["busy_seconds"] == by_user[BOB]["held_seconds"] == 0
    assert by_user[BOB]["used_seconds"] > 0


def test_a_job_on_a_hold_is_use_and_a_desktop_is_not(box):
    desktop = ["--graphics", "--compute", "--comm", "Xorg"]
    box.spawn(*box.job_argv(1, 0), *desktop).says("started")
    box.hold("--gpus", "0", "--name", "exp")
    server = Served(box)
    first = server.sees_gpus("idle", "free")
    later = server.sees(lambda now: now["taken_at"] > first["taken_at"])
    assert later["gpus"][1]["activity"] == "free"  # also between the full readings
    box.start("run", "--hold", "exp", *box.job_argv(duty=0.9)).says("started")
    server.sees(
        lambda now: len(now["gpus"][0]["claims"]) == 2 and now["gpus"][0]["real_utilization"]
    )
    server.stop()
    report = queries.report(by="hold", ledger=server.ledger)
    (row,) = (each for each in report.usage if each.held_seconds)
    assert (row.hold, row.held_seconds) == ("exp", report.observed_seconds)
    assert 0 < row.used_seconds < row.held_seconds


@pytest.mark.box(gpus=3)
def test_it_observes_the_whole_machine_and_holds_only_within_its_mask(box):
    listed = box.run("list-gpus", "--json").json["gpus"]
    box.hold("--gpus", "0", "--name", "exp")
    server = Served(box, env={"CUDA_VISIBLE_DEVICES": "2"})
    assert [gpu["uuid"] for gpu in server.sees(bool)["gpus"]] == [gpu["uuid"] for gpu in listed]
    assert "CUDA_VISIBLE_DEVICES" in server.act("", {"gpus": "1"}).json["error"]
    first = server.act("", {"count": 1, "name": "any"}).json["hold"]
    assert [gpu["uuid"] for gpu in first["gpus"]] == [listed[2]["uuid"]]
    box.run("stop", "any")
    assert server.act("", {"gpus": "2", "name": "mine"}).status == 201
    wanted = [("exp", 0), ("mine", 2)]
    server.sees(lambda now: [(row["name"], row["index"]) for row in now["rows"]] == wanted)
    server.sees_gpus("idle", "free", "idle")
    server.stop()
    rows = queries.report(by="gpu", ledger=server.ledger).usage
    assert {row.gpu for row in rows if row.held_seconds} == {0, 2}


def test_only_the_token_acts_and_only_on_its_users_holds(two_users, box):
    box.hold("--gpus", "1", "--name", "bobs", user=BOB)
    server = Served(box)  # as root, who could stop anything
    started = server.act("", {"gpus": "0", "name": "mine", "for": "1h"})
    assert (started.status, started.json["hold"]["uid"]) == (201, 0)

    program = """import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
for method, path in [("GET", "/api/snapshot"), ("POST", "/api/holds/mine/stop")]:
    connection.request(method, path)
    reply = connection.getresponse()
    print(reply.status, len(reply.read()) > 0)"""
    bob = box.spawn(sys.executable, "-c", program, server.port, user=BOB)
    assert (bob.code, bob.out) == (0, "200 True\n403 True\n")
    for path in ("", "/mine/stop", "/mine/stop-when-done", "/mine/extend"):
        assert server.act(path, {"by": "1h"}, Authorization="Bearer wröng").status == 403
        assert server.act(path, {"by": "1h"}, Origin="http://127.0.0.1:1").status == 403
    for path in ("/api/defaults", "/api/holds/mine"):
        assert server.get(path).status == 403
    assert server.act("/bobs/stop").status == server.act("/bobs/stop-when-done").status == 403
    assert server.act("", {"gpus": "1"}).status == 409
    assert "no field 'notify'" in server.act("", {"notify": "true"}).json["error"]
    assert "ambiguous" in server.act("", {"vram": 20}).json["error"]
    assert server.act("", {"note": "x" * 20_000}).status == 413

    visible = [server.process.err, (box.folder / "keep-gpu/mine.log").read_text()]
    for pid in (server.process.pid, started.json["hold"]["pid"]):
        visible += [Path(f"/proc/{pid}/{name}").read_text() for name in ("cmdline", "environ")]
    visible += [server.get(path).text for path in ("/", "/api/snapshot", "/metrics")]
    assert server.token not in "".join(visible)

    extended = server.act("/mine/extend", {"by": "1h"}).json["hold"]
    assert extended["expires_at"] > started.json["hold"]["expires_at"]
    assert server.act("/mine/stop").json["result"] == "stopped"
    assert list(box.holds()) == ["bobs"]


@pytest.mark.box(gpus=0)
def test_a_request_that_comes_again_meanwhile_gets_the_same_answer(box):
    server = Served(box, "--simulate", "2")
    with ThreadPoolExecutor() as pool:
        answers = [each.json for each in pool.map(server.act, ["?id=1"] * 3, [{"count": 1}] * 3)]
    (name,) = box.holds()
    assert [each["hold"]["name"] for each in answers] == [name] * 3
    assert sum("repeated" in each for each in answers) == 2
    assert server.act(f"/{name}/stop?key=another").status == 409
    assert server.act(f"/{name}/stop?id=1&key={answers[0]['key']}").json["result"] == "stopped"


@pytest.mark.box(gpus=0)
def test_hosts_origins_and_bad_requests(box):
    server = Served(box, "--simulate", "1", "--allow-host", "wall.example")
    for host in ("localhost:1", "127.0.0.1", "[::1]:8765", "Wall.Example"):
        assert server.get("/health", Host=host).status == 200
    for host in ("other.example", "localhost.other.example", "192.0.2.1", "[", ""):
        assert server.get("/health", Host=host).status == 400
    for origin in ("null", "http://other.example", "http://wall.example.other.example", "http://["):
        assert server.get("/api/snapshot", Origin=origin).status == 403
    assert server.get("/api/snapshot", Origin="https://wall.example:8443").status == 200
    neighbour = {"Origin": "http://wall.example:9999", "Host": f"wall.example:{server.port}"}
    assert server.get("/api/snapshot", **neighbour).status == 403
    headers = server.get("/").headers
    assert headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'self'" in headers["Content-Security-Policy"]
    assert "did you mean 'since'" in server.get("/api/usage?snce=1d").json["error"]
    assert server.get("/api/timeline?span=year").status == 400
    assert server.get("/absent").json == {"error": "Not Found"}

    again = ["serve", "--simulate", "1", "--port"]
    assert "give a --port" in box.run(*again, server.port, expect=69).err
    assert "is writing" in box.run(*again, "0", expect=69).err
    assert "--port" in box.run(*again, "70000", expect=2).err


@pytest.mark.box(gpus=0)
def test_pretend_holds_show_and_their_record_survives_a_kill(box):
    box.hold("--simulate", "2", "--gpus", "1", "--vram", "20GiB", "--name", "exp")
    server = Served(box, "--simulate", "2")
    gpu = server.sees_gpus("free", "idle")["gpus"][1]
    assert (gpu["free_bytes"], gpu["real_utilization"], gpu["watts"]) == (60 * GIB, 0, None)
    until(lambda: queries.report(ledger=server.ledger).usage)
    assert server.get("/api/usage?by=gpu").json["observed_seconds"] > 0
    assert server.get("/api/usage?since=&until=&by=").json["by"] == "user"
    server.process.send(signal.SIGKILL)
    assert server.ledger.name == "ledger-simulated.db"
    report = box.run("usage", "--json", "--by", "hold", "--ledger", server.ledger).json
    (row,) = report["usage"]
    assert (report["simulated"], row["hold"], row["energy_joules"]) == (True, "exp", None)
    assert row["idle_seconds"] > 0
    Served(box, "--simulate", "2").stop()


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("logging", [">serve.log 2>&1", "2>&1 | tee serve.log"])
def test_the_token_stays_out_of_a_log_that_others_can_read(box, logging):
    log = box.folder / "serve.log"
    log.touch()
    log.chmod(0o644)
    box.spawn("sh", "-c", f'"$@" serve --simulate 1 --port 0 {logging}', "sh", *KEEP_GPU)
    until(lambda: "\nhttp" in log.read_text(), what=log.read_text)
    (private,) = box.folder.glob("keep-gpu/serve-*.url")
    assert str(private) in log.read_text()
    assert private.read_text().strip().partition("#token=")[2] not in log.read_text()
    assert os.stat(private).st_mode & 0o077 == 0


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("arguments", ["--help", "status", "service print --serve --user"])
def test_other_commands_load_none_of_its_libraries(box, arguments):
    imports = box.run(*arguments.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).err.split()
    assert "typer" in imports
    assert not {"starlette", "uvicorn", "prometheus_client", "sqlite3"} & {*imports}


def test_there_is_no_token_beyond_loopback(box, two_users):
    argv = ["unshare", "--net", *KEEP_GPU, "serve", "--host", "0.0.0.0", "--port", "0"]
    server = box.spawn(*argv).says("http://", 2)
    assert ("token" in server.out, "read-only" in server.err) == (False, True)
