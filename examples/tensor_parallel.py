"""A two-layer network whose hidden units are split over the devices."""

from typing import Any

import numpy

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn

rng = numpy.random.default_rng(0)
X, W1, W2 = rng.normal(size=(32, 8)), rng.normal(0, 0.3, (8, 50)), rng.normal(0, 0.1, (50, 1))
Y = numpy.sin(X[:, :1])


def loss_fn(w1: Any, w2: Any) -> Any:
    # Each device has some columns of w1 and the matching rows of w2: one sum joins their outputs.
    return np.mean((par.all_reduce(nn.relu(X @ w1) @ w2) - Y) ** 2)


with par.ParallelDevice() as device:
    w1, w2 = device.shard(W1, axis=1), device.shard(W2, axis=0)
    for _ in range(50):
        loss, (g1, g2) = par.value_and_grad(loss_fn, argnums=(0, 1))(w1, w2)
        w1, w2 = w1 - 0.05 * g1, w2 - 0.05 * g2
    if device.process_index == 0:
        print(f"loss: {loss:.8f}")
