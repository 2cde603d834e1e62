"""Holds on a Ray cluster.

A hold is a placement group, a holder actor in each of its GPU bundles, and one keeper actor that
looks after both when no command is running. Commands and programs only ever talk to the keeper.

`request`, `fit`, `delay` and `records` are pure, and work without Ray.
"""

from importlib.util import find_spec

from keep_gpu.errors import UnavailableError


def require_ray() -> None:
    if find_spec("ray") is None:
        raise UnavailableError(
            'Ray is not installed; in a checkout of keep-gpu, run: pip install ".[ray]"'
        )
