"""The one doorway to RunPod, and its key. Neither the key nor an httpx error gets past it."""

import io
import ipaddress
import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httpx
from dotenv import dotenv_values

from keep_gpu import __version__
from keep_gpu.errors import SettingsError
from keep_gpu.runpod import payloads
from keep_gpu.runpod.offers import Catalog, Offer, OfferFilter
from keep_gpu.runpod.payloads import BadReplyError, Pod, PodRequest, RefusedError, TemporaryError
from keep_gpu.system import files
from keep_gpu.system.text import first_line, printable
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)


KEY_VARIABLE = "RUNPOD_API_KEY"
URL_VARIABLE = "RUNPOD_API_BASE_URL"
DEFAULT_URL = "https://api.runpod.io"

_SHORTEST_SECRET = 6  # anything shorter is a placeholder, and hiding it would garble plain words


@dataclass(frozen=True)
class Account:
    key: str = field(repr=False)
    base_url: str
    key_source: str = KEY_VARIABLE

    @classmethod
    def load(cls, env_file: Path | None = None) -> "Account":
        """A file that is named must hold the key: falling back could bill another account."""
        values = _read(env_file) if env_file else os.environ
        source = f"{KEY_VARIABLE} in {env_file}" if env_file else KEY_VARIABLE
        key = (values.get(KEY_VARIABLE) or "").strip()
        if not key:
            raise SettingsError(
                f"{env_file} gives no key; it needs a line {KEY_VARIABLE}=your-key"
                if env_file
                else f"no RunPod API key; set {KEY_VARIABLE}, or name a file with --env-file"
            )
        # Checked here because the HTTP library would quote the header that it rejects.
        if stray := re.search(r"[^A-Za-z0-9._~+/=-]", key):
            raise SettingsError(
                f"{source} is not a key: character {stray.start() + 1} is a space, line break, "
                "quotation mark or other sign that keys do not have; copy the key again"
            )
        url = values.get(URL_VARIABLE) or os.environ.get(URL_VARIABLE) or DEFAULT_URL
        account = cls(key, _checked_url(url), source)
        if urlsplit(account.base_url).scheme == "http" and not account.is_local:
            log.warning("%s is plain http, so the key travels unencrypted", URL_VARIABLE)
        return account

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def redact(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= _SHORTEST_SECRET else text

    def redact_log(self, logger: logging.Logger) -> None:
        """Keep the key out of all that this logger writes from now on."""

        def hide_key(record: logging.LogRecord) -> bool:
            record.msg, record.args = self.redact(record.getMessage()), ()
            return True

        logger.addFilter(hide_key)


def _checked_url(url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/v2")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[^!-~]|[@?#]", url):
        # Not repeated in the message: it may hold a password, or be the key in the wrong variable.
        raise SettingsError(f"{URL_VARIABLE} is not a scheme and a host, like {DEFAULT_URL}")
    return url


def _read(path: Path) -> Mapping[str, str | None]:
    return dotenv_values(stream=io.StringIO(files.read_text(path)), interpolate=False)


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
        return payloads.catalog(self._request("GET", "/catalog/gpus", query), cloud, wanted.count)

    def create(self, request: PodRequest, offer: Offer, wanted: OfferFilter) -> Pod:
        """Not idempotent. `Launch` is the safe way to call it."""
        return payloads.pod(self._request("POST", "/pods", body=request.body(offer, wanted)))

    def pod(self, pod_id: str) -> Pod:
        return payloads.pod(self._request("GET", _pod_path(pod_id)))

    def pods(self) -> list[Pod]:
        """Every pod that is billed to the account, so members of clusters too."""
        pods: dict[str, Pod] = {}  # by id, as the pages can shift while we read
        query = {"includeClusterPods": "true"}
        cursors = set()
        while True:
            page, cursor = payloads.pod_page(self._request("GET", "/pods", query))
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
        said = "its reply is not JSON" if reply is None else payloads.problem(reply)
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
