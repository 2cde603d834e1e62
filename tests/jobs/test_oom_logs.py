"""Whole logs of failed jobs. Beside each, `NAME.right.json` has what the report must say."""

import io
import json
import logging
import random
import re
import textwrap
from pathlib import Path

import pytest
from rich.console import Console
from rich.logging import RichHandler
from rich.panel import Panel
from rich.text import Text

from keep_gpu.jobs.oom import diagnosis
from keep_gpu.jobs.oom.watch import OomWatch
from keep_gpu.storage.report import GPUReport, JobReport
from tests.support import MIB

LOGS = Path(__file__).with_name("oom_logs")
NAMES = sorted(path.stem for path in LOGS.glob("*.log"))
LABEL = re.compile(r"\[rank\d\]: |\d: |\(\w+ pid=\d+\) |")


def log(name):
    return (LOGS / f"{name}.log").read_text()


def right(name):
    """The outcome, and the shortfall of each GPU."""
    case = json.loads((LOGS / f"{name}.right.json").read_text())
    shortfall = case["shortfall_bytes"] and pytest.approx(case["shortfall_bytes"], abs=2 * MIB)
    return case["outcome"], {"0": None, "1": None} | {case["gpu"]: shortfall}


def summary(report):
    shortfalls = {number: gpu["shortfall_bytes"] for number, gpu in report["gpus"].items()}
    return report["outcome"], shortfalls


def report_of(text, chunk=MIB):
    watch, data = OomWatch(), text.encode()
    for start in range(0, len(data), chunk):
        watch.feed(data[start : start + chunk], 0)
    report = JobReport(outcome="failed", gpus={"0": GPUReport(), "1": GPUReport()})
    if refusals := watch.verdict(0.5):
        diagnosis.record(report, refusals, ["0", "1"])
    return report.to_dict()


@pytest.mark.parametrize("name", NAMES)
def test_a_log_reads_right_in_any_chunks_and_with_any_line_ends(name):
    for line_end in ("\n", "\r\n", "\r\r\n"):
        for chunk in (1, 7, MIB):
            report = report_of(log(name).replace("\n", line_end), chunk)
            assert summary(report) == right(name), (line_end, chunk)


@pytest.mark.parametrize(
    "name", ["async-neighbour", "other-nccl-deep", "other-llamacpp-abort", "other-tf-copy"]
)
def test_an_error_without_figures_is_put_on_the_gpu_that_it_names(name):
    assert report_of(log(name))["notes"] == [
        "GPU 1 ran out of memory: the error does not say by how much"
    ]


def test_figures_that_name_no_gpu_are_in_the_notes():
    assert report_of(log("other-vllm-cache"))["notes"] == [
        "a GPU ran out of memory: it asked for 8 GiB with 6.5 GiB left for its KV cache, "
        "so it needed at least 1.5 GiB more"
    ]


@pytest.mark.parametrize("name", ["async-pool", "wrapped-torch2", "guard-tf-harmless"])
def test_a_log_reads_right_through_the_command(box, name):
    job = ["sh", "-c", 'cat "$0" >&2; exit 1', LOGS / f"{name}.log"]
    box.run("run", "--gpus", "0,1", "--report", "r.json", "--", *job, expect=1)
    assert summary(json.loads((box.folder / "r.json").read_text())) == right(name)


def by_a_terminal(text, width):
    rows = (
        line[start : start + width]
        for line in text.splitlines()
        for start in range(0, len(line) or 1, width)
    )
    return "\n".join(rows)


def copied_from_a_terminal(text, width):
    return "\n".join(row.rstrip() for row in by_a_terminal(text, width).splitlines())


def between_words(text, width):
    """As a process wraps its own lines, before its launcher labels each of them."""
    rows = []
    for line in text.splitlines():
        label = LABEL.match(line)[0]
        rows += [label + row for row in textwrap.wrap(line[len(label) :], width) or [""]]
    return "\n".join(rows)


def console_of(width):
    return Console(file=io.StringIO(), width=width, height=25, force_terminal=True)


def by_rich(text, width):
    console = console_of(width)
    console.print(text, markup=False, emoji=False)
    return console.file.getvalue()


def in_a_box(text, width):
    console = console_of(width + 4)
    console.print(Panel(Text(text), border_style="red"))
    return console.file.getvalue()


@pytest.mark.parametrize(
    "wrap", [by_a_terminal, copied_from_a_terminal, between_words, by_rich, in_a_box]
)
@pytest.mark.parametrize("name", NAMES)
def test_wrapping_at_any_width_changes_nothing(name, wrap):
    widths = random.Random(f"{name} {wrap.__name__}").sample(range(30, 200), 8)
    for width in [80, *widths]:
        wrapped = wrap(log(name), width)
        assert summary(report_of(wrapped)) == right(name), f"at {width}:\n{wrapped}"


def test_richs_log_handler_may_put_a_file_name_into_the_message():
    message = log("wrapped-torch2").replace("\n", "")
    record = logging.LogRecord("demo", logging.ERROR, "/srv/demo/fit.py", 12, message, (), None)
    for width in range(60, 140):
        console = console_of(width)
        RichHandler(console=console).emit(record)
        assert summary(report_of(console.file.getvalue())) == right("wrapped-torch2"), width
