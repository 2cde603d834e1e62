"""Measure keep-gpu, and print Markdown tables. A missed limit is exit 1."""

import argparse
import compileall
import math
import sys
import tempfile
from pathlib import Path

import keep_gpu
from benchmarks import (
    day,
    hardware,
    holding,
    lending,
    machines,
    rig,
    serving,
    sharing,
    sweeps,
    working,
)

PERIODS_MS = (200, 1000)


def show(header, rows):
    def cell(value):
        if isinstance(value, float):
            return (
                "no" if math.isinf(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            )
        return "-" if value is None else str(value)

    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(cell, row)), "|")
    print(flush=True)


def simulate(contender):
    with rig.machine() as box:
        figures = holding.cost(box, box.used, contender, 2)
        figures |= holding.left_after_release(box, box.used, contender)
    figures |= holding.traffic(contender)
    for period in PERIODS_MS:
        figures |= holding.utilization(contender, period)
        figures |= holding.politeness(contender, period, repeats=3 if contender.engine else 1)
    return figures | (holding.growth(contender) if contender.engine == "driver" else {})


def limits(engine, theirs):
    """The most that each figure may be."""
    most = {holding.CPU: 3, holding.INTERRUPT: 0.2}
    for period in PERIODS_MS:
        most[holding.off_target(period)] = most[holding.resumes(period)] = 3
        most[holding.stops(period)] = 2 * period / 1000 + 0.5
        most[f"{holding.SLOWDOWN}, {period} ms samples"] = 1.05
    if engine == "driver":
        most |= {holding.CPU: 0.75, holding.TRAFFIC: 1, holding.LEFT: 0}
        most |= {holding.CPU_GROWTH: 10, holding.MEMORY_GROWTH: 10}
        if theirs:
            most[holding.START] = 0.30 * theirs[holding.START]
            most[holding.RESIDENT] = 0.08 * theirs[holding.RESIDENT]
    return most


def show_by_contender(results):
    labels = dict.fromkeys(label for figures in results.values() for label in figures)
    rows = [[label, *(each.get(label) for each in results.values())] for label in labels]
    show(["", *results], rows)


def misses(name, figures, most):
    for label, limit in most.items():
        if figures[label] is None:
            yield f"{name}: {label}: it could not be measured"
        elif figures[label] > limit:
            yield f"{name}: {label}: {figures[label]:.3g} is above {limit:.3g}"


def measure_holding(others):
    contenders = [*others, rig.ours("driver"), rig.ours("torch")]
    with rig.machine() as box:
        starts = holding.start_times(box, box.used, contenders, 2)
    results = {each.name: starts[each.name] | simulate(each) for each in contenders}
    show_by_contender(results)
    theirs = results[others[0].name] if others else None
    for engine in ("driver", "torch"):
        yield from misses(engine, results[engine], limits(engine, theirs))
        for period in PERIODS_MS:
            if not results[engine][holding.lowest(period)]:
                yield f"{engine}: a sample of {period} ms read 0"


def measure_frugality():
    before, now = contenders = [rig.first_release(), rig.ours("driver")]
    results = holding.frugality(contenders)
    for contender in contenders:
        results[contender.name] |= holding.reaction(contender)
    show_by_contender(results)
    then = results[before.name]
    most = {label: 0.7 * then[label] for label in (holding.CPU, holding.YIELDING_CPU)}
    most |= {holding.SWING: max(then[holding.SWING], 1), holding.REACTION: 25}  # whole percents
    return misses(now.name, results[now.name], most)


def measure_rows(benchmarks):
    rows = [row for benchmark in benchmarks for row in benchmark()]
    show(["", "Measured", "Limit"], rows)
    for label, value, most in rows:
        if most is not None and value > most:
            yield f"{label}: {value:.3g} is above {most:.3g}"


def measure_hardware(others):
    telemetry = rig.Telemetry()
    print(f"On {', '.join(gpu.name for gpu in telemetry.gpus)}:\n")
    ours = [rig.ours(engine) for engine in telemetry.backend.engines]
    results = hardware.cost(telemetry, others + ours)
    show_by_contender(results)
    show_by_contender(hardware.neighbours(telemetry, others + ours[:1]))
    if "driver" in results:
        most = dict(hardware.LIMITS)
        if others:
            most[holding.START] = hardware.START_RATIO * results[others[0].name][holding.START]
        yield from misses("driver", results["driver"], most)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = {
        "holding": lambda: measure_holding(others()),
        "frugality": measure_frugality,
        "sharing": lambda: measure_rows(sharing.ALL),
        "working": lambda: measure_rows(working.ALL),
        "sweeps": lambda: measure_rows(sweeps.ALL),
        "lending": lambda: measure_rows(lending.ALL),
        "day": lambda: measure_rows(day.ALL),
        "serving": lambda: measure_rows(serving.ALL),
        "machines": lambda: measure_rows(machines.ALL),
        "hardware": lambda: measure_hardware(others()),
    }
    parser.add_argument("part", nargs="?", choices=parts, help="default: all but hardware")
    parser.add_argument("--no-baseline", action="store_true", help="do not install KeepGPU 1.0.0")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(keep_gpu.__file__).parent, quiet=1)  # as pip does at install
    if arguments.part != "hardware":
        print("All figures are simulated.\n")
    with tempfile.TemporaryDirectory() as folder:

        def others():
            return [] if arguments.no_baseline else [rig.baseline(folder)]

        chosen = (
            [arguments.part] if arguments.part else [each for each in parts if each != "hardware"]
        )
        missed = [miss for part in chosen for miss in parts[part]()]
    print("\n".join(f"MISSED {miss}" for miss in missed) or "Every limit is met.")
    return bool(missed)


sys.exit(main())
