from keep_gpu.controller import BaseGPUController

__all__ = ["BaseGPUController"]
