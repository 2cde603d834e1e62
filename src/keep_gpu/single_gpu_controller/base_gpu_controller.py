from keep_gpu.api import BaseGPUController

__all__ = ["BaseGPUController"]
