"""Find out-of-memory errors in what a job said, work out how much was missing, and report it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from keep_gpu.jobs.oom import wordings as words
from keep_gpu.jobs.oom.transcript import Line, Message, Transcript, pattern, transcribe
from keep_gpu.jobs.oom.wordings import Kind
from keep_gpu.storage.report import JobReport
from keep_gpu.units import format_bytes

_MOST_FINDINGS = 500  # of one transcript; the last ones

# How far from a wording to look, in characters.
_FIGURES_REACH = 4000  # PyTorch lists every process on the card among its figures
_LEAD_REACH = 300
_NEAR_REACH = 100
_WORD_REACH = 10  # into the message before, in case a wrap was taken for that message's end

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_NUMBER = r"(\d{1,20}(?:\.\d{1,4})?)"
_SIZE = rf"{_NUMBER} (bytes|[KMG]iB)"
_GPU = pattern(
    r"GPU (\d{1,3})(?: has|;|\.)",
    r"on device (?:ordinal |cuda:)?(\d{1,3})(?!\d)",
    r"(?:GPU[:=]|current device: )(\d{1,3})(?!\d)",
    r"(?:CUDA|ROCm)(\d{1,3}) buffer",
    r"\A\[(\d{1,3})\]",
)


class Room(Enum):
    """What a message tells of the memory that was left, in a report's words."""

    FREE = "{} free"
    AT_MOST = "at most {} free"
    CACHE = "{} left for its KV cache"


@dataclass(frozen=True)
class FailedAllocation:
    """A refused allocation. Few libraries give the figures."""

    gpu: int | None = None  # as numbered by the process that was refused
    asked_bytes: int | None = None
    room_bytes: int | None = None
    cap_bytes: int | None = None  # set if a per-process cap, not the card, was the limit
    room: Room = Room.FREE

    @property
    def shortfall_bytes(self) -> int | None:
        """A lower bound."""
        if self.asked_bytes is None or self.room_bytes is None:
            return None
        return max(0, self.asked_bytes - self.room_bytes)


@dataclass(frozen=True)
class Finding:
    refusal: FailedAllocation
    message: int  # its index in the transcript
    kind: Kind  # `RETRY` also for an error that is only quoted in a warning
    lead: str  # what its message says before the wording


def parse(message: str) -> FailedAllocation | None:
    """The refusal that an exception's text tells of."""
    transcripts = transcribe([Line(text, 0.0) for text in message.splitlines()])
    findings = [finding for each in transcripts for finding in find(each)]
    refusals = most_telling(each.refusal for each in findings if each.kind is not Kind.RETRY)
    return refusals[0] if refusals else None


def find(transcript: Transcript) -> list[Finding]:
    text, messages = transcript.text, transcript.messages
    starts = [message.start for message in messages]
    matches = list(_matches(text))[-_MOST_FINDINGS:]
    findings: list[Finding] = []
    limit = len(text)  # from the end, so that no error takes the figures of the next
    for kind, found in reversed(matches):
        index = bisect_right(starts, found.start()) - 1
        message = messages[index]
        if not _is_of_a_gpu(kind, found, message):
            continue
        lead = text[
            max(0, message.start - _WORD_REACH, found.start() - _LEAD_REACH) : found.start()
        ]
        if not message.is_exception and words.WARNS.search(lead):
            kind = Kind.RETRY
        refusal = _read(text[found.start() : min(limit, found.start() + _FIGURES_REACH)])
        findings.append(Finding(refusal, index, kind, lead))
        limit = found.start()
    return findings[::-1]


def _matches(text: str) -> Iterator[tuple[Kind, re.Match[str]]]:
    """In order. Of wordings that overlap, the one that begins first, then the table's first."""
    every = [(kind, found) for kind, wording in words.WORDINGS for found in wording.finditer(text)]
    reached = 0
    for kind, found in sorted(every, key=lambda each: each[1].start()):
        if found.start() >= reached:
            reached = found.end()
            yield kind, found


def _is_of_a_gpu(kind: Kind, found: re.Match[str], message: Message) -> bool:
    if kind not in (Kind.STATUS, Kind.BARE):
        return True
    text, earliest = found.string, max(0, found.start() - _NEAR_REACH)
    end = max(found.end(), min(message.end, found.end() + _NEAR_REACH))
    if words.NAMES_THE_HOST.search(text, max(earliest, message.start - _WORD_REACH), end):
        return False
    if words.PINS_MEMORY.search(text, earliest, found.start()):
        return False
    if kind is Kind.BARE:
        return bool(words.NAMES_A_GPU.search(text, max(earliest, message.start), end))
    return True


def _read(text: str) -> FailedAllocation:
    """The figures of the error with which `text` begins."""
    named = _GPU.search(text[:_LEAD_REACH].partition("\n")[0])
    gpu = int(next(filter(None, named.groups()))) if named else None
    text = text.replace("\n", "")
    refusal = _caching_allocator(text) or _async_allocator(text) or _retry(text) or _vllm(text)
    return replace(refusal or FailedAllocation(), gpu=gpu)


