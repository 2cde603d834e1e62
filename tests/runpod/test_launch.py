import json
import signal

import pytest

from keep_gpu.errors import KeepGPUError
from keep_gpu.runpod.offers import OfferFilter
from keep_gpu.runpod.payloads import PodRequest
from keep_gpu.runpod.renting import Launch, Stock
from tests.runpod.fake import DROP, HANG, HTML, KEY, NO_CAPACITY, Done, Reply, problem
from tests.support import until

ASKING = ("launch", "--max-price", "0.60", "--image", "ubuntu", "--interval", "10ms")
LAUNCH = (*ASKING, "--yes")
GONE = problem(400, NO_CAPACITY)
WANTED = OfferFilter(max_price=0.6)


@pytest.fixture(autouse=True)
def _in_stock(runpod):
    runpod.offer("RTX 4090", "L4", "L40")


def new_launch(client):
    return Launch(client, PodRequest("ours", "ubuntu", 20), WANTED, interval=0.001)


def tried(runpod):
    return [(each.body["gpu"]["id"], each.body["cloud"]) for each in runpod.seen("create")]


def test_a_launch_from_request_to_running(runpod, run):
    options = ["--command", "python train.py", "--env", "A=b=c", "--env", "TOKEN", "--disk", "50GB"]
    result = run(*LAUNCH, *options, "--name", "job", TOKEN="secret")
    name = runpod.pods["pod1"]["name"]
    assert result.code == 0
    assert result.out.splitlines() == [
        f"Pod:        pod1 ({name})",
        "GPU:        1 x NVIDIA GeForce RTX 4090 in the secure cloud",
        "Price:      $0.59/h, until it is terminated",
        "Connect:    ssh root@192.0.2.7 -p 40022",
        "Terminate:  keep-gpu runpod terminate pod1",
    ]
    assert "pod1 is starting" in result.err
    [body] = [request.body for request in runpod.seen("create")]
    assert (body["args"], body["disk"]) == ("python train.py", 50)
    assert body["env"] == {"A": "b=c", "TOKEN": "secret"}
    run(*LAUNCH, "--name", "job")
    assert name.startswith("job-")
    assert runpod.pods["pod2"]["name"] != name


@pytest.mark.parametrize("nothing", [None, {}])
def test_a_pod_is_not_ready_while_its_image_downloads(runpod, run, nothing):
    runpod.runtimes.extend([nothing] * 3)
    result = run(*LAUNCH, "--json")
    assert (result.code, runpod.pods["pod1"]["runtime"]) == (0, {"uptime": 0})
    assert result.err.count("pod1 is waiting for its container") == 1
    assert result.err.index("waiting for its container") < result.err.index("pod1 is running")


def test_a_pod_whose_container_never_comes_up_is_terminated(runpod, client):
    runpod.runtimes.extend([None] * 1000)
    launch = new_launch(client)
    pod = launch.create(Stock(client, WANTED).look().offers)
    pod = [client.pod(pod.id) for _ in range(2)][-1]
    with pytest.raises(KeepGPUError, match=r"not running after .*waiting for its container"):
        launch.until_running(pod, timeout=0.3)
    assert not launch.may_be_billing
    assert [each for each in client.pods() if each.status != "terminated"] == []


def test_a_reply_that_leaves_the_runtime_out_is_judged_by_its_status(runpod, run):
    runpod.fail("get", Reply(200, {"id": "pod1", "status": "RUNNING"}))
    assert (run(*LAUNCH).code, len(runpod.seen("get"))) == (0, 1)


def test_types_go_cheapest_first_and_secure_before_community(runpod, run):
    runpod.fail("create", GONE, problem(403, "not your pool"))
    result = run(*LAUNCH, "--json")
    assert tried(runpod) == [
        ("NVIDIA GeForce RTX 4090", "SECURE"),
        ("NVIDIA GeForce RTX 4090", "COMMUNITY"),
        ("NVIDIA L4", "SECURE"),
    ]
    assert json.loads(result.out)["pod"]["price_per_hour"] == 0.43
    assert "no longer any instances" in result.err
    assert "not your pool" in result.err


