"""Watch the stock, and launch at most one pod from it.

A launch sees that its pod stays within the cap, and always knows what to say of it.
"""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from keep_gpu.errors import KeepGPUError, NotObtainedError, NotPermittedError, SettingsError
from keep_gpu.runpod.offers import Catalog, GPUType, Offer, OfferFilter, format_price, launch_order
from keep_gpu.runpod.payloads import (
    BadReplyError,
    Pod,
    PodRequest,
    RefusedError,
    RequestError,
    TemporaryError,
)
from keep_gpu.system.text import printable
from keep_gpu.units import format_duration

if TYPE_CHECKING:
    from keep_gpu.runpod.rest import Client

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """The matching offers, cheapest first.

    A `silent` cloud did not answer this time. Its last offers stay, as they may still be there.
    """

    offers: list[Offer]
    silent: tuple[str, ...] = ()

    @property
    def fresh(self) -> list[Offer]:
        return [offer for offer in self.offers if offer.cloud not in self.silent]


class Stock:
    def __init__(self, client: "Client", wanted: OfferFilter) -> None:
        self._client = client
        self._wanted = wanted
        self._catalogs: dict[str, Catalog] = {}
        self._problems: dict[str, str] = {}
        # Never forgotten, so that a type that leaves the catalog does not turn into a typo.
        self._known: set[GPUType] = set()

    def look(self) -> Survey:
        """One complete survey, or an error."""
        for cloud in self._wanted.clouds:
            self._client.persist(partial(self._read, cloud))
        return self._survey(silent=())

    def watch(self, interval: float, timeout: float = math.inf) -> Iterator[Survey]:
        """A survey every `interval` seconds, through any outage, until `timeout` has passed."""
        deadline = time.monotonic() + timeout
        while True:
            silent = tuple(cloud for cloud in self._wanted.clouds if not self._answers(cloud))
            yield self._survey(silent)
            pause = max(interval, self._client.quiet_seconds)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return

    def _answers(self, cloud: str) -> bool:
        """Read one cloud. An outage is logged as it starts and ends, not at every look."""
        if self._client.quiet_seconds:
            return False
        try:
            self._read(cloud)
        except (TemporaryError, BadReplyError) as error:
            if isinstance(error, BadReplyError) and cloud not in self._catalogs:
                raise  # it has never made sense, so waiting will not help
            if self._problems.get(cloud) != str(error):
                log.warning("%s cloud: %s; still watching", cloud, error)
            self._problems[cloud] = str(error)
            return False
        if self._problems.pop(cloud, None):
            log.info("%s cloud: RunPod answers again", cloud)
        return True

    def _read(self, cloud: str) -> None:
        self._catalogs[cloud] = self._client.catalog(cloud, self._wanted)
        self._known.update(self._catalogs[cloud].gpu_types)

    def _survey(self, silent: tuple[str, ...]) -> Survey:
        if self._known and not silent:
            self._wanted.check_spelling(self._known)
        offers = (offer for catalog in self._catalogs.values() for offer in catalog.offers)
        return Survey(self._wanted.select(offers, self._known), silent)


START_TIMEOUT_SECONDS = 30 * 60.0
_LONGEST_POLL_SECONDS = 3.0  # between two looks at a pod, which is billing meanwhile
_LOOKS = 10  # a new pod may take a while to be listed


