"""Somebody's torch job: `neighbour_job.py ELEMENTS KERNELS PAUSE`. Prints its mean step time.

A step is that many kernels over that many floats, and the pause after it is not counted.
"""

import statistics
import sys
import time

import torch

elements, kernels, pause = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
values, steps = torch.ones(elements, device="cuda").mul_(1), []
torch.cuda.synchronize()
end = time.monotonic() + 4
while (began := time.monotonic()) < end:
    for _ in range(kernels):
        values.mul_(1)
    torch.cuda.synchronize()
    steps.append(time.monotonic() - began)
    time.sleep(pause)
print(statistics.fmean(steps))
