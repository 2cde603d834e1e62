"""Use a hold on a Ray cluster from Python. Needs the `ray` extra.

    with keep_gpu.ray.attach("exp").lend() as slots:
        ray.get([train.options(**slot.options).remote() for slot in slots])

A hold is a placement group, a holder actor in each of its GPU bundles, and one keeper actor that
looks after both when no command is running. Commands and programs only ever talk to the keeper.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from keep_gpu.errors import UnavailableError
from keep_gpu.ray.ray_records import RayGPUStatus, RayHoldStatus, Slot

if TYPE_CHECKING:
    from keep_gpu.ray.ray_hold import RayHold, attach

__all__ = ["RayGPUStatus", "RayHold", "RayHoldStatus", "Slot", "attach"]


def require_ray() -> None:
    if find_spec("ray") is None:
        raise UnavailableError(
            'Ray is not installed; in a checkout of keep-gpu, run: pip install ".[ray]"'
        )


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Ray is loaded at first use, because the command's help imports this package too."""
        if name not in ("RayHold", "attach"):
            raise AttributeError(f"module 'keep_gpu.ray' has no attribute {name!r}")
        require_ray()
        from keep_gpu.ray import ray_hold

        return getattr(ray_hold, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
