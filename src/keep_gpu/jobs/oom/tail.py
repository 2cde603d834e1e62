"""The end of a job's output, and when each line of it came, in bounded memory."""

import re
from collections import deque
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
    """One thread may append while another reads. Appending only copies, so floods are cheap."""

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
