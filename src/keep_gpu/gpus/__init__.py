"""A backend per vendor identifies and reads GPUs. An engine reserves memory and runs filler."""
