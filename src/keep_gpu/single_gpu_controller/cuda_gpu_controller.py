from keep_gpu.controller import CudaGPUController

__all__ = ["CudaGPUController"]
