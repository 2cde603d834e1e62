"""What is sent to RunPod and what comes back, as our records and errors. No I/O.

The field names and spellings of its replies stop here.
"""

import contextlib
import math
import re
import secrets
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.runpod.offers import Catalog, GPUType, Offer, OfferFilter, format_price, rounded
from keep_gpu.system.text import printable
from keep_gpu.units import GIB, format_time


class RequestError(KeepGPUError):
    """A request failed. If `maybe_done`, RunPod may have carried it out all the same."""

    maybe_done = True


class TemporaryError(RequestError, UnavailableError):
    """No usable answer came, but one may come later."""

    def __init__(self, message: str, *, maybe_done: bool) -> None:
        super().__init__(message)
        self.maybe_done = maybe_done


class BadReplyError(RequestError, UnavailableError):
    """RunPod reported success, in a shape that its specification does not allow."""


class RefusedError(RequestError):
    """RunPod said no."""

    maybe_done = False

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        if status in (401, 403):
            self.exit_code = NotPermittedError.exit_code
        elif status in (400, 413, 422):
            self.exit_code = SettingsError.exit_code

    @property
    def for_capacity(self) -> bool:
        # An invalid request gets a 400 too, and only this phrase tells the two apart.
        return self.status == 400 and "no longer any instances available" in str(self).lower()


def unique_name(stem: str) -> str:
    """Creation has no idempotency key, so only the name can identify a pod whose reply was lost."""
    return f"{stem}-{secrets.token_hex(5)}"


@dataclass(frozen=True)
class PodRequest:
    name: str
    image: str
    disk_gb: int
    command: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets

    def body(self, offer: Offer, wanted: OfferFilter) -> dict[str, object]:
        gpu: dict[str, object] = {"id": offer.gpu_type.id, "count": wanted.count}
        if wanted.min_cuda:
            gpu["minCudaVersion"] = wanted.min_cuda
        return {
            "name": self.name,
            "image": self.image,
            "gpu": gpu,
            "cloud": offer.cloud.upper(),
            "disk": self.disk_gb,
            "startSsh": True,
            "ports": ["22/tcp"],  # without it there is a shell, but no scp or rsync
            **({"args": self.command} if self.command else {}),
            **({"env": dict(self.env)} if self.env else {}),
        }


@dataclass(frozen=True)
class Pod:
    """All fields but the last are the keys of its JSON. What RunPod did not say is `None`."""

    id: str
    name: str | None
    status: str | None
    gpu_type: str | None
    gpu_count: int | None
    cloud: str | None
    price_per_hour: float | None
    created_at: str | None
    ssh_command: str | None
    container_up: bool | None = None

    @property
    def progress(self) -> str:
        """Its status, except that RunPod may call a pod running while its image downloads."""
        if self.status == "running" and self.container_up is False:
            return "waiting for its container"
        return self.status or "in an unknown state"

    @property
    def how_to_end(self) -> str:
        return printable(shlex.join(["keep-gpu", "runpod", "terminate", self.id]))

    def as_json(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "container_up"}

    def __str__(self) -> str:
        price = None if self.price_per_hour is None else format_price(self.price_per_hour)
        facts = ", ".join(fact for fact in (self.name, self.status, price) if fact)
        return printable(f"{self.id} ({facts})")


def total_price(pods: Iterable[Pod]) -> float | None:
    """What the pods cost an hour together, unless one's cost is unknown."""
    prices = [pod.price_per_hour for pod in pods]
    return None if None in prices else rounded(sum(filter(None, prices)))


T = TypeVar("T")

_LEVELS = ("NONE", "LOW", "MEDIUM", "HIGH")


def catalog(reply: object, cloud: str, count: int) -> Catalog:
    gpu_types, offers = [], []
    for entry in _required(reply, "gpus", list, "the catalog"):
        type_id = _required(entry, "id", str, "a GPU type")
        gpu_type = GPUType(type_id, _optional(entry, "name", str) or type_id)
        gpu_types.append(gpu_type)
        if offer := _offer(entry, gpu_type, cloud, count):
            offers.append(offer)
    return Catalog(gpu_types, offers)


