from keep_gpu.api.controllers import BaseGPUController

__all__ = ["BaseGPUController"]
