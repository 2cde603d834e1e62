from keep_gpu.api import RocmGPUController

__all__ = ["RocmGPUController"]
