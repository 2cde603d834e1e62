"""GPUs on other machines: Ray clusters and RunPod."""
