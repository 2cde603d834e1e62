"""Use a hold on a Ray cluster from Python. Needs the `ray` extra.

with keep_gpu.ray.attach("exp").lend() as slots:
    ray.get([train.options(**slot.options).remote() for slot in slots])
"""

from keep_gpu.remote.ray import require_ray

require_ray()

from keep_gpu.remote.ray.handle import RayHold, attach  # noqa: E402
from keep_gpu.remote.ray.records import RayGPUStatus, RayHoldStatus, Slot  # noqa: E402

__all__ = ["RayGPUStatus", "RayHold", "RayHoldStatus", "Slot", "attach"]
