"""A pod as we ask for it, and as RunPod reports it. No I/O."""

import secrets
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from keep_gpu.remote.runpod.money import format_price, rounded
from keep_gpu.remote.runpod.offers import Offer, OfferFilter
from keep_gpu.system.text import printable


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
