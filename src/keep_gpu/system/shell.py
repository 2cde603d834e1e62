"""Variables as text for a shell's `eval` or a dotenv file, and where they do not reach."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping

from keep_gpu.system import processes

FORMATS = ("sh", "fish", "dotenv")

_SERVERS: dict[str | None, str] = {"tmux: server": "tmux", "screen": "screen"}


def assignments(variables: Mapping[str, str | None], form: str) -> str:
    """`None` unsets a variable, which a dotenv file cannot do."""
    lines = (_assignment(name, value, form) for name, value in variables.items())
    return "\n".join(filter(None, lines))


def multiplexer_advice(command: str) -> str | None:
    """Their windows get a server's variables. Changing those would mislead every other window."""
    if not (os.isatty(0) and sys.stderr.isatty()):
        return None
    running = {
        server
        for pid in processes.all_pids()
        if (server := _SERVERS.get(processes.name(pid))) and processes.owner(pid) == os.getuid()
    }
    kinds = " or ".join(sorted(running))
    return f"In a new {kinds} window, first type: {command}" if running else None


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
