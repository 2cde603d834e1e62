"""One hold across its GPUs, from the queue to its end."""
