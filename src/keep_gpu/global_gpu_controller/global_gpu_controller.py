from keep_gpu.api import GlobalGPUController

__all__ = ["GlobalGPUController"]
