"""What a hold costs on this machine's own GPUs, as their telemetry sees it."""

import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import holding
from benchmarks.rig import cpu_percent, machine, samples, seconds_until
from tests.support import GIB, MIB

POWER = "Power above idle (W per GPU)"
CONTEXT = "Its context on the card (MiB)"

# For the driver engine on an H100, with 20 GiB at 30%.
LIMITS = {
    POWER: 3,
    CONTEXT: 270,
    holding.RESIDENT: 110,
    holding.CPU: 0.7,
    holding.YIELDING_CPU: 2.5,
    holding.RACES_LOST: 0,
}
START_RATIO = 0.10

# Floats, kernels in a step, and the pause after it.
NEIGHBOURS = {
    "Large kernels, without pause": (2**28, 8, 0),
    "Small kernels, without pause": (2**20, 100, 0),
    "Small kernels with pauses": (2**20, 100, 0.002),
    "One request every 12 ms": (2**20, 20, 0.012),
}
_NEIGHBOUR_JOB = Path(__file__).with_name("neighbour_job.py")
_SETTLE_SECONDS = 15  # an H200's clocks took 9 s to fall


@contextmanager
def _this_machine(telemetry):
    with machine(0) as box:
        mask = telemetry.backend.mask(telemetry.gpus, "uuid")
        box.env = {name: value for name, value in (box.env | mask).items() if value is not None}
        yield box


def _size_gib(telemetry):
    return max(1, min(20, *(each.free_bytes // GIB // 2 for each in telemetry.read())))


def _end(hold, telemetry):
    hold.kill()
    seconds_until(lambda: max(telemetry.used()) < 64 * MIB)


def _steady_state(telemetry):
    """Mean watts and utilization. The energy counter misses no spike, but not every card has it."""
    time.sleep(_SETTLE_SECONDS)
    first, began = telemetry.read(), time.monotonic()
    taken = samples(telemetry.read, 5, 0.25)
    seconds = time.monotonic() - began

    def mean(values):
        return None if None in values else statistics.fmean(values)

    watts = [reading.watts for sample in taken for reading in sample]
    if all(reading.joules is not None for reading in first):
        watts = [(b.joules - a.joules) / seconds for a, b in zip(first, taken[-1], strict=True)]
    return mean(watts), mean([reading.utilization for sample in taken for reading in sample])


def cost(telemetry, contenders):
    """Figures by contender."""
    count, gib, used = len(telemetry.gpus), _size_gib(telemetry), telemetry.used
    idle_watts, _ = _steady_state(telemetry)
    with _this_machine(telemetry) as box:
        results = holding.start_times(box, used, contenders, count, gib, rounds=3)
        for contender in contenders:
            hold, _ = holding.start_holding(box, used, contender, count, gib)
            watts, utilization = _steady_state(telemetry)
            context = (max(used()) - gib * GIB) / MIB
            _end(hold, telemetry)
            results[contender.name] |= {
                "Held per GPU (GiB)": gib,
                "Mean utilization (%)": utilization,
                POWER: None if None in (watts, idle_watts) else watts - idle_watts,
                CONTEXT: context,
                **holding.cost(box, used, contender, count, gib, repeats=2),
                **holding.left_after_release(box, used, contender, telemetry.backend.vendor),
            }
            if contender.engine == "driver":
                results[contender.name] |= _yielding(box, telemetry, contender, gib)
    return results


def _yielding(box, telemetry, contender, gib):
    nearly_all = telemetry.read()[0].free_bytes - 2 * GIB
    hold = contender.start(box, 1, gib, *holding.YIELDING).reaches("holding")
    time.sleep(1.5)
    figures = {holding.YIELDING_CPU: cpu_percent(hold.pid, 4)}
    figures[holding.RACES_LOST] = holding.races_lost(box, hold, nearly_all)
    _end(hold, telemetry)
    return figures


def neighbours(telemetry, contenders):
    """By contender, each job's step time beside its hold, against the same job alone."""
    gib, results = _size_gib(telemetry), {}
    with _this_machine(telemetry) as box:

        def step_seconds(shape):
            job = box.spawn(sys.executable, _NEIGHBOUR_JOB, *shape)
            assert job.code == 0, job.err
            return float(job.out)

        alone = {label: step_seconds(shape) for label, shape in NEIGHBOURS.items()}
        for contender in contenders:
            hold, _ = holding.start_holding(box, lambda: telemetry.used()[:1], contender, 1, gib)
            results[contender.name] = {
                f"{label}: step time against alone": step_seconds(shape) / alone[label]
                for label, shape in NEIGHBOURS.items()
            }
            _end(hold, telemetry)
    return results
