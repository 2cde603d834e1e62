"""Prices, what is in stock, which of it is wanted, and in what order to try it. No I/O."""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from keep_gpu.errors import SettingsError
from keep_gpu.system.text import printable

_PLACES = 4


def rounded(dollars: float) -> float:
    """Drop floating point's noise: 3 * 0.20 is just above 0.60, and would break that cap."""
    return round(float(dollars), _PLACES)


def parse_price(value: str) -> float:
    # Only digits and points reach `float`, which would read 0_60 as a cap of 60 dollars.
    if match := re.fullmatch(r"\s*\$?\s*([\d.]+)\s*(/\s*(h|hr|hour))?\s*", value.lower()):
        with contextlib.suppress(ValueError):
            if 0 < (dollars := float(match[1])) < 10**6:
                return dollars
    raise SettingsError(
        f"{value!r} is not a price above zero; write US dollars an hour with a point, like 0.60"
    )


def format_price(dollars: float) -> str:
    """With cents, and up to two more places if they are needed."""
    return f"${dollars:.{_PLACES}f}".removesuffix("0").removesuffix("0") + "/h"


CLOUDS = ("secure", "community")  # in the order that a launch tries them


@dataclass(frozen=True)
class GPUType:
    id: str  # NVIDIA GeForce RTX 4090
    name: str  # RTX 4090


@dataclass(frozen=True)
class Offer:
    """A GPU type that is in stock in one cloud."""

    gpu_type: GPUType
    cloud: str
    vram_bytes: int  # of one GPU
    availability: str
    price_per_hour: float  # of all the GPUs asked for

    @property
    def key(self) -> tuple[str, str]:
        """What stays the same while the price and the stock level move."""
        return self.gpu_type.id, self.cloud

    def as_json(self) -> dict[str, object]:
        return {
            "gpu_type": self.gpu_type.id,
            "cloud": self.cloud,
            "vram_bytes": self.vram_bytes,
            "availability": self.availability,
            "price_per_hour": self.price_per_hour,
        }

    def __str__(self) -> str:
        name = printable(self.gpu_type.name)
        return f"{name} in the {self.cloud} cloud at {format_price(self.price_per_hour)}"


@dataclass(frozen=True)
class Catalog:
    """One cloud's answer: every type that it lists, and the offers among them."""

    gpu_types: Sequence[GPUType]
    offers: Sequence[Offer]


def parse_cuda_version(value: str) -> str:
    """As MAJOR.MINOR, the only form that RunPod takes for a pod. Text, as 12.10 is not 12.1."""
    match = re.fullmatch(r"([1-9]\d?)(?:\.(\d{1,2}))?", value.strip(), re.ASCII)
    if not match:
        raise SettingsError(f"{value!r} is not a CUDA version; write MAJOR.MINOR, like 12.8")
    major, minor = match.groups(default="0")
    return f"{major}.{int(minor)}"


@dataclass(frozen=True)
class OfferFilter:
    count: int = 1
    gpu_types: tuple[str, ...] = ()  # as typed; none means any
    min_vram_bytes: int = 0
    max_price: float = math.inf
    clouds: tuple[str, ...] = CLOUDS
    min_cuda: str | None = None  # of the machine's driver; RunPod applies it, not `select`

    def select(self, offers: Iterable[Offer], known: Collection[GPUType]) -> list[Offer]:
        """The offers that pass every filter, cheapest first."""
        named = {each for typed in self.gpu_types for each in _named(typed, known)}
        passing = (
            offer
            for offer in offers
            if (not self.gpu_types or offer.gpu_type in named)
            and offer.vram_bytes >= self.min_vram_bytes
            and offer.price_per_hour <= self.max_price
        )
        return sorted(passing, key=lambda offer: (offer.price_per_hour, offer.key))

    def check_spelling(self, known: Collection[GPUType]) -> None:
        """Refuse a type that does not exist, which would look like one that is never in stock."""
        for typed in self.gpu_types:
            if not _named(typed, known):
                raise SettingsError(f"RunPod has no GPU type {typed!r}; {_hint(typed, known)}")


def _named(typed: str, known: Collection[GPUType]) -> list[GPUType]:
    """The type of exactly that name, or else all that have it as whole words: L4 is not L40."""
    wanted = _squeezed(typed)
    exact = [each for each in known if wanted in (_squeezed(each.id), _squeezed(each.name))]
    return exact or [each for each in known if wanted in _phrases(each)]


def _hint(typed: str, known: Collection[GPUType]) -> str:
    from difflib import SequenceMatcher  # only mistakes need it

    def likeness(gpu_type: GPUType) -> float:
        pairs = (SequenceMatcher(a=_squeezed(typed), b=phrase) for phrase in _phrases(gpu_type))
        # `quick_ratio` ignores order, which brings 4900 nearer to 4090 than to 4080.
        return max(((pair.ratio() + pair.quick_ratio()) / 2 for pair in pairs), default=0)

    ranked = sorted(known, key=lambda each: (-likeness(each), each.name))
    good_enough = max(0.6, likeness(ranked[0]) - 0.05)
    if near := [repr(each.name) for each in ranked[:3] if likeness(each) >= good_enough]:
        return f"did you mean {' or '.join(near)}?"
    return f"it has {printable(', '.join(sorted(each.name for each in known)))}"


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _squeezed(text: str) -> str:
    return "".join(_words(text))


def _phrases(gpu_type: GPUType) -> set[str]:
    """Every run of consecutive words in the type's id or name, squeezed."""
    return {
        "".join(words[start:end])
        for words in (_words(gpu_type.id), _words(gpu_type.name))
        for start in range(len(words))
        for end in range(start + 1, len(words) + 1)
    }


def launch_order(offers: Collection[Offer]) -> list[Offer]:
    """The types by their cheapest offer, each in the secure and then in the community cloud."""

    def rank(offer: Offer) -> tuple[float, str, int]:
        cheapest = min(each.price_per_hour for each in offers if each.gpu_type == offer.gpu_type)
        return cheapest, offer.gpu_type.id, CLOUDS.index(offer.cloud)

    return sorted(offers, key=rank)


def changes(before: Sequence[Offer], after: Sequence[Offer]) -> list[tuple[str, Offer]]:
    """Each offer that is now `available`, `changed` or `gone`."""
    old, new = {offer.key for offer in before}, {offer.key for offer in after}
    return [
        *(("gone", offer) for offer in before if offer.key not in new),
        *(
            ("changed" if offer.key in old else "available", offer)
            for offer in after
            if offer not in before
        ),
    ]
