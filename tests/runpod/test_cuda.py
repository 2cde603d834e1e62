"""`--min-cuda`: a new image must not land on an old driver."""

import json

import pytest

from tests.runpod.fake import Reply

LAUNCH = ("launch", "--max-price", "0.60", "--image", "ubuntu", "--interval", "10ms", "--yes")


@pytest.fixture(autouse=True)
def _the_cheaper_type_has_the_older_driver(runpod):
    runpod.offer("RTX 4090", "L4")
    runpod.cuda |= {"RTX 4090": "12.4", "L4": "12.10"}


@pytest.mark.parametrize(
    ("version", "types"),
    [
        ("12", {"NVIDIA GeForce RTX 4090", "NVIDIA L4"}),
        ("12.4", {"NVIDIA GeForce RTX 4090", "NVIDIA L4"}),
        ("12.10", {"NVIDIA L4"}),
        ("13", set()),
    ],
)
def test_watch_lists_only_what_is_new_enough(run, version, types):
    offers = json.loads(run("watch", "--once", "--json", "--min-cuda", version).out)["offers"]
    assert {offer["gpu_type"] for offer in offers} == types


def test_the_plan_shows_the_version_and_only_offers_that_meet_it(run):
    plan = run(*LAUNCH, "--dry-run", "--min-cuda", "12.8").out
    assert "CUDA:       12.8 or newer" in plan.splitlines()
    assert "L4" in plan
    assert "4090" not in plan


def test_the_pod_meets_the_version_even_if_the_stock_was_out_of_date(runpod, run):
    runpod.fail("COMMUNITY", Reply(200, runpod.catalog("COMMUNITY")))  # with the cheap old one
    assert run(*LAUNCH, "--min-cuda", "12.8").code == 0
    assert [request.reply.status for request in runpod.seen("create")] == [400, 201]
    assert runpod.pods["pod1"]["cudaVersion"] == "12.10"


def test_without_the_option_any_driver_will_do(runpod, run):
    assert run(*LAUNCH).code == 0
    assert runpod.pods["pod1"]["cudaVersion"] == "12.4"


@pytest.mark.parametrize("version", ["", "0", "12.", "12,8", "12.8.1", "128", "cu128", "570.86"])
def test_a_bad_version_sends_nothing(runpod, run, version):
    result = run(*LAUNCH, "--min-cuda", version)
    assert (result.code, runpod.requests) == (2, [])
    assert f"--min-cuda: {version!r} is not a CUDA version; write MAJOR.MINOR" in result.err
