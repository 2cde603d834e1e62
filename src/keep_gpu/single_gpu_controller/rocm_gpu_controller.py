from keep_gpu.controller import RocmGPUController

__all__ = ["RocmGPUController"]
