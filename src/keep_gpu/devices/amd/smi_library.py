"""Find AMD SMI's library. pyrsmi looks only for the bare name, and only in a system ROCm."""

import ctypes
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NAME = "libamd_smi.so"


def installed() -> list[Path]:
    """The copies in ROCm's wheels, and then in the system's ROCm. Nothing is loaded."""
    wheel = importlib.util.find_spec("_rocm_sdk_core")
    roots = list(wheel.submodule_search_locations or ()) if wheel else []
    roots.append(os.environ.get("ROCM_PATH", "/opt/rocm"))
    copies = []
    for root in roots:
        with suppress(OSError):
            copies += sorted(Path(root).glob(f"lib*/{_NAME}*"))
    return copies


def load() -> ctypes.CDLL:
    """The first copy that loads. Raises `OSError` with the first failure if none does."""
    failures = []
    for candidate in _candidates():
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            failures.append(error)
    raise failures[0]


def _candidates() -> Iterator[str]:
    yield from _mapped()  # a second copy's symbols would clash with it
    yield from map(str, installed())
    yield _NAME
    # Distributions keep the bare name for a development package. This search runs programs.
    from ctypes.util import find_library

    if soname := find_library("amd_smi"):
        yield soname


def _mapped() -> set[str]:
    """The copies that torch or the host program has loaded."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return set()
    return {line[line.index("/") :] for line in lines if f"/{_NAME}" in line}
