"""The first release's name for `bundle`. Its actors may outlive an upgrade, and pickle by path."""

from keep_gpu.remote.ray.bundle import GPUBundle as Post
from keep_gpu.remote.ray.bundle import dismiss, hear_from

__all__ = ["Post", "dismiss", "hear_from"]
