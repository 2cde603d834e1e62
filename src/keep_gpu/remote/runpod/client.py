"""The one doorway to RunPod. Neither the key nor an httpx error gets past it."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.parse import quote

import httpx

from keep_gpu import __version__
from keep_gpu.errors import SettingsError
from keep_gpu.remote.runpod import replies
from keep_gpu.remote.runpod.account import Account
from keep_gpu.remote.runpod.errors import BadReplyError, RefusedError, TemporaryError
from keep_gpu.remote.runpod.offers import Catalog, Offer, OfferFilter
from keep_gpu.remote.runpod.pods import Pod, PodRequest
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_PAUSES_SECONDS = (0.25, 0.5, 1.0)
_LONGEST_RETRY_PAUSE_SECONDS = 120
_LONGEST_QUIET_SECONDS = 86400  # RunPod's longest rate window
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class Client:
    """Nothing is repeated unless it is safe to, and nothing is sent before `Retry-After` ends."""

    def __init__(self, account: Account, timeout_seconds: float = 30) -> None:
        self.account = account
        self._quiet_until = 0.0
        try:
            self._http = httpx.Client(
                base_url=f"{account.base_url}/v2",
                headers={
                    "Authorization": f"Bearer {account.key}",
                    "User-Agent": f"keep-gpu/{__version__}",
                },
                timeout=timeout_seconds,
                # No reuse: if a kept connection had gone stale, a request to create would fail
                # in a way that leaves it unclear whether the pod exists.
                limits=httpx.Limits(max_keepalive_connections=0),
                # Through a proxy, a loopback address would mean the proxy's own machine.
                trust_env=not account.is_local,
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise SettingsError(
                f"cannot set up a connection to RunPod: {self._gist(error)}; "
                "check the proxy and SSL_CERT_FILE variables"
            ) from None

    def catalog(self, cloud: str, wanted: OfferFilter) -> Catalog:
        query = {
            "include": "AVAILABILITY",
            "product": "POD",
            "cloud": cloud.upper(),
            "count": str(wanted.count),
        }
        if wanted.min_cuda:
            query["minCudaVersion"] = wanted.min_cuda
        return replies.catalog(self._request("GET", "/catalog/gpus", query), cloud, wanted.count)

    def create(self, request: PodRequest, offer: Offer, wanted: OfferFilter) -> Pod:
        """Not idempotent. `Launch` is the safe way to call it."""
        return replies.pod(self._request("POST", "/pods", body=request.body(offer, wanted)))

    def pod(self, pod_id: str) -> Pod:
        return replies.pod(self._request("GET", _pod_path(pod_id)))

    def pods(self) -> list[Pod]:
        """Every pod that is billed to the account, so members of clusters too."""
        pods: dict[str, Pod] = {}  # by id, as the pages can shift while we read
        query = {"includeClusterPods": "true"}
        cursors = set()
        while True:
            page, cursor = replies.pod_page(self._request("GET", "/pods", query))
            pods |= {pod.id: pod for pod in page}
            if cursor is None:
                return list(pods.values())
            if cursor in cursors:
                raise BadReplyError("RunPod's list of pods never ends: it repeats a page")
            cursors.add(cursor)
            query["cursor"] = cursor

    def terminate(self, pod_id: str) -> None:
        maybe_done = False

        def delete() -> None:
            nonlocal maybe_done
            try:
                self._request("DELETE", _pod_path(pod_id))
            except TemporaryError as error:
                maybe_done |= error.maybe_done
                raise
            except RefusedError as error:
                ended_by_earlier_attempt = maybe_done and error.status == 404
                if not ended_by_earlier_attempt:
                    raise

        self.persist(delete)

    def persist(self, call: Callable[[], T]) -> T:
        """`call()`, tried again a few times through a brief outage or rate limit."""
        for least in _RETRY_PAUSES_SECONDS:
            try:
                return call()
            except TemporaryError as error:
                pause = max(least, self.quiet_seconds)
                if pause > _LONGEST_RETRY_PAUSE_SECONDS:
                    raise
                log.info("%s; trying again", error)
                time.sleep(pause)
        return call()

    @property
    def quiet_seconds(self) -> float:
        """How much longer RunPod has asked to be left alone."""
        return max(0.0, self._quiet_until - time.monotonic())

    def _request(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: object = None
    ) -> object:
        # Fail instead of sitting out a long pause: a pod may be billing, and the user must hear.
        if self.quiet_seconds > _LONGEST_RETRY_PAUSE_SECONDS:
            raise TemporaryError("the pause that RunPod asked for is not over", maybe_done=False)
        time.sleep(self.quiet_seconds)
        try:
            response = self._http.request(method, path, params=query, json=body)
        except httpx.RequestError as error:
            # Not chained: a protocol error quotes the server, which may be quoting the key.
            raise TemporaryError(
                f"no reply from {self.account.base_url}: {self._gist(error)}",
                maybe_done=not isinstance(error, _NEVER_SENT),
            ) from None
        log.debug("%s %s: %d", method, self.account.redact(path), response.status_code)
        try:
            reply = self._redacted(response.json())
        except (ValueError, RecursionError):
            reply = None
        if response.is_success and (reply is not None or response.status_code == 204):
            return reply
        raise self._failure(response, reply)

    def _failure(self, response: httpx.Response, reply: object) -> TemporaryError | RefusedError:
        status = response.status_code
        said = "its reply is not JSON" if reply is None else replies.problem(reply)
        message = f"RunPod answered {status}: {said}"
        if status == 401:
            return RefusedError(
                f"RunPod rejects the key: {said}; check {self.account.key_source}", status
            )
        turned_away = response.is_client_error and status != 408
        # A reply without JSON comes from a gateway, which knows nothing of the key, the stock or
        # the pod. So it counts as temporary, unless it rejects the body of a request to create.
        rejects_body = response.request.method == "POST" and status not in (403, 404)
        if turned_away and status != 429 and (reply is not None or rejects_body):
            return RefusedError(message, status)
        if quiet := _retry_after(response.headers.get("Retry-After", "")):
            self._quiet_until = time.monotonic() + quiet
            message += f" (it asks for a pause of {format_duration(quiet)})"
        return TemporaryError(message, maybe_done=not turned_away)

    def _redacted(self, value: object) -> object:
        if isinstance(value, dict):
            return {name: self._redacted(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._redacted(each) for each in value]
        return self.account.redact(value) if isinstance(value, str) else value

    def _gist(self, error: Exception) -> str:
        return printable(self.account.redact(first_line(error)), 200).rstrip(".")


def _pod_path(pod_id: str) -> str:
    return f"/pods/{quote(pod_id, safe='')}"


def _retry_after(header: str) -> float:
    """Seconds from a number or an HTTP date, and 0 from anything else."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return 0 if math.isnan(seconds) else min(max(0, seconds), _LONGEST_QUIET_SECONDS)
