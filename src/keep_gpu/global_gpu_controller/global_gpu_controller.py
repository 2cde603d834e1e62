from keep_gpu.coordinator import GlobalGPUController

__all__ = ["GlobalGPUController"]
