"""Call a function of ours in a new process, for what a process can do only once.

`multiprocessing` would not do, as it runs the main module of a user's program again.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from keep_gpu.errors import KeepGPUError
from keep_gpu.system import console, detach

T = TypeVar("T")


def call(function: Callable[[], T], variables: Mapping[str, str] = {}) -> T:
    """Return what it returns, or raise what it raises. `variables` are set for it alone."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(function),
        stdout=subprocess.PIPE,
        cwd="/",
        env={**detach.Launch.like_ours().starting_environment, **variables},
    )
    if not done.stdout:
        raise KeepGPUError(f"a process of keep-gpu's died with exit code {done.returncode}")
    result: T | KeepGPUError = pickle.loads(done.stdout)
    if isinstance(result, KeepGPUError):
        raise result
    return result


def _answer() -> None:
    parent = detach.Parent()
    try:
        parent.send(pickle.load(sys.stdin.buffer)())
    except Exception as error:
        parent.send(console.as_our_error(error))


if __name__ == "__main__":
    console.run_as_main(_answer)
