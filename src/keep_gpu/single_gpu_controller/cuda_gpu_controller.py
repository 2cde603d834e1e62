from keep_gpu.api import CudaGPUController

__all__ = ["CudaGPUController"]
