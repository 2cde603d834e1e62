"""Run a job on held GPUs, and account for what it used."""
