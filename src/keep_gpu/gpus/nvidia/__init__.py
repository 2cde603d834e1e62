"""NVIDIA GPUs: the CUDA driver, NVML, and the engine that needs no torch."""