@pytest.mark.parametrize(
    ("status", "detail", "options", "requests", "code"),
    [
        (400, NO_CAPACITY, [], 3, 75),
        (400, "the disk is too large", ["--wait"], 3, 2),
        (401, "the key was revoked", ["--wait"], 1, 77),
        (402, "the balance is too low", ["--wait"], 1, 1),
        (403, "not your pool", ["--wait"], 3, 77),
        (404, "no such template", ["--wait"], 1, 1),
        (413, "the body is too big", ["--wait"], 1, 2),
        (422, "the body is wrong", ["--wait"], 1, 2),
    ],
)
def test_refusals(runpod, run, status, detail, options, requests, code):
    runpod.fail("create", *[problem(status, detail)] * 3)
    result = run(*LAUNCH, *options)
    assert (result.code, len(tried(runpod)), runpod.pods) == (code, requests, {})
    assert detail.rstrip(".") in result.err


def test_a_rate_limit_delays_the_same_offer(runpod, client):
    runpod.fail("create", problem(429, "slow down", Retry_After="1"))
    new_launch(client).create(Stock(client, WANTED).look().offers)
    first, second = runpod.seen("create")
    assert second.body == first.body
    assert second.time - first.time >= 1


def test_wait_goes_on_until_one_succeeds(runpod, start, tmp_path):
    event = tmp_path / "event"
    runpod.fail("COMMUNITY", problem(503, "down"))
    runpod.fail("create", GONE, GONE)
    launch = start(*LAUNCH, "--gpu-type", "3070", "--wait", "--notify", f"cat > '{event}'")
    until(lambda: len(runpod.seen("COMMUNITY")) >= 2)  # it has seen the outage, then no stock
    runpod.offer("RTX 3070")
    assert (launch.finish().code, len(tried(runpod)), list(runpod.pods)) == (0, 3, ["pod1"])
    assert "waiting for a matching GPU" in launch.err
    until(lambda: event.exists() and event.read_text())
    assert json.loads(event.read_text())["pod"]["id"] == "pod1"


@pytest.mark.parametrize("options", [[], ["--wait-timeout", "50ms"]])
def test_nothing_within_the_cap_is_75(runpod, run, options):
    assert (run(*LAUNCH, "--gpu-type", "L40", *options).code, tried(runpod)) == (75, [])


@pytest.mark.parametrize(
    "reply",
    [DROP, HANG, problem(500, "oops"), Reply(504, HTML), Reply(201, HTML), Reply(201, {"a": 1})],
    ids=["dropped", "timeout", "500", "gateway", "not JSON", "no id"],
)
def test_a_pod_whose_reply_was_lost_is_found(runpod, client, make_client, reply):
    runpod.add_pod("ours-not")
    runpod.page_size, runpod.unlisted_looks = 1, 2
    runpod.fail("create", Done(reply))
    runpod.fail("list", problem(503, "down"))
    impatient = make_client(timeout_seconds=1)
    launch, offers = new_launch(impatient), Stock(client, WANTED).look().offers
    assert launch.until_running(launch.create(offers)).id == "pod2"
    with pytest.raises(KeepGPUError, match="already asked"):
        launch.create(offers)
    assert len(tried(runpod)) == 1


def test_an_unclear_create_stops_even_a_wait(runpod, run):
    runpod.fail("create", problem(502, "upstream"))
    result = run(*LAUNCH, "--wait")
    [request] = runpod.seen("create")
    assert result.code == 1
    assert f"A pod named {request.body['name']} may exist" in result.err
    assert "keep-gpu runpod pods" in result.err


def test_a_long_retry_after_does_not_keep_an_unclear_create_untold(runpod, run):
    runpod.fail("create", Done(problem(503, "down", Retry_After="3600")))
    result = run(*LAUNCH)
    assert (result.code, runpod.seen("list")) == (1, [])
    assert f"A pod named {runpod.pods['pod1']['name']} may exist" in result.err


def test_a_refused_connection_leaves_no_doubt(client, make_client, closed_port_url):
    launch = new_launch(make_client(closed_port_url))
    with pytest.raises(KeepGPUError, match="no reply") as caught:
        launch.create(Stock(client, WANTED).look().offers)
    assert (caught.value.exit_code, launch.whereabouts) == (69, "No pod was created.")


