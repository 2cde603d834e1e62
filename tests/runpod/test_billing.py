"""A launch from Python, where no command is there to keep track of the pod."""

import pytest

from keep_gpu.errors import KeepGPUError, NotObtainedError
from keep_gpu.runpod.offers import OfferFilter
from keep_gpu.runpod.payloads import PodRequest
from keep_gpu.runpod.renting import Launch, accounted_for
from tests.runpod.fake import problem

HOW_TO_END = "keep-gpu runpod terminate pod1"


@pytest.fixture
def launch(runpod, client):
    runpod.offer("L4")
    return Launch(
        client, PodRequest("ours", "ubuntu", 20), OfferFilter(max_price=0.6), interval=0.001
    )


def test_a_launch_that_is_not_approved_creates_nothing(runpod, launch):
    def cheap(offers):
        return offers[0].price_per_hour < 0.1

    with pytest.raises(KeepGPUError, match="not confirmed"):
        launch.run(approve=cheap)
    assert runpod.seen("create") == []


def test_an_error_before_any_pod_keeps_its_kind(runpod, launch):
    runpod.offer("L4", level="NONE")
    with pytest.raises(NotObtainedError), accounted_for(launch, pytest.fail):
        launch.run(approve=lambda offers: True)


def test_an_error_after_the_pod_names_it_and_loses_its_kind(runpod, launch):
    runpod.fail("get", problem(401, "the key was revoked"))
    with (
        pytest.raises(KeepGPUError, match=HOW_TO_END) as caught,
        accounted_for(launch, pytest.fail),
    ):
        launch.run(approve=lambda offers: True)
    assert caught.value.exit_code == 1


@pytest.mark.parametrize("failure", [BrokenPipeError, KeyboardInterrupt])
def test_a_caller_that_fails_to_show_the_pod_is_told_of_it(launch, failure):
    told = []

    def launch_and_fail():
        with accounted_for(launch, told.append):
            launch.run(approve=lambda offers: True)
            raise failure

    with pytest.raises(failure):
        launch_and_fail()
    (message,) = told
    assert HOW_TO_END in message
