"""Clients of a release's HTTP routes, Prometheus metrics and MCP tools."""

import http.client
import json
import os
from contextlib import closing
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from tests.mcp_server.agent import connect
from tests.release import names
from tests.release.names import missing
from tests.release.restore import restore_ledger
from tests.support import GIB, until
from tests.web.served import Served

OF_A_GPU = """readable memory_capacity_bytes memory_used_bytes memory_held_bytes
    real_utilization_ratio power_watts"""
METRICS = {  # the type, and the labels
    "device_info": ("gauge", {"gpu", "uuid", "model", "simulated"}),
    **{name: ("gauge", {"gpu", "uuid"}) for name in OF_A_GPU.split()},
    "held_idle": ("gauge", {"gpu", "uuid", "user"}),
    **{
        f"user_{name}_seconds_total": ("counter", {"user"})
        for name in ("held", "idle", "used", "busy", "asleep", "waited", "waited_on_hold")
    },
    "queue_length": ("gauge", set()),
    "hold_queue_length": ("gauge", set()),
    "ledger_writable": ("gauge", set()),
    "sample_timestamp_seconds": ("gauge", set()),
}
TOOLS = {  # the arguments that are required, and the others
    "list_gpus": ("", ""),
    "status": ("", "name"),
    "start_hold": (
        "",
        "gpus count vram duration name note wait wait_timeout idle_timeout share target",
    ),
    "wait": ("name", "timeout_seconds"),
    "extend": ("name duration", ""),
    "resize": ("name", "count gpus vram wait"),
    "stop": ("name", "reason"),
    "history": ("", "name since limit full"),
    "logs": ("name", "lines"),
    "usage": ("", "since until by limit"),
}
BRIEF = "host taken_at ledger_error gpus rows lines"
DEFAULTS = "gpus count vram for_seconds idle_timeout_seconds name note most_gpus most_seconds"
PROGRESS = "name state advice run variables exports hold record"


def first_event(served, path):
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)) as connection:
        connection.request("GET", path)
        lines = connection.getresponse()
        return json.loads(next(line for line in lines if line.startswith(b"data:"))[5:])


def metrics(served):
    return {
        sample.name.removeprefix("keep_gpu_"): (family.type, set(sample.labels))
        for family in text_string_to_metric_families(served.get("/metrics").text)
        for sample in family.samples
    }


def test_routes_and_metrics(box):
    restore_ledger(box)  # `serve` must find it by itself
    served = Served(box)
    options = {"gpus": "0", "count": 1, "vram": "2GiB", "for": "1h", "note": "why", "wait": True}
    started = served.act("", options | {"name": "a"})
    assert started.status == 201, started.text
    extended = served.act("/a/extend", {"by": "1h"}).json
    served.act("?id=1", {"gpus": "0", "name": "b", "wait": True})
    assert served.act("?id=1", {"gpus": "0", "name": "b", "wait": True}).json["repeated"] is True
    snapshot = served.sees(lambda now: now["lines"] and now["gpus"][0]["processes"])
    gpu, (hold,) = snapshot["gpus"][0], [each for each in snapshot["holds"] if each["name"] == "a"]

    def as_owner(path):
        return served.get(path, Authorization=f"Bearer {served.token}").json

    me, key = as_owner("/api/me"), quote(started.json["key"], safe="")
    usage = served.get("/api/usage?since=2026-01-01&until=2026-03-01&by=hold").json
    for keys, found in [
        ("hold summary key", started.json),
        (names.HOLD, started.json["hold"]),
        (names.HOLD, extended["hold"]),
        (f"{BRIEF} holds", snapshot),
        (f"{BRIEF} holds", first_event(served, "/api/events")),
        (BRIEF, first_event(served, "/api/events/brief")),
        (names.ROW, snapshot["rows"][0]),
        (names.LINE, snapshot["lines"][0]),
        (names.WAITER, snapshot["lines"][0]["waiters"][0]),
        (DEFAULTS, as_owner("/api/defaults")),
        ("hold ended", as_owner(f"/api/holds/a?key={key}")),
        (names.HOLD, hold),
        (names.HELD_GPU, hold["gpus"][0]),
        (names.LISTED_GPU, gpu),
        (names.PROCESS, gpu["processes"][0]),
        (names.CLAIM, gpu["claims"][0]),
        ("user uid", me),
        (names.USAGE, usage),
        (f"hold user {names.FIGURES}", usage["usage"][0]),
        (
            "start until slice_seconds slices estimated gpus",
            served.get("/api/timeline?span=day").json,
        ),
        ("ok taken_at problems", served.get("/health").json),
    ]:
        assert not missing(keys, found)
    assert (hold["note"], me["uid"], served.get("/").status) == ("why", os.getuid(), 200)

    until(lambda: METRICS.keys() <= metrics(served).keys(), what=lambda: metrics(served))
    found = metrics(served)
    for name, (kind, labels) in METRICS.items():
        assert (found[name][0], found[name][1] & labels) == (kind, labels), name

    refusals = {
        400: served.act("/absent/stop"),
        403: served.get("/api/me"),
        409: served.act("", {"gpus": "1", "vram": "1TiB"}),
    }
    for status, reply in refusals.items():
        assert (reply.status, type(reply.json["error"])) == (status, str)
    assert not missing("error field problem", served.act("", {"vram": "lots"}).json)
    assert served.act("/b/stop").json["result"] == "stopped"
    assert not missing("result hold", served.act(f"/a/stop-when-done?key={key}").json)
    ended = until(lambda: as_owner(f"/api/holds/a?key={key}")["ended"])
    assert (ended["served"], type(ended["reason"])) == (True, str)
    assert served.act(f"/a/stop?key={key}").status == 409


