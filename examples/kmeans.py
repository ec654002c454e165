"""k-means on points that are distributed by hand. Everything after that is plain NumPy."""

import numpy

import parallel_device as par
import parallel_device.numpy as np

K = 3
rng = numpy.random.default_rng(0)
POINTS = rng.normal(size=(1001, 2)) + 4 * rng.integers(K, size=(1001, 1))

with par.ParallelDevice() as device:
    points, centres = device.distribute(POINTS), POINTS[:K]
    while True:
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
        previous, centres = centres, np.stack([points[nearest == k].mean(0) for k in range(K)])
        if np.allclose(centres, previous):
            break
    if device.process_index == 0:  # a mean over the split axis is replicated: every rank has it
        print("centres:", centres.round(6).tolist())
