"""Variables as text for a shell's `eval` or a dotenv file, and where they do not reach."""

import json
import re
import shlex
import shutil
from collections.abc import Mapping

FORMATS = ("sh", "fish", "dotenv")


def assignments(variables: Mapping[str, str | None], form: str) -> str:
    """`None` unsets a variable, which a dotenv file cannot do."""
    lines = (_assignment(name, value, form) for name, value in variables.items())
    return "\n".join(filter(None, lines))


def multiplexer_advice(command: str) -> str | None:
    """Their windows get a server's variables. Changing those would mislead every other window."""
    installed = " or ".join(filter(shutil.which, ("tmux", "screen")))
    return f"In a new {installed} window, first type: {command}" if installed else None


def _assignment(name: str, value: str | None, form: str) -> str | None:
    # The semicolons are for an unquoted `eval $(...)`, which joins the lines.
    match form, value:
        case "sh", None:
            return f"unset {name};"
        case "sh", str(text):
            return f"export {name}={shlex.quote(text)};"
        case "fish", None:
            # A universal variable is saved for all the user's shells, and one shell cannot hide it.
            warning = f"keep-gpu: the universal {name} may lead programs to other GPUs"
            return f"set -eg {name}; if set -qUx {name}; echo '{warning}' >&2; end;"
        case "fish", str(text):
            quoted = re.sub(r"['\\]", r"\\\g<0>", text)
            return f"set -gx {name} '{quoted}';"
        case _, str(text):
            plain = re.fullmatch(r"[\w,.:@+-]*", text)
            return f"{name}={text if plain else json.dumps(text, ensure_ascii=False)}"
    return None