def test_mcp_tools(box):
    restore_ledger(box)
    with connect(box) as agent:
        tools = agent.tools()
        for name, (required, optional) in TOOLS.items():
            schema = tools[name].input_schema
            assert not missing(f"{required} {optional}", schema["properties"]), name
            assert {*schema.get("required", ())} <= {*required.split()}, name

        times = {"duration": "1h", "wait_timeout": "1h", "idle_timeout": "1h"}
        options = {"gpus": [1], "count": 1, "vram": "2GiB", "note": "why", "target": 0}
        started = agent.call("start_hold", name="a", wait=True, share=False, **options, **times)
        ready = agent.call("wait", name="a", timeout_seconds=30)
        assert (ready["state"], ready["hold"]["gpus"][0]["held_bytes"]) == ("ready", 2 * GIB)
        assert (ready["variables"]["KEEP_GPU_HOLD"], bool(ready["exports"])) == ("a", True)
        gpu = agent.call("list_gpus")["gpus"][1]
        (hold,) = agent.call("status", name="a")["holds"]
        extended = agent.call("extend", name="a", duration="1h")
        resized = agent.call("resize", name="a", vram="3GiB")
        assert box.spawn("sh", "-c", f"{ready['run']} sh -c 'exit 7'").code == 7
        history = agent.call("history", since="1d", limit=1)
        ended = agent.call("wait", name=history["history"][0]["name"])
        assert (ended["state"], ended["record"]["exit_code"], history["omitted"]) == ("ended", 7, 1)
        stopped = agent.call("stop", name="a", reason="enough")
        assert (stopped["name"], stopped["outcome"]) == ("a", "stopped")
        usage = agent.call("usage", since="2026-01-01", until="now", by="gpu", limit=1)
        for keys, found in [
            *((PROGRESS, each) for each in (started, ready, ended)),
            *((names.HOLD, each) for each in (ready["hold"], hold, extended)),
            ("hold warnings", resized),
            ("outcomes", agent.call("wait", name="a*")),
            (names.HELD_GPU, hold["gpus"][0]),
            (names.LISTED_GPU, gpu),
            (names.PROCESS, gpu["processes"][0]),
            (names.CLAIM, gpu["claims"][0]),
            *((names.JOB_RECORD, each) for each in (ended["record"], history["history"][0])),
            (names.JOB_REPORT, ended["record"]["report"]),
            ("path lines truncated", agent.call("logs", name="a", lines=1)),
            (f"{names.USAGE} omitted", usage),
            (f"user hold gpu uuid {names.FIGURES}", usage["usage"][0]),
        ]:
            assert not missing(keys, found)
        assert "SettingsError" in agent.error("stop", name="absent")