def _offer(entry: dict[str, Any], gpu_type: GPUType, cloud: str, count: int) -> Offer | None:
    # The flag says that this cloud sells the type. Only `availability` says that it has any.
    if not _required(entry, cloud, bool, gpu_type.name):
        return None
    level = entry.get("availability")
    if level not in _LEVELS:
        raise _lacks("availability", gpu_type.name)
    largest_machine = _optional(entry.get("maxCount"), cloud, int)
    if level == "NONE" or count > (largest_machine or count):
        return None
    price = _amount(entry.get("price"), cloud)
    memory = _amount(entry, "memory")
    if price is None or memory is None:
        raise _lacks("price" if price is None else "memory", gpu_type.name)
    if not price:
        return None  # a price of 0 is a placeholder, and would pass every cap
    # Graphics memory is sold in binary gigabytes: a "16 GB" card meets 16GiB.
    return Offer(gpu_type, cloud, int(memory * GIB), level.lower(), rounded(price * count))


def pod(reply: object) -> Pod:
    """Only the id is required: a pod that is billing must never be hidden by one odd field."""
    gpu = _optional(reply, "gpu", dict)
    cost = _amount(reply, "cost")
    ssh = _optional(reply, "ssh", dict)
    return Pod(
        id=_required(reply, "id", str, "a pod"),
        name=_optional(reply, "name", str),
        status=_word(reply, "status"),
        gpu_type=_optional(gpu, "id", str),
        gpu_count=(_optional(gpu, "count", int) or 1) if gpu else None,
        cloud=_word(reply, "cloud"),
        price_per_hour=None if cost is None else rounded(cost),
        created_at=_time(reply, "createdAt"),
        ssh_command=_ssh_command(ssh, "direct") or _ssh_command(ssh, "proxy"),
        container_up=_filled(reply, "runtime"),
    )


def pod_page(reply: object) -> tuple[list[Pod], str | None]:
    """The pods on one page, and the cursor of the next page if there is one."""
    pods = [pod(entry) for entry in _required(reply, "pods", list, "the list of pods")]
    paging = _optional(reply, "pagination", dict)
    if not _optional(paging, "hasNextPage", bool):
        return pods, None
    return pods, _required(paging, "nextCursor", str, "the next page of pods")


def problem(reply: object) -> str:
    """What an error's body says went wrong."""
    gist = _optional(reply, "detail", str) or _optional(reply, "title", str) or "no reason given"
    details = (each for each in _optional(reply, "errors", list) or [] if isinstance(each, str))
    return printable("; ".join([gist, *details]), 500).rstrip(".")


def _ssh_command(ssh: object, route: str) -> str | None:
    """Built from the parts and quoted, as people paste it into a shell."""
    endpoint = _optional(ssh, route, dict)
    user, host = _optional(endpoint, "username", str), _optional(endpoint, "host", str)
    port = _optional(endpoint, "port", int)
    if not user or not host or not port or user.startswith("-"):
        return None
    return shlex.join(["ssh", f"{user}@{host}", "-p", str(port)])


def _optional(record: object, key: str, kind: type[T]) -> T | None:
    value = record.get(key) if isinstance(record, dict) else None
    return value if type(value) is kind else None  # `isinstance` would take True for an int


def _required(record: object, key: str, kind: type[T], subject: str) -> T:
    value = _optional(record, key, kind)
    if value is None or value == "":
        raise _lacks(key, subject)
    return value


def _lacks(key: str, subject: str) -> BadReplyError:
    return BadReplyError(
        f"RunPod's reply has no valid {key!r} for {printable(subject)}; its API may have changed"
    )


def _amount(record: object, key: str) -> float | None:
    whole = _optional(record, key, int)
    number = _optional(record, key, float) if whole is None else whole
    return number if number is not None and 0 <= number < math.inf else None


def _filled(record: object, key: str) -> bool | None:
    """RunPod writes "nothing yet" as null or as `{}`. A key that is left out tells nothing."""
    return bool(record[key]) if isinstance(record, dict) and key in record else None


def _word(record: object, key: str) -> str | None:
    return (_optional(record, key, str) or "").lower() or None


def _time(record: object, key: str) -> str | None:
    whole_seconds = re.sub(r"\.\d+", "", _optional(record, key, str) or "")
    with contextlib.suppress(ValueError):
        return format_time(datetime.strptime(whole_seconds, "%Y-%m-%dT%H:%M:%S%z").timestamp())
    return None
