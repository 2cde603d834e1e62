"""Whether a hold fits a cluster, why it is not held yet, and when that is worth telling. Pure.

Ray's own verdict is no use here: it is the same for a cluster that is too small and a busy one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from keep_gpu.ray.ray_records import HoldState, RayHoldStatus, Shape
from keep_gpu.status import State
from keep_gpu.system.text import plural

_MOST_NODES_NAMED = 8


@dataclass(frozen=True)
class Resources:
    gpus: float = 0
    cpus: float = 0


@dataclass(frozen=True)
class Node:
    name: str
    total: Resources
    free: Resources | None  # None if Ray does not tell


class Verdict(Enum):
    FITS = "fits"
    GPUS_BUSY = "gpus busy"  # too few GPUs are free
    CPUS_BUSY = "cpus busy"  # enough GPUs are free, but too few CPUs
    SPLIT = "split"  # enough is free, in the wrong places
    NEVER = "never"  # not even if the cluster were idle
    UNKNOWN = "unknown"  # it would fit an idle cluster, and what is free is not known


@dataclass(frozen=True)
class Fit:
    verdict: Verdict
    reason: str


def fit(shape: Shape, nodes: Sequence[Node]) -> Fit:
    totals = [node.total for node in nodes]
    if problem := _shortage(shape, totals, "in the cluster") or _misplacement(shape, totals):
        return Fit(Verdict.NEVER, f"it can never fit this cluster: {problem} ({_sizes(nodes)})")
    free = [node.free for node in nodes if node.free is not None]
    if len(free) < len(nodes):
        return Fit(
            Verdict.UNKNOWN,
            f"Ray has not placed it, and does not tell what is free ({_sizes(nodes)})",
        )
    if problem := _shortage(shape, free, "free"):
        if _sum(free).gpus < shape.gpus:
            return Fit(Verdict.GPUS_BUSY, f"the GPUs are busy: {problem} ({_vacancies(nodes)})")
        return Fit(Verdict.CPUS_BUSY, f"the CPUs are busy: {problem} ({_vacancies(nodes)})")
    if problem := _misplacement(shape, free):
        return Fit(
            Verdict.SPLIT,
            f"enough is free in total, but split across nodes: {problem} ({_vacancies(nodes)})",
        )
    return Fit(Verdict.FITS, f"it fits, but Ray has not placed it yet ({_vacancies(nodes)})")


def _sum(nodes: Sequence[Resources]) -> Resources:
    """A bundle takes whole GPUs and CPUs, so what fractional tasks leave over does not add up."""
    return Resources(sum(int(node.gpus) for node in nodes), sum(int(node.cpus) for node in nodes))


def _shortage(shape: Shape, nodes: Sequence[Resources], where: str) -> str | None:
    there = _sum(nodes)
    if there.gpus < shape.gpus:
        return f"{plural(shape.gpus, 'GPU')} needed, {there.gpus:g} {where}"
    if there.cpus < shape.cpus:
        return f"{plural(shape.cpus, 'CPU')} needed, {there.cpus:g} {where}"
    return None


def _misplacement(shape: Shape, nodes: Sequence[Resources]) -> str | None:
    """Why the bundles cannot be laid out, given that the sums suffice.

    Counting is exact: the GPU bundles are all alike, and any CPU left over takes a CPU bundle.
    """
    if shape.strategy == "strict-pack":
        if any(node.gpus >= shape.gpus and node.cpus >= shape.cpus for node in nodes):
            return None
        return f"strict-pack needs {_amounts(Resources(shape.gpus, shape.cpus))} on one node"
    room = sum(_room_for_gpu_bundles(shape, node) for node in nodes)
    if room < shape.gpus:
        return (
            f"each GPU needs {plural(shape.cpus_per_gpu, 'CPU')} on its own node, "
            f"which leaves room for {room} of {shape.gpus}"
        )
    if shape.strategy == "strict-spread":
        return _too_few_nodes(shape, nodes)
    return None


def _too_few_nodes(shape: Shape, nodes: Sequence[Resources]) -> str | None:
    """Why the bundles cannot each have a node of their own."""
    for_gpu = {n for n, node in enumerate(nodes) if _room_for_gpu_bundles(shape, node) >= 1}
    for_cpu = {n for n, node in enumerate(nodes) if node.cpus >= 1}
    if (found := len(for_gpu)) < shape.gpus:
        return f"strict-spread needs {shape.gpus} nodes with room for a GPU, and finds {found}"
    if (found := len(for_cpu)) < shape.cpu_bundles:
        return f"strict-spread needs {shape.cpu_bundles} nodes with a CPU, and finds {found}"
    if (found := len(for_gpu | for_cpu)) < (bundles := len(shape.bundles)):
        return f"strict-spread needs a node for each of {bundles} bundles, and finds {found}"
    return None


def _room_for_gpu_bundles(shape: Shape, node: Resources) -> int:
    return int(min(node.gpus, node.cpus / shape.cpus_per_gpu) if shape.cpus_per_gpu else node.gpus)


def _amounts(resources: Resources) -> str:
    return f"{plural(int(resources.gpus), 'GPU')} and {plural(int(resources.cpus), 'CPU')}"


def _sizes(nodes: Sequence[Node]) -> str:
    return _listing([f"{node.name} has {_amounts(node.total)}" for node in _of_note(nodes)])


def _vacancies(nodes: Sequence[Node]) -> str:
    return _listing(
        [
            f"{node.name} has {node.free.gpus:g}/{node.total.gpus:g} GPUs "
            f"and {node.free.cpus:g}/{node.total.cpus:g} CPUs free"
            for node in _of_note(nodes)
            if node.free is not None
        ]
    )


def _of_note(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that offer anything, those with the most free GPUs first."""

    def rank(node: Node) -> tuple[float, float, str]:
        free_gpus = 0 if node.free is None else node.free.gpus
        return -free_gpus, -node.total.gpus, node.name

    offering = [node for node in nodes if node.total != Resources()]
    return sorted(offering, key=rank)


