"""Follow a job's stderr in bounded memory, and judge whether out-of-memory is what ended it.

A job may print such an error and carry on. So an error counts only while it is recent, little
has followed it from the same process, no unrelated exception has, and the GPU has fallen quiet.
"""

import math
import re
from dataclasses import dataclass

from keep_gpu.jobs import oom

_LONGEST_LINE = 16 * 1024
_MOST_SOURCES = 256
_FIGURE_LINES = 8  # cudaMallocAsync puts its figures on the lines that follow

# How long an error stays the suspect. An exception's launcher may take a while to wind down.
_PRINTED_LIMITS = (5.0, 20)  # seconds, and lines
_RAISED_LIMITS = (120.0, 500)
_TELEMETRY_LAG_SECONDS = 2.5

_HINTS = (b"ut of memory", b"OOM when", b"Allocation on device", b"!handles_")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What launchers put before a rank's lines: `[rank0]: `, `[1,0]<stderr>:`, `(Worker pid=7) `, `0: `.
_SOURCE = re.compile(r"(?:(?:\[[^\]]{0,60}\](?:<\w+>)?:?|\([^)]{0,60}pid=[^)]{0,60}\)|\s*\d+:) ?)*")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?::|$)")
_CHAINED = re.compile(
    r"During handling of the above|The above exception was the direct cause"
    r"|Exception ignored|Exception in thread"  # the noise of an interpreter that is going down
)
_WARNING = re.compile(r"Warning: |^W\d{4} |^\[W\d")
# Exceptions that follow from one rank's death.
_AFTERMATH = re.compile(
    r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|SignalException"
    r"|Dist\w*Error|NCCL|[Gg]loo|Connection (?:closed|reset)|BrokenPipeError"
)


@dataclass
class _Suspect:
    text: str
    seen_at: float
    limits: tuple[float, int]
    lines_since: int = 0
    chained: bool = False  # the next exception arises from this one


class OomWatch:
    def __init__(self) -> None:
        self._partial = b""
        self.worked_at = -math.inf  # when a job of one process was last seen at work on its GPU
        self._suspects: dict[str, _Suspect] = {}  # by source

    def feed(self, chunk: bytes, now: float) -> None:
        data = self._partial + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > 2 * _LONGEST_LINE:  # no line break for ages: keep an overlap
            whole, self._partial = data, data[-_LONGEST_LINE:]
        else:
            whole, self._partial = data[:end], data[end:]
        self._forget_old(now)
        if self._suspects or any(hint in whole for hint in _HINTS):
            for line in whole.decode(errors="replace").splitlines():
                self._read(_COLOUR.sub("", line), now)

    def _read(self, line: str, now: float) -> None:
        prefix = _SOURCE.match(line)
        source = prefix[0].strip() if prefix else ""
        rest = line[prefix.end() :] if prefix else line
        suspect = self._suspects.get(source)
        found = oom.WORDINGS.search(rest)
        if found and not _WARNING.search(line[: len(line) - len(rest) + found.start()]):
            raised = re.search(r"(?:Error|Exception)\b|what\(\)", rest[: found.start()])
            text = rest[found.start() :][:_LONGEST_LINE]
            self._suspects.pop(source, None)
            self._suspects[source] = _Suspect(
                text, now, _RAISED_LIMITS if raised else _PRINTED_LIMITS
            )
            if len(self._suspects) > _MOST_SOURCES:
                del self._suspects[next(iter(self._suspects))]
        elif suspect and rest.strip():
            self._follow(source, suspect, rest)

    def _follow(self, source: str, suspect: _Suspect, line: str) -> None:
        suspect.lines_since += 1
        if suspect.lines_since <= _FIGURE_LINES and suspect.text.startswith("Allocation on"):
            suspect.text += f"\n{line[:200]}"
        survived = suspect.lines_since > suspect.limits[1]
        if _CHAINED.match(line):
            suspect.chained = True
        elif _EXCEPTION.match(line):
            survived |= not suspect.chained and not _AFTERMATH.search(line)
            suspect.chained = False
        if survived:
            del self._suspects[source]

    def _forget_old(self, now: float) -> None:
        self._suspects = {
            source: suspect
            for source, suspect in self._suspects.items()
            if now - suspect.seen_at <= suspect.limits[0]
        }

    def verdict(self, now: float) -> list[oom.Refusal]:
        """The refusals that can have ended a job which failed at `now`."""
        self.feed(b"\n", now)
        recent = self.worked_at - _TELEMETRY_LAG_SECONDS
        refusals = (
            oom.parse(each.text) for each in self._suspects.values() if each.seen_at > recent
        )
        return [refusal for refusal in refusals if refusal]
