"""Follow a job's stderr, and judge whether out-of-memory is what ended it.

A job may print such an error and carry on. So an error counts only while it is recent, little
has followed it from the same process, no unrelated exception has, and the GPU has fallen quiet.
Since only the end of the output matters, it is kept as it comes and read when a verdict is due.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from keep_gpu.jobs.oom import diagnosis
from keep_gpu.jobs.oom.transcript import (
    Message,
    Tail,
    Transcript,
    is_exception,
    pattern,
    transcribe,
    undecorate,
)
from keep_gpu.jobs.oom.wordings import AFTERMATH, SYMPTOM, Kind
from keep_gpu.system.text import printable


class _Limits(NamedTuple):
    """For how many seconds and lines of output an error may still be what ended the job."""

    seconds: float
    lines: int


_PRINTED = _Limits(5.0, 20)
_RAISED = _Limits(120.0, 500)  # its launcher may take a while to wind down

_TELEMETRY_LAG_SECONDS = 2.5
_EXCEPTION_REACH = 1000  # characters of an exception's text, which may have several lines
_MOST_SUSPECTS = 64
_LONGEST_ERROR = 300

_RAISES = pattern(r"(?:Error|Exception)[]:(]|what\(\)")
_STACK = pattern(r"Traceback|terminate called|(?:frame)?#\d|Aborted|SIGABRT")
_WORKER = pattern(r"Process [\w:-]{1,60}:$|Exception in thread")  # heads its traceback
_CHAINED = pattern(r"During handling of the above|The above exception was the direct cause")
_NOISE = pattern(r"Exception ignored|Exception in thread")  # of an interpreter that is going down


@dataclass
class _Suspect:
    refusal: diagnosis.FailedAllocation
    seen_at: float
    limits: _Limits
    only_warned: bool  # it counts once an exception bears it out
    in_worker: bool  # so what is raised later under the same label is from another process
    lines_since: int = 0
    excused: bool = False  # the next exception does not show that the job carried on

    def is_outlived_by(self, message: Message) -> bool:
        """Whether this next message from the same source shows that the job carried on."""
        if message.is_exception:
            symptom = SYMPTOM.search(message.text)
            if not (symptom or self.excused or self.in_worker or AFTERMATH.search(message.text)):
                return True
            self.excused = False
            if symptom and self.only_warned:
                self.only_warned, self.limits = False, _RAISED
        elif _CHAINED.match(message.text) or _NOISE.match(message.text):
            self.excused = True
        elif _STACK.match(message.text) and message.at - self.seen_at <= _PRINTED.seconds:
            self.limits = _RAISED  # a crash has begun, and its exception will decide
        self.lines_since += message.line_count
        return self.lines_since > self.limits.lines


class OomWatch:
    def __init__(self) -> None:
        self.worked_at = -math.inf  # when a job of one process was last seen at work on its GPU
        self._tail = Tail()

    def feed(self, chunk: bytes, now: float) -> None:
        self._tail.append(chunk, now)

    def verdict(self, now: float) -> list[diagnosis.FailedAllocation]:
        """The refusals that can have ended a job which failed at `now`."""
        suspects = self._suspects(math.inf)
        return diagnosis.most_telling(
            each.refusal for each in suspects if now - each.seen_at <= each.limits.seconds
        )

    def unanswered(self, until: float = math.inf) -> list[diagnosis.FailedAllocation]:
        """The refusals, however old, that no work or output has outlived: those of a hung job.

        Output after `until` is left out, since a job that is being ended says unrelated things.
        """
        return diagnosis.most_telling(each.refusal for each in self._suspects(until))

    def last_error(self) -> str | None:
        """The last exception that is more than a launcher's echo of one, or else the last line."""
        lines = [
            text for line in self._tail.lines()[-_RAISED.lines :] if (text := undecorate(line.text))
        ]
        raised = list(filter(is_exception, lines))
        causes = [line for line in raised if not AFTERMATH.search("".join(line.split()))]
        return printable((causes or raised or lines)[-1], _LONGEST_ERROR) if lines else None

    def _suspects(self, until: float) -> list[_Suspect]:
        lines = [line for line in self._tail.lines() if line.at <= until]
        suspects = [suspect for each in transcribe(lines) for suspect in _left_standing(each)]
        quiet_since = self.worked_at - _TELEMETRY_LAG_SECONDS
        standing = (
            each for each in suspects if not each.only_warned and each.seen_at > quiet_since
        )
        return sorted(standing, key=lambda each: each.seen_at)


def _left_standing(transcript: Transcript) -> list[_Suspect]:
    findings = defaultdict(list)
    for finding in diagnosis.find(transcript):
        findings[finding.message].append(finding)
    suspects: list[_Suspect] = []
    exception_start, in_worker, before = -math.inf, False, ""
    for index, message in enumerate(transcript.messages):
        if message.is_exception:
            exception_start = message.start
        elif message.text.startswith("Traceback") and not _CHAINED.match(before):
            in_worker = bool(_WORKER.match(before))
        before = message.text
        in_exception = message.start - exception_start < _EXCEPTION_REACH
        found = [_suspect(each, message, in_exception, in_worker) for each in findings[index]]
        for suspect in suspects:
            # An exception that is itself about memory is no sign of having carried on.
            suspect.excused |= bool(found) and message.is_exception
        suspects = [each for each in suspects if not each.is_outlived_by(message)]
        suspects = (suspects + found)[-_MOST_SUSPECTS:]
    return suspects


def _suspect(
    finding: diagnosis.Finding, message: Message, in_exception: bool, in_worker: bool
) -> _Suspect:
    raised = in_exception or finding.kind is Kind.FATAL or _RAISES.search(finding.lead)
    return _Suspect(
        finding.refusal,
        message.at,
        _RAISED if raised else _PRINTED,
        only_warned=finding.kind is Kind.RETRY,
        in_worker=in_worker and in_exception,
    )
