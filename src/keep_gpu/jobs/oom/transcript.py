"""Keep the end of a job's output, and undo what launchers, rich and terminals do to its lines.

They add labels, colour and boxes, and wrap the lines. A wrap may fall between two words or inside
one, and nothing says which. So a transcript has no white space at all, and `pattern` makes the
expressions that match it. Where one message ends and the next begins can only be guessed, so the
text breaks only where that is certain.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

_MOST_BYTES = 4 * 2**20
_MOST_LINES = 20_000
_MOST_PIECES = 20_000
_PIECE_BYTES = 64 * 1024
_PIECE_SECONDS = 0.1  # chunks that come closer together than this share a piece, and its time

_LINE_END = re.compile(rb"\r{0,2}\n|\r")  # each terminal on the way may add a carriage return


class Line(NamedTuple):
    text: str
    at: float


class Tail:
    """The end of a job's output, and when each line of it came, in bounded memory.

    One thread may append while another reads. Appending only copies, so floods are cheap.
    """

    def __init__(self) -> None:
        self._pieces: deque[tuple[bytearray, float]] = deque()
        self._size = 0

    def append(self, chunk: bytes, now: float) -> None:
        for start in range(0, len(chunk), _PIECE_BYTES):
            self._open_piece(now).extend(chunk[start : start + _PIECE_BYTES])
        self._size += len(chunk)
        while self._size > _MOST_BYTES or len(self._pieces) > _MOST_PIECES:
            self._size -= len(self._pieces.popleft()[0])

    def _open_piece(self, now: float) -> bytearray:
        if self._pieces:
            piece, began_at = self._pieces[-1]
            if len(piece) < _PIECE_BYTES and now - began_at < _PIECE_SECONDS:
                return piece
        piece = bytearray()
        self._pieces.append((piece, now))
        return piece

    def lines(self) -> list[Line]:
        """The last lines, each with the time of its last character."""
        pieces = [(bytes(piece), at) for piece, at in self._pieces.copy()]
        data = b"".join(piece for piece, _ in pieces) + b"\n"
        spans: deque[tuple[int, int]] = deque(maxlen=_MOST_LINES)
        start = 0
        for found in _LINE_END.finditer(data):
            spans.append((start, found.start()))
            start = found.end()
        lines, later, reached, at = [], iter(pieces), 0, 0.0
        for start, end in spans:
            while reached < end:
                piece, at = next(later)
                reached += len(piece)
            lines.append(Line(data[start:end].decode(errors="replace"), at))
        return lines


_LONGEST_WRAPPED = 1500  # characters; lines that merely have equal lengths must not join for ever

_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]{0,60}[A-Za-z]|\][^\x07\x1b]{0,500}(?:\x07|\x1b\\))")
_BOX = re.compile(r"[\u2500-\u257f]|\|$|^ {0,40}\|")
# rich's log handler ends a message's first line with the place that logged it.
_LOG_PLACE = re.compile(r"(.{0,40}?(?:INFO|WARNING|ERROR|CRITICAL) .*) [\w.-]{1,60}\.py:\d{1,6}")

# What launchers put before a process's lines: `[rank0]: `, `[1,0]<stderr>:`, `(Worker pid=7) `.
_LABEL = re.compile(
    r"(?:(?:\[[a-z_]{1,20} ?\d{1,6}\]:?|\[[\d,]{1,12}\]<\w{6}>:|\([^()]{0,60}pid=[^()]{1,60}\)) ?)+"
)
# `0: ` and `[0] `, with which a wrapped line may also begin by chance.
_NUMBER_LABEL = re.compile(r" {0,4}(?:\d{1,5}:|\[\d{1,5}\])(?: |$)")

_NAME = re.compile(r"[\w.]{1,200}")
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception|Interrupt)(?:\(\w{1,60}\))?(?::|$)")
_CERTAIN_START = re.compile(
    r'Traceback|File "|Process \S+:$|Exception (?:ignored|in thread)|terminate called'
    r"|(?:frame )?#\d+:? "
    r"|\[?[IWEF]\d{4} |\[?\d{4}-\d\d-\d\d|\[\d\d[:/]\d\d|\[?(?:DEBUG|INFO|WARNING|ERROR)[]: ]"
)
_LIKELY_START = re.compile(
    r"[A-Za-z][\w.+]{0,200}(?: error|\(\))?:(?: |$)|(?:CUDA|HIP|ROCm) (?:error|Error|out of)"
)


@dataclass
class Message:
    """What was one line before it was wrapped, as well as can be told."""

    text: str  # without white space
    start: int  # in the transcript's text
    at: float
    is_exception: bool
    line_count: int = 1

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class Transcript:
    """All that came under one label, and so from one process if the launcher labels them."""

    text: str
    messages: list[Message]


@dataclass(frozen=True)
class _Row:
    """A line without its label and its decoration."""

    text: str
    width: int  # the column at which it ended on the screen
    at: float

    def follows_wrap(self, before: "_Row", widest: int) -> bool:
        """Whether its first word had no room on the row before, on a page at least so wide."""
        if not self.text or not before.text or _CERTAIN_START.match(self.text):
            return False
        first_word = self.text.partition(" ")[0]
        return before.width + 1 + len(first_word) > max(widest, self.width)


def pattern(*alternatives: str) -> re.Pattern[str]:
    """An expression for a transcript's text. The spaces in it are only for the reader."""
    return re.compile("|".join(alternatives).replace(" ", ""), re.MULTILINE)


