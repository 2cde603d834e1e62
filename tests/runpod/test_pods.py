import json

import pytest

from keep_gpu.runpod.payloads import BadReplyError
from tests.runpod.fake import DROP, Done, Reply, problem


def test_pods_are_listed_through_every_page(runpod, run):
    runpod.page_size = 2
    runpod.add_pod("first", 0.1)
    runpod.add_pod("two\nlines", 0, status="EXITED")
    del runpod.add_pod("third", 0.2, cloud="COMMUNITY")["gpu"]
    runpod.fail("list", None, problem(503, "down"))
    assert run("pods").out.splitlines() == [
        "ID    NAME        STATUS   GPU                          CLOUD      PRICE",
        "pod1  first       running  1 x NVIDIA GeForce RTX 4090  secure     $0.10/h",
        r"pod2  two\nlines  exited   1 x NVIDIA GeForce RTX 4090  secure     $0.00/h",
        "pod3  third       running  no GPU                       community  $0.20/h",
        "3 pods, $0.30/h in all",
    ]


def test_json_has_no_variables_and_an_unknown_cost_is_not_zero(runpod, run):
    proxy = {"host": "proxy.invalid", "port": 22, "username": "a;b"}
    runpod.add_pod("job", None, env={"TOKEN": "secret"}, ssh={"direct": None, "proxy": proxy})
    pod = {
        "id": "pod1",
        "name": "job",
        "status": "running",
        "gpu_type": "NVIDIA GeForce RTX 4090",
        "gpu_count": 1,
        "cloud": "secure",
        "price_per_hour": None,
        "created_at": "2026-03-13T20:00:00Z",
        "ssh_command": "ssh 'a;b@proxy.invalid' -p 22",
    }
    assert json.loads(run("pods", "--json").out) == {"pods": [pod], "price_per_hour": None}


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("2026-03-13T21:00:00Z", "2026-03-13T21:00:00Z"),
        ("2026-03-13T21:00:00.123456789Z", "2026-03-13T21:00:00Z"),
        ("last week", None),
    ],
)
def test_the_time_of_creation(runpod, client, given, shown):
    runpod.add_pod("job", createdAt=given)
    assert client.pod("pod1").created_at == shown


@pytest.mark.parametrize("cursor", ["again", None])
def test_pages_that_lead_nowhere_are_an_error(runpod, client, cursor):
    page = Reply(200, {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": cursor}})
    runpod.fail("list", page, page)
    with pytest.raises(BadReplyError, match="page"):
        client.pods()


@pytest.mark.parametrize(("answer", "code", "left"), [("yes\n", 0, []), ("n\n", 1, ["pod1"])])
def test_terminate_asks(runpod, start, answer, code, left):
    runpod.add_pod("job")
    command = start("terminate", "pod1", terminal=True)
    command.expect("Terminate pod pod1 (job, running, $0.30/h) and delete its disk? [y/N]")
    command.type(answer)
    assert (command.finish().code, list(runpod.pods)) == (code, left)


def test_terminate_whose_reply_was_lost_succeeds(runpod, run):
    runpod.add_pod("job")
    runpod.fail("delete", Done(DROP))
    result = run("terminate", "pod1", "--yes")
    assert (result.code, result.out, runpod.pods) == (0, "Pod pod1 is terminated.\n", {})


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["pod1"], 2, "add --yes"),
        (["../pods", "--yes"], 2, "not a pod's id"),
        (["pod9", "--yes"], 1, "no pod 'pod9'"),
        (["pod1", "--yes"], 1, "belongs to a cluster"),
    ],
)
def test_terminate_fails_clearly(runpod, run, arguments, code, cause):
    runpod.add_pod("job")
    runpod.fail("delete", problem(409, "the pod belongs to a cluster"))
    result = run("terminate", *arguments)
    assert (result.code, list(runpod.pods)) == (code, ["pod1"])
    assert cause in result.err
