"""Tell from a job's output whether it ran out of GPU memory, and by how much."""