class Launch:
    """One launch. A request to create is followed by another only if it surely did nothing."""

    def __init__(
        self,
        client: "Client",
        request: PodRequest,
        wanted: OfferFilter,
        *,
        interval: float,
        wait_seconds: float | None = None,
    ) -> None:
        """With `wait_seconds`, which may be infinite, it looks for stock every `interval`."""
        self._client = client
        self._request = request
        self._wanted = wanted
        self._stock = Stock(client, wanted)
        self._interval = interval
        self._wait_seconds = wait_seconds
        self._poll_seconds = min(interval, _LONGEST_POLL_SECONDS)
        self._pod: Pod | None = None
        self._in_doubt = False  # a request to create may be out, and its result is unknown
        self._terminated = False

    def dry_run(self, show: Callable[[list[Offer]], None]) -> None:
        """Show the offers in the order of trying, and fail if `run` would for lack of them."""
        offers = launch_order(self._stock.look().offers)
        show(offers)
        self._require_stock(offers)

    def run(self, approve: Callable[[list[Offer]], bool]) -> Pod:
        """Return the pod once it runs. Call this inside `accounted_for`.

        `approve` is asked once, before any wait, with the offers that are in stock then.
        """
        if self._wait_seconds is None:
            surveys = iter([self._stock.look()])
        else:
            surveys = self._stock.watch(self._interval, self._wait_seconds)
        first = next(surveys)
        offers = launch_order(first.offers)
        self._require_stock(offers)
        if not approve(offers):
            raise KeepGPUError("not confirmed, so no pod was created")
        if self._wait_seconds is None:
            pod = self.create(offers)
        else:
            pod = self._create_when_possible(itertools.chain([first], surveys))
        return self.until_running(pod)

    def create(self, offers: Sequence[Offer]) -> Pod:
        """Try the offers in turn. Raises `NotObtainedError` if their capacity has gone."""
        if self._pod or self._in_doubt:
            raise KeepGPUError("this launch has already asked for its pod")
        refusals = []
        for offer in launch_order(offers):
            log.info("asking for %s, as pod %s", offer, self._request.name)
            try:
                return self._client.persist(partial(self._ask_for, offer))
            except RefusedError as error:
                if error.status not in (400, 403):  # any other refusal would meet every offer
                    raise
                log.info("%s: %s", offer, error)
                refusals.append(error)
        raise _why_none(refusals)

    def until_running(self, pod: Pod, timeout: float = START_TIMEOUT_SECONDS) -> Pod:
        """Follow the new pod, checking each cost that is reported: the first may not be final."""
        deadline, before = time.monotonic() + timeout, pod
        log.info("created pod %s", pod)
        while True:
            self._enforce_cap(pod)
            if pod.progress == "running":
                if not pod.price_per_hour:
                    log.warning("RunPod reports no cost, so --max-price could not be checked")
                return pod
            if pod.status in ("exited", "error", "terminated"):
                self._terminated = pod.status == "terminated"
                raise KeepGPUError(
                    f"the pod's status is {pod.status}, not running; RunPod's console has its logs"
                )
            if time.monotonic() >= deadline:
                waited, progress = format_duration(timeout), printable(pod.progress)
                why = f"the pod is not running after {waited}: it is {progress}"
                if pod is before:  # RunPod has stopped answering, so it may be at work by now
                    raise KeepGPUError(why)
                self._terminate(pod, why)
            before, pod = pod, self._next_report(pod, deadline)
            self._pod = pod
            if pod.progress != before.progress:
                log.info("pod %s is %s", pod.id, pod.progress)

    def settle(self) -> None:
        """After an interruption: find out whether a pod exists, and hold it to the cap."""
        if self._in_doubt:
            log.info("checking whether the pod was created; Ctrl-C again stops that")
            self._look_for_pod()
        if self._pod and not self._terminated:
            self._enforce_cap(self._pod)

    @property
    def may_be_billing(self) -> bool:
        return self._in_doubt if self._pod is None else not self._terminated

    @property
    def whereabouts(self) -> str:
        """Whether a pod exists, and how to end it."""
        if self._pod and self._terminated:
            return f"Pod {printable(self._pod.id)} is terminated."
        if self._pod:
            return (
                f"Pod {self._pod} exists, and is billed until it is terminated: "
                f"{self._pod.how_to_end}"
            )
        if self._in_doubt:
            return (
                f"A pod named {self._request.name} may exist. Before you launch again, look for it "
                "with `keep-gpu runpod pods`; `keep-gpu runpod terminate ID` ends it."
            )
        return "No pod was created."

    def _require_stock(self, offers: Sequence[Offer]) -> None:
        if not offers and self._wait_seconds is None:
            raise NotObtainedError("no matching GPU is in stock; --wait waits for one")

    def _create_when_possible(self, surveys: Iterable[Survey]) -> Pod:
        waiting = False
        for survey in surveys:
            try:
                if survey.fresh and not self._client.quiet_seconds:
                    return self.create(survey.fresh)
            except (NotObtainedError, TemporaryError) as error:
                log.info("%s; still waiting", error)
            else:
                if not waiting:
                    log.info("waiting for a matching GPU; Ctrl-C stops")
            waiting = True
        raise NotObtainedError("no matching GPU was to be had within --wait-timeout")

    def _ask_for(self, offer: Offer) -> Pod:
        self._in_doubt = True
        try:
            self._pod = self._client.create(self._request, offer, self._wanted)
        except RequestError as error:
            if not error.maybe_done:
                self._in_doubt = False
                raise
            log.warning("%s; looking for the pod instead of asking again", error)
            self._look_for_pod()
        if self._pod is None:
            raise KeepGPUError("it is unclear whether RunPod created the pod, so the launch stops")
        self._in_doubt = False
        return self._pod

    def _look_for_pod(self) -> None:
        for look in range(_LOOKS):
            if look > 0:
                time.sleep(self._poll_seconds)
            with contextlib.suppress(RequestError):
                if ours := [pod for pod in self._client.pods() if pod.name == self._request.name]:
                    self._pod, self._in_doubt = ours[0], False
                    for twin in ours[1:]:  # a proxy or gateway repeated our request
                        log.warning("RunPod also made pod %s; end it: %s", twin, twin.how_to_end)
                    return

    def _next_report(self, pod: Pod, deadline: float) -> Pod:
        """The pod as RunPod next reports it, or as it was if the deadline comes first."""
        misses, last_problem = 0, ""
        while time.monotonic() < deadline:
            time.sleep(self._poll_seconds)
            try:
                return self._client.pod(pod.id)
            except RefusedError as error:
                misses += 1
                if error.status != 404 or misses == _LOOKS:
                    raise
            except RequestError as error:
                if str(error) != last_problem:
                    log.warning("%s; still following the pod", error)
                last_problem = str(error)
        return pod

    def _enforce_cap(self, pod: Pod) -> None:
        if pod.price_per_hour is None or pod.price_per_hour <= self._wanted.max_price:
            return
        excess = (
            f"pod {printable(pod.id)} costs {format_price(pod.price_per_hour)}, "
            f"above the cap of {format_price(self._wanted.max_price)}"
        )
        self._terminate(pod, excess)

    def _terminate(self, pod: Pod, why: str) -> NoReturn:
        try:
            self._client.terminate(pod.id)
        except RequestError as error:
            raise KeepGPUError(f"{why}, and could not be terminated: {error}") from None
        self._terminated = True
        raise KeepGPUError(f"{why}, so it was terminated")


