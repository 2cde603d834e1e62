"""Words for people: other people's text made harmless, plurals, suggestions and patterns."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable

# Controls, lone surrogates, line separators, and the marks that reorder what follows them.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str, limit: int | None = None) -> str:
    """`text` on one line with its control characters spelt out, cut to `limit` characters."""
    if not text.isprintable():
        text = "".join(ascii(char)[1:-1] if _unsafe(char) else char for char in text)
    return text if limit is None else shortened(text, limit)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _unsafe(char: str) -> bool:
    return char in _BIDI_CONTROLS or unicodedata.category(char) in _UNSAFE_CATEGORIES


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose later lines are advice meant for its own users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10)
    return f"{number:,}{suffix or 'th'}"


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence ending that names the nearest choice, or nothing if none is near."""
    import difflib  # only mistakes need it

    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def is_pattern(name: str) -> bool:
    """No name has these characters."""
    return not {*"*?["}.isdisjoint(name)


def program_of(command: str) -> str:
    """A command line without its arguments, which may hold secrets."""
    first = re.match(r"'[^']*|\S*", command)
    return first[0].lstrip("'").rpartition("/")[2] if first else ""


def matcher(names: Collection[str]) -> Callable[[str], bool]:
    """Whether a name is one of these, or fits a pattern among them, such as `lr*`."""
    plain, patterns = set(names), list(filter(is_pattern, names))
    return lambda name: name in plain or any(fnmatch.fnmatchcase(name, each) for each in patterns)