def undecorate(line: str) -> str:
    """One line without its colour, its launcher's label and its box."""
    text = _ESCAPE.sub("", line)
    return _undecorated(text[label.end() :] if (label := _LABEL.match(text)) else text).strip()


def is_exception(line: str) -> bool:
    return bool(_EXCEPTION.match(line))


def transcribe(lines: list[Line]) -> list[Transcript]:
    return [_unwrap(rows) for rows in _by_label(lines).values()]


def _by_label(lines: list[Line]) -> dict[str, list[_Row]]:
    texts = [_ESCAPE.sub("", line.text) for line in lines]
    numbers = Counter(found[0].strip() for text in texts if (found := _NUMBER_LABEL.match(text)))
    rows: dict[str, list[_Row]] = defaultdict(list)
    label, before = "", _Row("", 0, 0.0)
    for text, line in zip(texts, lines, strict=True):
        number = _NUMBER_LABEL.match(text)
        indent = number.end() if number and numbers[number[0].strip()] > 1 else 0
        if named := _LABEL.match(text, indent):
            indent = named.end()
        body = _undecorated(text[indent:])
        row = _Row(body.lstrip(), indent + len(body), line.at)
        # A terminal that wraps a labelled line does not repeat the label.
        if indent or not row.follows_wrap(before, before.width):
            label = text[:indent].strip()
        rows[label].append(row)
        before = row
    return rows


def _undecorated(text: str) -> str:
    text = _BOX.sub(lambda found: " " * len(found[0]), text).rstrip()
    logged = _LOG_PLACE.fullmatch(text)
    return logged[1].rstrip() if logged else text


def _unwrap(rows: list[_Row]) -> Transcript:
    parts: list[str] = []
    messages: list[Message] = []
    length, widest, before = 0, 0, _Row("", 0, 0.0)
    for row in _with_whole_exception_names(rows):
        if not row.text or _CERTAIN_START.match(row.text):
            parts.append("\n")
            length += 1
        text = "".join(row.text.split())
        raises = is_exception(row.text)
        if (
            row.follows_wrap(before, widest)
            and not raises
            and not _LIKELY_START.match(row.text)
            and len(messages[-1].text) < _LONGEST_WRAPPED
        ):
            messages[-1].text += text
            messages[-1].line_count += 1
            widest = max(widest, row.width)
        elif text:
            messages.append(Message(text, length, row.at, raises))
            widest = row.width
        parts.append(text)
        length += len(text)
        before = row
    return Transcript("".join(parts), messages)


def _with_whole_exception_names(rows: list[_Row]) -> Iterator[_Row]:
    """Mend a name that was wrapped, since it is what marks a line as an exception."""
    held = rows[0]
    for row in rows[1:]:
        is_fragment = _NAME.fullmatch(held.text) and held.width >= row.width > 0
        if is_fragment and _EXCEPTION.match(held.text + row.text):
            held = replace(row, text=held.text + row.text)
        else:
            yield held
            held = row
    yield held