@pytest.mark.parametrize("costs", [[0.75], [0, 0, 0.75]], ids=["at once", "once running"])
def test_a_pod_above_the_cap_is_terminated(runpod, run, costs):
    runpod.costs.extend(costs)
    result = run(*LAUNCH, "--wait")
    assert (result.code, runpod.pods, len(tried(runpod))) == (1, {}, 1)
    assert "costs $0.75/h, above the cap of $0.60/h, so it was terminated" in result.err


def test_a_pod_above_the_cap_that_will_not_end_is_reported(runpod, run):
    runpod.costs.append(0.75)
    runpod.fail("delete", problem(403, "read only"))
    result = run(*LAUNCH)
    assert result.code == 1
    assert "could not be terminated" in result.err
    assert "keep-gpu runpod terminate pod1" in result.err


def test_a_pod_that_fails_is_followed_through_faults_and_reported(runpod, run):
    runpod.next_status["STARTING"] = "ERROR"
    runpod.fail("get", problem(404, "not yet"), problem(500, "oops"), DROP)
    result = run(*LAUNCH)
    assert result.code == 1
    assert "status is error" in result.err
    assert "keep-gpu runpod terminate pod1" in result.err


@pytest.mark.parametrize("fault", [None, problem(429, "slow down", Retry_After="3600")])
def test_a_pod_that_never_starts_is_not_followed_for_ever(runpod, client, fault):
    runpod.next_status.clear()
    runpod.fail("get", fault)
    launch = new_launch(client)
    with pytest.raises(KeepGPUError, match="not running after"):
        launch.until_running(launch.create(Stock(client, WANTED).look().offers), timeout=0.3)
    assert launch.may_be_billing == bool(fault)  # one whose state is unknown is left alone


@pytest.mark.parametrize(
    ("route", "fault", "cost", "said"),
    [
        ("SECURE", HANG, 0.5, "No pod was created."),
        ("create", HANG, 0.5, "may exist"),
        ("create", Done(HANG), 0.5, "keep-gpu runpod terminate pod1"),
        ("create", Done(HANG), 0.75, "Pod pod1 is terminated."),
        ("get", HANG, 0.5, "keep-gpu runpod terminate pod1"),
    ],
)
def test_ctrl_c_says_whether_a_pod_exists(runpod, start, route, fault, cost, said):
    runpod.fail(route, fault)
    runpod.costs.append(cost)
    launch = start(*LAUNCH)
    until(lambda: runpod.seen(route))
    assert launch.finish(signal.SIGINT).code == 130
    assert said in launch.err.splitlines()[-1]


@pytest.mark.parametrize(("answer", "code", "pods"), [("y\n", 0, 1), ("\n", 1, 0), ("\x04", 1, 0)])
def test_confirmation(runpod, start, answer, code, pods):
    launch = start(*ASKING, terminal=True)
    launch.expect("[y/N]")
    assert "Billing goes on until the pod is terminated" in launch.out
    assert not runpod.pods
    launch.type(answer)
    assert (launch.finish().code, len(runpod.pods)) == (code, pods)


def test_dry_run_prints_the_plan_without_secrets(runpod, run):
    result = run(*ASKING, "--dry-run", "--env", "TOKEN=secret", "--command", f"login {KEY}")
    assert (result.code, tried(runpod)) == (0, [])
    assert result.out.splitlines()[1:] == [
        "Image:      ubuntu",
        "Command:    login [key]",
        "Variables:  TOKEN",
        "Disk:       20 GB",
        "Price cap:  $0.60/h for 1 GPU",
        "",
        "Offers to try, in order:",
        "GPU       MEMORY  STOCK  CLOUD      PRICE",
        "RTX 4090  24 GiB  high   secure     $0.59/h",
        "RTX 4090  24 GiB  high   community  $0.30/h",
        "L4        24 GiB  high   secure     $0.43/h",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (ASKING, "add --yes"),
        (("launch", "--image", "ubuntu", "--yes"), "--max-price"),
        ((*LAUNCH, "--image", ""), "--image"),
        ((*LAUNCH, "--env", "NOT_SET_ANYWHERE"), "--env"),
        ((*LAUNCH, "--disk", "50"), "--disk: '50' is ambiguous"),
    ],
)
def test_bad_invocations_send_nothing(runpod, run, arguments, cause):
    result = run(*arguments)
    assert (result.code, runpod.requests) == (2, [])
    assert cause in result.err
