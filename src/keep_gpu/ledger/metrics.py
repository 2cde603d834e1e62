"""A sample as Prometheus metrics. What is unknown has no series, and is never 0."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from keep_gpu.ledger.accounts import demand_on
from keep_gpu.ledger.recorder import Sample, label_of
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.system.text import printable


def _held_bytes(gpu: ListedGPU) -> float | None:
    sizes = [claim.held_bytes for claim in gpu.claims]
    return None if None in sizes else sum(filter(None, sizes))


def _utilization(gpu: ListedGPU) -> float | None:
    return None if gpu.real_utilization is None else gpu.real_utilization / 100


_OF_GPUS: dict[str, tuple[str, Callable[[ListedGPU], float | None]]] = {
    "readable": ("Whether the GPU's telemetry answers.", lambda gpu: gpu.error is None),
    "memory_capacity_bytes": ("Memory that processes can allocate.", lambda gpu: gpu.total_bytes),
    "memory_used_bytes": (
        "Memory that is taken, by holds or anything else.",
        lambda gpu: gpu.used_bytes,
    ),
    "memory_held_bytes": ("Memory that holds have reserved.", _held_bytes),
    "real_utilization_ratio": ("Utilization without keep-gpu's own batches.", _utilization),
    "power_watts": ("The GPU's power draw.", lambda gpu: gpu.watts),
}
_OF_USERS = {
    "held": "GPU time under the user's claims.",
    "idle": "Held GPU time with none of the user's work on the GPU.",
    "used": "GPU time with a process of the user's on the GPU.",
    "busy": "Used GPU time, weighted by utilization.",
    "asleep": "Used GPU time in which the user's processes had run nothing for five minutes.",
    "waited": "Time that the user's requests spent in the machine's queue.",
    "waited_on_hold": "Time in which jobs were in line on a hold of the user's.",
}


def render(sample: Sample, accept: str) -> tuple[bytes, str]:
    """The body and its content type, in the format that an Accept header asks for."""
    encode, content_type = choose_encoder(accept)
    return encode(_SampleCollector(sample)), content_type


class _SampleCollector(Collector):
    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def collect(self) -> Iterator[Metric]:
        sample, demand = self._sample, demand_on(self._sample.machine)
        yield from _of_gpus(sample)
        yield _idle_holders(sample)
        yield from _of_users(sample)
        for name, meaning, value in [
            ("queue_length", "Requests that wait for the machine.", len(demand.requests)),
            ("hold_queue_length", "Jobs in line on their owner's hold.", demand.on_holds.total()),
            ("ledger_writable", "Whether the last write succeeded.", sample.ledger_error is None),
            ("sample_timestamp_seconds", "When the machine was last read.", sample.taken_at),
        ]:
            yield GaugeMetricFamily(f"keep_gpu_{name}", meaning, value=value)


def _of_gpus(sample: Sample) -> Iterator[Metric]:
    labels = ["gpu", "uuid"]
    info = GaugeMetricFamily(
        "keep_gpu_device_info", "Always 1.", labels=[*labels, "model", "simulated"]
    )
    for gpu in sample.machine.gpus:
        details = [printable(gpu.name), str(gpu.simulated).lower()]
        info.add_metric([str(gpu.index), gpu.uuid, *details], 1)
    yield info
    for name, (meaning, read) in _OF_GPUS.items():
        family = GaugeMetricFamily(f"keep_gpu_{name}", meaning, labels=labels)
        for gpu in sample.machine.gpus:
            if (value := read(gpu)) is not None:
                family.add_metric([str(gpu.index), gpu.uuid], value)
        yield family


def _idle_holders(sample: Sample) -> Metric:
    family = GaugeMetricFamily(
        "keep_gpu_held_idle",
        "For each user who holds the GPU: 1 if none of their work is on it, else 0.",
        labels=["gpu", "uuid", "user"],
    )
    for gpu in sample.machine.gpus:
        verdicts = {label_of(claim.user, sample.totals): claim.idle for claim in gpu.claims}
        for user, idle in verdicts.items():
            if idle is not None:
                family.add_metric([str(gpu.index), gpu.uuid, printable(user)], idle)
    return family


def _of_users(sample: Sample) -> Iterator[Metric]:
    totals = {user: tally.filled() for user, tally in sample.totals.items()}
    for measure, meaning in _OF_USERS.items():
        family = CounterMetricFamily(f"keep_gpu_user_{measure}_seconds", meaning, labels=["user"])
        for user, tally in totals.items():
            seconds = getattr(tally, measure)
            if seconds is not None or measure in ("held", "waited"):  # which are always known
                family.add_metric([printable(user)], seconds or 0)
        yield family