def _why_none(refusals: Sequence[RefusedError]) -> KeepGPUError:
    if not refusals or any(refusal.for_capacity for refusal in refusals):
        return NotObtainedError("the matching GPUs have all gone")
    if broken_rules := [refusal for refusal in refusals if refusal.status == 400]:
        return SettingsError(f"the request fails for every offer. {broken_rules[-1]}")
    return NotPermittedError(
        "RunPod allows none of the matching offers; check that the key may create pods"
    )


@contextmanager
def accounted_for(launch: Launch, tell: Callable[[str], None]) -> Iterator[None]:
    """However a launch ends early, say where a pod may be billing.

    Wrap everything up to showing the pod to the user, since showing it can fail too. The pod's
    whereabouts are added to a `KeepGPUError`. An interruption or any other error passes unchanged,
    and they go to `tell` instead.
    """
    try:
        yield
    except KeyboardInterrupt:
        try:
            launch.settle()
        except KeepGPUError as error:
            tell(f"keep-gpu: {error}")
        finally:
            tell(f"Interrupted. {launch.whereabouts}")
        raise
    except KeepGPUError as error:
        if launch.may_be_billing:
            # The base class, for exit code 1: the other codes promise that nothing was created.
            raise KeepGPUError(f"{error}\n{launch.whereabouts}") from None
        raise
    except Exception:
        if launch.may_be_billing:
            tell(launch.whereabouts)
        raise