def _listing(lines: list[str]) -> str:
    if (more := len(lines) - _MOST_NODES_NAMED) > 0:
        lines = [*lines[:_MOST_NODES_NAMED], f"and {more} more"]
    return "; ".join(lines) or "no node has a GPU or a CPU"


# How long each state on the way to a hold normally lasts. Ray's view of what is free lags, so even
# a refusal takes a moment.
_USUAL_SECONDS = {"pending": 2, "allocating": 10, "unresponsive": 0}
_PLACING_SECONDS = 15  # for a pending group that may well fit


@dataclass(frozen=True)
class Delay:
    """Delays are equal if their cause is.

    The reason is left out of that: it has amounts, which change all the time on a busy cluster.
    """

    state: HoldState
    reason: str = field(compare=False)
    verdict: Verdict | None = None  # while pending
    late_bundles: tuple[int, ...] = ()  # while allocating

    @classmethod
    def of(cls, status: RayHoldStatus, check_fit: Callable[[], Fit]) -> "Delay | None":
        """`None` once the hold has been obtained.

        A status has no verdict, so a pending hold's verdict and reason both come from `check_fit`.
        """
        if status.state not in _USUAL_SECONDS:
            return None
        if status.state == "pending":
            outlook = check_fit()
            return cls(status.state, outlook.reason, verdict=outlook.verdict)
        late = tuple(gpu.bundle for gpu in status.gpus if gpu.state == State.ALLOCATING)
        return cls(status.state, status.reason, late_bundles=late)

    @property
    def usual_seconds(self) -> float:
        """For this long in its state, the delay is neither news nor a reason to give up."""
        if self.verdict in (Verdict.FITS, Verdict.UNKNOWN):
            return _PLACING_SECONDS
        return _USUAL_SECONDS[self.state]
