"""Lead a container to certain GPUs. A daemon starts it, so it gets none of its user's masks."""

import os
import re
from collections.abc import Sequence

GPUS_VARIABLE = "KEEP_GPU_DOCKER_GPUS"

_RUN = re.compile(r"(sudo (-\w )*)?(docker|podman)( container)? run\b")
# The commonest options of `run` that take no value, and short ones that have theirs attached
_ONE_WORD = re.compile(
    r"-[ditqP]|-\w.+|--.*=.*|--(rm|init|tty|detach|interactive|privileged|quiet|read-only|replace)"
)
_HOW_MANY = re.compile(r"(count=|device=)?(all|-?\d+)")
_ALL_BY_CDI = "nvidia.com/gpu=all"


def variables(uuids: Sequence[str]) -> dict[str, str | None]:
    """For `docker run --gpus "$KEEP_GPU_DOCKER_GPUS"`, which only NVIDIA's GPUs answer to."""
    is_nvidia = uuids and all(uuid.startswith("GPU-") for uuid in uuids)
    return {GPUS_VARIABLE: _devices(uuids)} if is_nvidia else {}


def _devices(uuids: Sequence[str]) -> str:
    return f'"device={",".join(uuids)}"'  # Docker reads it as CSV, so the quotes are part of it


def first_option(argv: Sequence[str]) -> int | None:
    """Where the options of `docker run` or `podman run` begin. `None` for any other command."""
    found = _RUN.match(" ".join(map(os.path.basename, argv[:6])))
    return len(found[0].split()) if found else None


def narrowed(argv: Sequence[str], uuids: Sequence[str]) -> list[str]:
    """The command with these GPUs in place of all, or of any. What follows the image stays."""
    if (start := first_option(argv)) is None or not variables(uuids):
        return list(argv)
    done, rest = list(argv[:start]), list(argv[start:])
    while rest and rest[0].startswith("-"):
        has_value = not (_ONE_WORD.fullmatch(rest[0]) or "".join(rest[1:2]).startswith("--"))
        length = 2 if has_value else 1
        words, rest = rest[:length], rest[length:]
        option, _, value = "=".join(words).partition("=")
        if option == "--gpus" and not re.search("device=(?!all)", value):
            others = [each for each in value.strip('"').split(",") if not _HOW_MANY.fullmatch(each)]
            words = [option, ",".join([_devices(uuids), *others])]
        elif (option, value) == ("--device", _ALL_BY_CDI):
            words = [f"--device={_ALL_BY_CDI.replace('all', uuid)}" for uuid in uuids]
        elif option in ("-e", "--env") and value == "NVIDIA_VISIBLE_DEVICES=all":
            words = [option, value.replace("all", ",".join(uuids))]
        done += words
    return done + rest
