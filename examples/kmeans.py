"""k-means on shards of different lengths."""

import numpy

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn

K = 3
rng = numpy.random.default_rng(0)
POINTS = rng.normal(size=(1001, 2)) + 4 * rng.integers(K, size=(1001, 1))

with par.ParallelDevice() as device:
    points, centres = device.shard(POINTS), device.replicate(POINTS[:K])
    while True:
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
        # Sum the sums and the counts. A mean of the devices' means would weigh them wrongly.
        local = nn.segment_sum(points, nearest, K), np.bincount(nearest, minlength=K)
        sums, counts = par.all_reduce(local)
        previous, centres = centres, sums / counts[:, None]
        if np.allclose(centres, previous):
            break
    if device.process_index == 0:
        print("centres:", centres.round(6).tolist())
