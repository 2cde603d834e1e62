"""Measure keep-gpu, and print Markdown tables. On the simulator, a missed target is exit 1."""

import argparse
import compileall
import math
import sys
import tempfile
from pathlib import Path

import keep_gpu
from benchmarks import holding, rig, sharing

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


def compare(contenders, measure):
    results = {contender.name: measure(contender) for contender in contenders}
    labels = dict.fromkeys(label for figures in results.values() for label in figures)
    show(
        ["", *results],
        [[label, *(each.get(label) for each in results.values())] for label in labels],
    )
    return results


def holding_misses(others):
    contenders = [*others, rig.ours("driver"), rig.ours("torch")]
    with rig.machine() as box:
        starts = holding.start_times(box, box.used, contenders, 2)
    results = compare(contenders, lambda each: starts[each.name] | simulate(each))
    theirs = results[others[0].name] if others else None
    for engine in ("driver", "torch"):
        figures = results[engine]
        for label, most in limits(engine, theirs).items():
            if figures[label] > most:
                yield f"{engine}: {label}: {figures[label]:.3g} is above {most:.3g}"
        for period in PERIODS_MS:
            if not figures[holding.lowest(period)]:
                yield f"{engine}: a sample of {period} ms read 0"


def sharing_misses():
    rows = [row for benchmark in sharing.ALL for row in benchmark()]
    show(["", "Measured", "Limit"], rows)
    return [f"{label}: {value:.3g} is above {most}" for label, value, most in rows if value > most]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("part", nargs="?", choices=["holding", "sharing", "hardware"])
    parser.add_argument("--no-baseline", action="store_true", help="do not install KeepGPU 1.0.0")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(keep_gpu.__file__).parent, quiet=1)  # as pip does at install
    with tempfile.TemporaryDirectory() as folder:
        alone = arguments.no_baseline or arguments.part == "sharing"
        others = [] if alone else [rig.baseline(folder)]
        if arguments.part == "hardware":
            telemetry = rig.Telemetry()
            print(f"On {', '.join(gpu.name for gpu in telemetry.gpus)}:\n")
            contenders = others + [rig.ours(engine) for engine in telemetry.backend.engines]
            compare(contenders, lambda contender: holding.on_hardware(telemetry, contender))
            return 0
        print("All figures are simulated.\n")
        misses = list(holding_misses(others)) if arguments.part != "sharing" else []
        misses += sharing_misses() if arguments.part != "holding" else []
    print("\n".join(f"MISSED {miss}" for miss in misses) or "Every target is met.")
    return bool(misses)


sys.exit(main())
