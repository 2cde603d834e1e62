"""The Python interface. Its names are exported from `keep_gpu` itself."""
