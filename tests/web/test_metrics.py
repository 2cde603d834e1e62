"""The metrics, and what the docs say to do with them, before the real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import ALICE, BOB, GIB, ROOT, until
from tests.web.served import Served

DOCS = (ROOT / "docs/prometheus.md").read_text()


@pytest.fixture(autouse=True)
def _need_prometheus():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("prometheus and promtool are not installed")


def documented(language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", DOCS, re.DOTALL)
    return next(block for block in blocks if containing in block)


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alert_fires_for_an_hour_of_idle_holding_and_not_for_a_pause(tmp_path):
    (tmp_path / "rules.yml").write_text(documented("yaml", "alert:"))
    promtool("check", "rules", "rules.yml", cwd=tmp_path)
    series = {"alice": "1x70", "bob": "1x30 0x5 1x35"}
    alert = {
        "exp_labels": {"user": "alice", "gpu": "0", "instance": "box"},
        "exp_annotations": {"summary": "alice has held GPU 0 on box for an hour without using it"},
    }
    test = {
        "interval": "1m",
        "input_series": [
            {
                "series": f'keep_gpu_held_idle{{user="{user}",gpu="0",instance="box"}}',
                "values": each,
            }
            for user, each in series.items()
        ],
        "alert_rule_test": [
            {"eval_time": "65m", "alertname": "GPUHeldIdle", "exp_alerts": [alert]}
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    promtool("test", "rules", "test.yml", cwd=tmp_path)


@pytest.mark.box(gpus=3)
def test_prometheus_scrapes_who_holds_without_using(two_users, box):
    server = Served(box)
    (box.folder / "keep-gpu-rules.yml").write_text(documented("yaml", "alert:"))
    config = documented("yaml", "scrape_configs").replace("15s", "1s")
    config = re.sub(r"targets: .*", f'targets: ["127.0.0.1:{server.port}"]', config)
    (box.folder / "prometheus.yml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    prometheus = box.spawn(
        "prometheus", *flags, f"--web.listen-address={address}", env={"LD_PRELOAD": ""}
    )

    def query(expression, label):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as reply:
            found = json.load(reply)["data"]["result"]
            return {each["metric"].get(label): float(each["value"][1]) for each in found}
        assert prometheus.alive, prometheus.err
        return {}

    box.hold("--gpus", "0", "--vram", "20GiB", user=ALICE)
    box.job(1, duty=0.9, user=BOB)
    box.start("--gpus", "0", "--wait", user=BOB).reaches("queued")
    box.machine.fault("lost", 2)

    until(lambda: query("keep_gpu_readable", "gpu") == {"0": 1, "1": 1, "2": 0})
    until(lambda: query(documented("promql", "held_idle"), "user") == {str(ALICE): 1})
    until(lambda: query(documented("promql", "increase"), "user").get(str(ALICE), 0) > 0)
    until(lambda: query(documented("promql", "asleep"), "user").get(str(ALICE), 0) > 0)
    until(lambda: query("keep_gpu_real_utilization_ratio", "gpu").get("1", 0) > 0.2)
    until(lambda: query("keep_gpu_user_waited_seconds_total", "user").get(str(BOB), 0) > 0)
    assert query("keep_gpu_real_utilization_ratio == 0", "gpu") == {"0": 0}
    assert query("keep_gpu_power_watts", "gpu").keys() == {"0", "1"}
    assert query("keep_gpu_memory_held_bytes", "gpu")["0"] == 20 * GIB
    assert query("keep_gpu_queue_length", "gpu") == {None: 1}

    text = server.get("/metrics").text
    promtool("check", "metrics", input=text)
    assert [name for name in re.findall(r"# TYPE keep_gpu_(\w+)", text) if name not in DOCS] == []