def _caching_allocator(text: str) -> FailedAllocation | None:
    asked = _size(text, rf"Tried to allocate {_SIZE}")
    free = _size(text, rf"{_SIZE} (?:is )?free[.;]")
    if asked is None or free is None:
        return None
    cap, reserved = _size(text, rf"{_SIZE} allowed;"), _reserved(text)
    if cap is not None and reserved is not None and cap - reserved < free:
        return FailedAllocation(asked_bytes=asked, room_bytes=max(0, cap - reserved), cap_bytes=cap)
    return FailedAllocation(asked_bytes=asked, room_bytes=free)


def _reserved(text: str) -> int | None:
    """What counts against a per-process cap."""
    total = _size(text, rf"{_SIZE} reserved in total")
    allocated = _size(text, rf"{_SIZE} is allocated by PyTorch")
    if total is not None or allocated is None:
        return total
    return allocated + (_size(text, rf"{_SIZE} is reserved by PyTorch") or 0)


def _async_allocator(text: str) -> FailedAllocation | None:
    """Its "free" figure is no guide: the pool takes all that it can get before it fails.

    What is certain is that the job had no more room than the card has beside its own tensors.
    """
    asked = _size(text, rf"Requested : {_SIZE}")
    allocated = _size(text, rf"Currently allocated : {_SIZE}")
    total = _size(text, rf"Device limit : {_SIZE}")
    if asked is None or allocated is None or total is None:
        return None
    cap = _size(text, rf"memory fraction\) : {_SIZE}")
    if cap is not None and cap < min(total, allocated + asked):
        return FailedAllocation(
            asked_bytes=asked, room_bytes=max(0, cap - allocated), cap_bytes=cap
        )
    if allocated + asked <= total:  # others had the rest, and it does not say how much
        return None
    return FailedAllocation(
        asked_bytes=asked, room_bytes=max(0, total - allocated), room=Room.AT_MOST
    )


def _retry(text: str) -> FailedAllocation | None:
    found = pattern(r"(?:allocate|map) (\d{1,20}) bytes \(free: (\d{1,20}),").search(text)
    return FailedAllocation(asked_bytes=int(found[1]), room_bytes=int(found[2])) if found else None


def _vllm(text: str) -> FailedAllocation | None:
    free = _size(text, rf"\({_NUMBER}/[\d.]{{1,20}} (GiB)\) on startup")
    if free is not None:
        asked = _size(text, rf"memory utilization \([\d.]{{1,20}}, {_SIZE}")
        return FailedAllocation(asked_bytes=asked, room_bytes=free)
    left = _size(text, rf"available KV cache memory \({_SIZE}")
    if left is not None:
        asked = _size(text, rf"{_SIZE} KV cache is needed")
        return FailedAllocation(asked_bytes=asked, room_bytes=left, room=Room.CACHE)
    return None


def _size(text: str, expression: str) -> int | None:
    found = pattern(expression).search(text)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def most_telling(refusals: Iterable[FailedAllocation]) -> list[FailedAllocation]:
    """One for each GPU: the last that has figures, or else the last.

    A refusal that names no GPU most likely repeats another, so it is kept only for its figures.
    """
    ranked = sorted(refusals, key=lambda each: each.shortfall_bytes is not None)
    by_gpu = {each.gpu: each for each in ranked}
    if len(by_gpu) > 1 and None in by_gpu and by_gpu[None].shortfall_bytes is None:
        del by_gpu[None]
    return list(by_gpu.values())


def record(report: JobReport, refusals: list[FailedAllocation], numbers: list[str]) -> None:
    """Make the refusals a report's outcome. `numbers[i]` is its key for the job's GPU `i`."""
    report.outcome = "oom"
    note(report, refusals, numbers)


def note(report: JobReport, refusals: list[FailedAllocation], numbers: list[str]) -> None:
    """Enter the refusals in a report, as `record` does, but leave its outcome."""
    placed = (replace(each, gpu=_ordinal(each, len(numbers))) for each in refusals)
    for refusal in most_telling(placed):
        if refusal.gpu is None:
            report.notes.append(f"a GPU ran out of memory: {_explain(refusal)}")
            continue
        number = numbers[refusal.gpu]
        gpu = report.gpus[number]
        gpu.shortfall_bytes = refusal.shortfall_bytes
        report.notes.append(f"GPU {number} ran out of memory: {_explain(refusal)}")
        if gpu.neighbours:
            report.notes.append(f"also on GPU {number}: {'; '.join(gpu.neighbours)}")
        elif gpu.method == "per-process":
            report.notes.append(f"nobody else was on GPU {number}")


def _ordinal(refusal: FailedAllocation, gpu_count: int) -> int | None:
    """Which of the job's GPUs refused, if that can be told."""
    if gpu_count == 1:
        return 0
    return refusal.gpu if refusal.gpu is not None and refusal.gpu < gpu_count else None


def _explain(refusal: FailedAllocation) -> str:
    if refusal.asked_bytes is None or refusal.room_bytes is None:
        return "the error does not say by how much"
    room = refusal.room.value.format(format_bytes(refusal.room_bytes))
    if refusal.cap_bytes is not None:
        room = (
            f"{format_bytes(refusal.room_bytes)} left under its own cap of "
            f"{format_bytes(refusal.cap_bytes)}"
        )
    asked = f"it asked for {format_bytes(refusal.asked_bytes)} with {room}"
    if not refusal.shortfall_bytes:
        return f"{asked}, so it was short by less than the message's rounding, or fragmented"
    return f"{asked}, so it needed at least {format_bytes(refusal.shortfall_bytes)} more"
