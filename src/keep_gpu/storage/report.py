"""What a job or a block used: one typed record, in words, and as JSON where `--report` says."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from keep_gpu.errors import SettingsError
from keep_gpu.system import files
from keep_gpu.system.files import absolute, draft_of, write_atomically
from keep_gpu.system.text import printable
from keep_gpu.units import Timestamp, format_bytes, format_duration

Outcome = Literal["completed", "failed", "oom", "timeout", "cancelled"]
Method = Literal["per-process", "device-total", "torch"]

_METHOD_WORDS = {
    "per-process": "sampled per process",
    "device-total": "estimated from the device's total",
    "torch": "from torch's counters",
}


@dataclass(kw_only=True)
class GPUReport:
    """One GPU's part of a report. Unknown is `None`."""

    uuid: str | None = None
    peak_bytes: int | None = None
    peak_percent_of_headroom: float | None = None
    mean_utilization: float | None = None
    shortfall_bytes: int | None = None  # the part of the refused allocation that did not fit
    headroom_bytes: int | None = None  # what was free for the job at its start
    method: Method | None = None
    keeper_bytes: int = 0  # what keep-gpu itself occupied throughout
    leaked_bytes: int | None = None  # only from `measure(cleanup=True)`
    neighbours: list[str] = field(default_factory=list)
    partial: bool = False  # the telemetry failed for some of the time, which the figures miss
    given: bool = True  # false: the job went there by itself

    def set_peak(self, peak_bytes: int | None, headroom_bytes: int | None) -> None:
        self.peak_bytes, self.headroom_bytes = peak_bytes, headroom_bytes
        if peak_bytes is not None and headroom_bytes:
            self.peak_percent_of_headroom = round(100 * peak_bytes / headroom_bytes, 1)


@dataclass(kw_only=True)
class JobReport:
    """`gpus` is keyed by the caller's GPU numbers, as strings. `outcome` is set at the end."""

    version: int = 1
    name: str | None = None
    command: str | None = None
    queued_at: Timestamp | None = None
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    waited_seconds: float = 0.0
    runtime_seconds: float = 0.0
    gpus: dict[str, GPUReport] = field(default_factory=dict)
    leaked_bytes: int | None = None  # on all GPUs; only from `measure(cleanup=True)`
    simulated: bool = False
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        ending = "out of memory" if self.outcome == "oom" else self.outcome or "running"
        code = "" if self.exit_code is None else f" (exit {self.exit_code})"
        waited = (
            f", waited {format_duration(self.waited_seconds)}" if self.waited_seconds >= 1 else ""
        )
        lines = [f"{ending}{code} after {format_duration(self.runtime_seconds)}{waited}"]
        label = "simulated GPU" if self.simulated else "GPU"
        lines += [f"{label} {number}: {_usage(gpu)}" for number, gpu in self.gpus.items()]
        return "\n  ".join(map(printable, lines + self.notes))


def _usage(gpu: GPUReport) -> str:
    parts = ["peak unknown" if gpu.peak_bytes is None else f"peak {format_bytes(gpu.peak_bytes)}"]
    if gpu.peak_percent_of_headroom is not None and gpu.headroom_bytes:
        share = gpu.peak_percent_of_headroom
        parts.append(f"{share:.0f}% of the {format_bytes(gpu.headroom_bytes)} free for it")
    if gpu.mean_utilization is not None:
        parts.append(f"{gpu.mean_utilization:.0f}% busy on average")
    if gpu.partial:
        parts.append("while the telemetry worked")
    if not gpu.given:
        parts.append("although the job was not given it")
    if gpu.leaked_bytes:
        parts.append(f"{format_bytes(gpu.leaked_bytes)} leaked")
    if gpu.keeper_bytes:
        parts.append(f"beside {format_bytes(gpu.keeper_bytes)} of keep-gpu's own")
    return ", ".join(parts) + (f" ({_METHOD_WORDS[gpu.method]})" if gpu.method else "")


class ReportFile:
    """The report's file, or `-` for stdout."""

    def __init__(self, path: str) -> None:
        self.path = absolute(path)
        self._given, self._to_stdout = path, path == "-"

    def check(self) -> str:
        """Before the job runs, not after. Returns a path that means the same in any folder."""
        if (path := self._given) == "-":
            return path
        try:
            if self.path.is_dir():
                raise SettingsError(f"cannot write the report {path}: it is a folder")
            if files.exists(self.path) and not os.access(self.path, os.W_OK):
                raise SettingsError(f"cannot write the report {path}: Permission denied")
            if not self._is_stream:
                draft = draft_of(self.path.resolve())
                draft.touch(exist_ok=False)
                draft.unlink()
        except OSError as error:
            raise SettingsError(f"cannot write the report {path}: {error.strerror}") from None
        return str(self.path)

    @property
    def _is_stream(self) -> bool:
        """Such as /dev/stdout or a FIFO, which must be written to and never replaced."""
        special = files.exists(self.path) and not self.path.is_file()
        return special or self.path.parent in (Path("/dev"), Path("/dev/fd"))

    def deliver_unless_a_stream(self, report: JobReport) -> None:
        """Deliver only to a regular file or stdout, when there is no time to wait for a reader."""
        if not self._is_stream:
            self.deliver(report)

    def deliver(self, report: JobReport) -> None:
        """A failure goes into the report's notes, since it must not change the job's result."""
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        try:
            if self._to_stdout:
                print(text, end="", flush=True)
            elif self._is_stream:
                with self.path.open("a") as stream:
                    stream.write(text)
            else:
                write_atomically(self.path.resolve(), text)
        except OSError as error:
            report.notes.append(f"could not write the report: {error.strerror}")
