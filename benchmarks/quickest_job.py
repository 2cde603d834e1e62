"""The job that gives a hold the least time to yield: `quickest_job.py BYTES`, on GPU 0.

It exits 0 if it gets the memory, and 3 if it does not.
"""

import ctypes
import os
import sys

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # its context opens in half the time
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
if status := cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0):
    sys.exit(f"CUDA error {status}")
sys.exit(3 if cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(int(sys.argv[1]))) else 0)
