"""Finds a pollutant's diffusion, drift and decay from one picture of it, by the solver's adjoint.

python examples/fit_pde.py
parallel-device run -n 2 examples/fit_pde.py
"""

from typing import Any

import numpy
from scipy.optimize import minimize

import parallel_device as par
import parallel_device.numpy as np

Y, X = numpy.ogrid[-1:1:96j, -1:1:64j]
START = numpy.exp(-40 * (X**2 + (Y + 0.2) ** 2))
TRUTH = numpy.array([0.15, 0.2, 0.01])


@par.remat
def ten_steps(u: Any, rates: Any) -> Any:
    diffusion, drift, decay = rates
    u = u.copy()
    for _ in range(10):
        inner = u[1:-1, 1:-1]
        spread = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner
        inner += diffusion * spread - drift * (inner - u[:-2, 1:-1]) - decay * inner
    return u


def solve(u: Any, rates: Any) -> Any:
    for _ in range(3):
        u = ten_steps(u, rates)
    return u


with par.ParallelDevice() as device:
    start = device.distribute(START)
    seen = solve(start, np.array(TRUTH))
    misfit = par.function(
        par.value_and_grad(lambda rates: ((solve(start, rates) - seen) ** 2).sum())
    )

    def objective(rates: Any) -> tuple[float, Any]:
        # Every process gets the same bits, so SciPy takes the same steps in each.
        value, gradient = misfit(np.array(rates))
        return float(value), numpy.array(gradient)

    fit = minimize(objective, [0.05, 0.05, 0.05], jac=True, bounds=[(0, 0.2), (0, 0.3), (0, 0.1)])
    if device.process_index == 0:
        print("diffusion {:.3f}, drift {:.3f}, decay {:.3f}".format(*fit.x))
