"""RunPod's JSON as our records. Its field names and spellings stop here. No I/O."""

import contextlib
import math
import re
import shlex
from datetime import datetime
from typing import Any, TypeVar

from keep_gpu.remote.runpod.errors import BadReplyError
from keep_gpu.remote.runpod.money import rounded
from keep_gpu.remote.runpod.offers import Catalog, GPUType, Offer
from keep_gpu.remote.runpod.pods import Pod
from keep_gpu.system.text import printable
from keep_gpu.units import GIB, format_time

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
