from keep_gpu.api.controllers import RocmGPUController

__all__ = ["RocmGPUController"]
