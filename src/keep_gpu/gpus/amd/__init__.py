"""AMD GPUs: ROCm through torch, and AMD SMI."""
