"""Tell whether a file that a job's command names has changed while the job waited."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from keep_gpu.storage.job import Job
from keep_gpu.units import MIB

_MOST_WORDS = 100


def fingerprints(argv: Sequence[str], folder: str | None) -> dict[str, str]:
    """By the name in the command, as in `train.py`, `--config=a.yaml` or `sh -c './trial.sh 1'`."""
    inputs = (re.sub(r">\s*\S+", "", argument) for argument in argv)  # a shell's outputs aside
    words = dict.fromkeys([*argv, *(word for each in inputs for word in re.split(r"[\s=;]", each))])
    found = {word: _fingerprint(Path(folder or "/", word)) for word in list(words)[:_MOST_WORDS]}
    return {word: fingerprint for word, fingerprint in found.items() if fingerprint}


def changed(job: Job) -> tuple[str, ...]:
    return tuple(
        word
        for word, fingerprint in job.fingerprints.items()
        if _fingerprint(Path(job.folder or "/", word)) != fingerprint
    )


def _fingerprint(path: Path) -> str | None:
    """A small file goes by its content, since saving it unchanged is no change."""
    with suppress(OSError):
        if os.path.isfile(path):
            status = path.stat()
            stamp = (
                zlib.crc32(path.read_bytes()) if 0 < status.st_size <= MIB else status.st_mtime_ns
            )
            return f"{status.st_size}-{stamp}"
    return None
