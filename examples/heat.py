"""The heat equation on a plate, split into bands of rows that exchange their edges.

python examples/heat.py [heat.png]
"""

import sys
from typing import Any

import numpy
from matplotlib.figure import Figure

import parallel_device as par
import parallel_device.numpy as np

PLATE = numpy.zeros((100, 150))
PLATE[25:45, 30:70] = PLATE[60:75, 90:110] = 1


@par.function
def step(u: Any) -> Any:
    # Without wrapping, zeros come in at the first and last device: the plate's edges are cold.
    above, below = par.shift(u[-1:], 1, wrap=False), par.shift(u[:1], -1, wrap=False)
    v = np.pad(np.concatenate([above, u, below]), ((0, 0), (1, 1)))
    return u + 0.2 * (v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:] - 4 * u)


with par.ParallelDevice() as device:
    u = device.shard(PLATE)
    for _ in range(200):
        u = step(u)
    heat, plate = float(par.exact_sum(u)), device.unshard(u)

if device.process_index == 0:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    figure.colorbar(figure.subplots().imshow(plate, cmap="inferno"), label="temperature")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "heat.png")
    print(f"heat left: {heat!r}")
