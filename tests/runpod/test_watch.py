import json
import signal
import time
from email.utils import formatdate

import pytest

from keep_gpu.runpod.offers import OfferFilter
from keep_gpu.runpod.payloads import TemporaryError
from keep_gpu.runpod.renting import Stock
from tests.runpod.fake import DROP, HANG, HTML, Reply, problem
from tests.support import until

WATCH = ("watch", "--interval", "20ms")


def two_more_looks(runpod):
    count = len(runpod.seen("COMMUNITY"))
    until(lambda: len(runpod.seen("COMMUNITY")) >= count + 2)


def test_once_lists_both_clouds_cheapest_first(runpod, run):
    runpod.offer("RTX 4090", "RTX 3070", "L40")
    runpod.offer("RTX A4000", clouds=["SECURE"], level="LOW")
    result = run("watch", "--once", "--min-vram", "16GiB", "--max-price", "1.20", "--count", "2")
    assert (result.code, result.err) == (0, "")
    assert result.out.splitlines() == [
        "GPU        MEMORY  STOCK  CLOUD      PRICE OF 2",
        "RTX 4090   24 GiB  high   community  $0.60/h",
        "RTX A4000  16 GiB  low    secure     $0.64/h",
        "RTX 4090   24 GiB  high   secure     $1.18/h",
    ]
    assert [request.query["count"] for request in runpod.requests] == ["2", "2"]


def test_json_with_stock_in_the_community_cloud_alone(runpod, run):
    runpod.offer("RTX 4090", clouds=["COMMUNITY"], level="MEDIUM")
    assert json.loads(run("watch", "--once", "--json").out) == {
        "offers": [
            {
                "gpu_type": "NVIDIA GeForce RTX 4090",
                "cloud": "community",
                "vram_bytes": 24 * 2**30,
                "availability": "medium",
                "price_per_hour": 0.3,
            }
        ]
    }


def test_nothing_in_the_chosen_cloud_is_75(runpod, run):
    runpod.offer("RTX 4090", clouds=["COMMUNITY"])
    result = run("watch", "--once", "--json", "--cloud", "SECURE")
    assert (result.code, json.loads(result.out)) == (75, {"offers": []})


@pytest.mark.parametrize("mode", [("watch", "--once"), WATCH])
def test_missing_availability_is_an_error_and_not_none(runpod, run, mode):
    runpod.fail("COMMUNITY", Reply(200, runpod.catalog("COMMUNITY", with_availability=False)))
    result = run(*mode)
    assert (result.code, result.out) == (69, "")
    assert "'availability'" in result.err


def test_a_typo_ends_a_watch(run):
    result = run(*WATCH, "--gpu-type", "RTX 4009")
    assert result.code == 2
    assert "did you mean 'RTX 4090'" in result.err


def test_one_line_for_each_change_and_one_notice_for_each_offer(runpod, start, tmp_path):
    events = tmp_path / "events"
    watch = start(*WATCH, "--notify", f"cat >> '{events}'")
    watch.expect("no matching GPU")
    for level, line in [("LOW", "available"), ("HIGH", "changed"), ("NONE", "gone")]:
        runpod.offer("L4", level=level)
        watch.expect(line)
        runpod.fail("SECURE", problem(503, "down"))  # which must not look like a change
        two_more_looks(runpod)
    until(lambda: events.exists() and events.read_text())
    assert watch.finish(signal.SIGINT).code == 0
    assert [line.split(" ", 2)[2] for line in watch.out.splitlines()] == [
        "no matching GPU is in stock",
        "available: L4 in the secure cloud at $0.43/h, 24 GiB, stock low",
        "changed: L4 in the secure cloud at $0.43/h, 24 GiB, stock high",
        "gone: L4 in the secure cloud at $0.43/h",
    ]
    event = json.loads(events.read_text())
    assert (event["event"], event["offers"][0]["gpu_type"]) == ("available", "NVIDIA L4")


def test_a_watch_rides_out_faults(runpod, start):
    runpod.offer("L4")
    faults = [problem(500, "oops"), *(Reply(each, HTML) for each in (200, 400, 403, 502)), DROP]
    runpod.fail("SECURE", *faults)
    watch = start(*WATCH, "--json")
    watch.expect("NVIDIA L4")
    runpod.fail("SECURE", Reply(200, runpod.catalog("SECURE", with_availability=False)))
    two_more_looks(runpod)
    assert watch.finish(signal.SIGTERM).code == 0
    assert len(json.loads(watch.out)["offers"]) == 1  # one line: no fault was reported as "none"
    assert "'availability'" in watch.err
    assert watch.err.count("still watching") == len(faults) + 1


def test_a_timeout_in_one_cloud_does_not_hide_the_other(runpod, make_client):
    runpod.offer("RTX 4090")
    runpod.fail("SECURE", *[HANG] * 100)  # on a busy machine, both may time out for a while
    surveys = Stock(make_client(timeout_seconds=0.5), OfferFilter()).watch(0.01, timeout=40)
    survey = next(survey for survey in surveys if survey.offers)
    assert (survey.silent, [offer.cloud for offer in survey.fresh]) == (("secure",), ["community"])


def test_a_watch_honours_retry_after(runpod, client):
    runpod.fail("SECURE", problem(429, "slow down", Retry_After="1"))
    next(survey for survey in Stock(client, OfferFilter()).watch(0.01) if not survey.silent)
    assert runpod.requests[1].time - runpod.requests[0].time >= 1


def test_one_look_does_not_sit_out_a_long_retry_after(runpod, client):
    in_an_hour = formatdate(time.time() + 3600, usegmt=True)
    runpod.fail("SECURE", problem(429, "slow down", Retry_After=in_an_hour))
    with pytest.raises(TemporaryError, match="asks for a pause"):
        Stock(client, OfferFilter()).look()
    assert client.quiet_seconds > 3000


@pytest.mark.parametrize("status", [401, 403])
def test_a_bad_key_ends_a_watch_at_once(runpod, run, status):
    runpod.fail("SECURE", None, problem(status, "not this key"))
    assert run(*WATCH).code == 77
    assert len(runpod.requests) == 3


def test_a_terminal_gets_a_live_table_with_no_escapes_from_the_api(runpod, start):
    runpod.offer("L4")
    catalog = runpod.catalog("SECURE")
    catalog["gpus"][5]["name"] = "[red]L4\x1b]0;x\x07"
    runpod.fail("SECURE", Reply(200, catalog))
    watch = start(*WATCH, terminal=True)
    watch.expect("L4   24 GiB  high   secure  $0.43/h")
    assert watch.finish(signal.SIGINT).code == 0
    assert r"[red]L4\x1b]0;x\x07" in watch.out
    assert "\x1b]" not in watch.out
