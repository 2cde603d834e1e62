from keep_gpu.api.controllers import GlobalGPUController

__all__ = ["GlobalGPUController"]
