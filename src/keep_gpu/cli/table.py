"""Tables that fit the terminal. Every cell is shown as text, whoever wrote it."""

import math
import os
import shutil
import sys
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from keep_gpu.system.text import printable

_GAP = "  "


class Style(Enum):
    """ANSI codes. Colour only ever repeats what the words say."""

    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"
    CYAN = "36"


class Cell(NamedTuple):
    text: str
    style: Style = Style.PLAIN


Cells = Sequence[str | Cell]


class Column(NamedTuple):
    """A table's column. On a narrow screen, long cells are cut first, then columns dropped."""

    title: str
    least: int | None = None  # the width that it may be cut to; None: it is never cut
    importance: float = math.inf  # the lowest goes first
    right: bool = False  # aligned to the right
    wraps: bool = False  # on to further lines, instead of being cut


def screen_width() -> float:
    """A pipe or a file has room for everything, unless COLUMNS says otherwise."""
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return shutil.get_terminal_size().columns
    return math.inf


def render(columns: Sequence[Column], rows: Sequence[Cells]) -> str:
    lines = [[Cell(column.title, Style.BOLD) for column in columns]]
    lines += [[_as_cell(each) for each in row] for row in rows]
    natural = [max(width_of(cell.text) for cell in cells) for cells in zip(*lines, strict=True)]
    widths = _fit(columns, natural, screen_width())
    colour = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    return "\n".join(text for cells in lines for text in _lay_out(columns, widths, cells, colour))


def _as_cell(cell: str | Cell) -> Cell:
    return (
        Cell(printable(cell)) if isinstance(cell, str) else Cell(printable(cell.text), cell.style)
    )


def _fit(columns: Sequence[Column], natural: list[int], room: float) -> dict[int, int]:
    """The width of each column that is shown, by its place."""
    least = {
        place: min(width, column.least or width)
        for place, (column, width) in enumerate(zip(columns, natural, strict=True))
    }

    def excess(widths: dict[int, int]) -> float:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    for place in sorted(least, key=lambda place: columns[place].importance):
        if excess(least) > 0 and columns[place].importance < math.inf:
            del least[place]
    widths = {place: natural[place] for place in least}
    while excess(widths) > 0 and (loose := [each for each in widths if widths[each] > least[each]]):
        widths[max(loose, key=lambda place: widths[place] - least[place])] -= 1
    return widths


def _lay_out(
    columns: Sequence[Column], widths: dict[int, int], cells: list[Cell], colour: bool
) -> list[str]:
    pieces = {
        place: _pieces(cells[place].text, width, columns[place]) for place, width in widths.items()
    }
    lines = []
    for line in range(max(map(len, pieces.values()))):
        parts = []
        for place, width in widths.items():
            text = pieces[place][line] if line < len(pieces[place]) else ""
            padding, style = " " * (width - width_of(text)), cells[place].style.value
            if colour and style and text:
                text = f"\x1b[{style}m{text}\x1b[0m"
            parts.append(padding + text if columns[place].right else text + padding)
        lines.append(_GAP.join(parts).rstrip())
    return lines


def _pieces(text: str, width: int, column: Column) -> list[str]:
    if width_of(text) <= width:
        return [text]
    if not column.wraps:
        return [_cut(text, width)]
    from rich.console import Console  # slow to load, and most tables need no wrapping
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width)]


def _cut(text: str, width: int) -> str:
    """Shorten `text` at the end of a word, unless that would waste half of the width."""
    ellipsis = symbols("…", "~")
    kept = text[:width]
    while width_of(kept) > width - len(ellipsis):
        kept = kept[:-1]
    whole_words = kept.rpartition(" ")[0]
    if text[len(kept)] != " " and len(whole_words) > len(kept) / 2:
        kept = whole_words
    return kept.rstrip() + ellipsis


def width_of(text: str) -> int:
    """In a terminal's cells."""
    if text.strip("█▒·…").isascii():  # our own symbols, so that most tables need not load rich
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def symbols(preferred: str, plain: str) -> str:
    return preferred if sys.stdout.encoding.lower().startswith("utf") else plain
