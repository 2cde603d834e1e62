from keep_gpu.api.controllers import CudaGPUController

__all__ = ["CudaGPUController"]
